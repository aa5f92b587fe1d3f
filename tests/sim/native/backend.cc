// Makes the simulated GPUs the "cuda" devices of a CPU build of torch: allocator, streams and events.
// It must be loaded before torch is imported, which looks for CUDA once.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

#include "backend.h"

using namespace sim;
using c10::Device;
using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;

namespace {

thread_local int current_device = 0;
thread_local int current_streams[kDevices] = {0, kStreamsEach};

Stream wrap(int stream) { return Stream(Stream::UNSAFE, Device(kCUDA, stream / kStreamsEach), stream % kStreamsEach); }
int index_of(Device device) { return device.has_index() ? device.index() : current_device; }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override { return allocate_on(current_device, nbytes); }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    copy_within(Address(target), Address(source), nbytes);
  }
} device_allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return wrap(current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return wrap(index_of(device) * kStreamsEach); }
  Stream getNewStream(Device device, int) const override { return wrap(sim_new_stream(index_of(device))); }
  Stream exchangeStream(Stream stream) const override {
    return wrap(std::exchange(current_streams[stream.device_index()], number_of(stream)));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    sim_record(static_cast<Event*>(*event = *event ?: sim_new_event()), number_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) sim_wait(number_of(stream), static_cast<Event*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { sim_delete_event(static_cast<Event*>(event)); }
  bool queryEvent(void* event) const override { return !event || sim_query(static_cast<Event*>(event)); }
  bool queryStream(const Stream& stream) const override { return sim_query_stream(number_of(stream)); }
  void synchronizeStream(const Stream& stream) const override { sim_synchronize_stream(number_of(stream)); }
  void synchronizeDevice(DeviceIndex device) const override { sim_synchronize_device(device); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)
const bool allocator_is_set = (c10::SetAllocator(kCUDA, &device_allocator), true);

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  DeviceIndex current_device() const override { return ::current_device; }
  Device getDeviceFromPtr(void* data) const override { return Device(kCUDA, sim_device_of(Address(data))); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace sim {

c10::Allocator* allocator() { return &device_allocator; }
int stream_on(int device) { return current_streams[device]; }
int number_of(const Stream& stream) { return stream.device_index() * kStreamsEach + stream.id(); }

void release(void* address) {
  if (address) sim_free(Address(address));
}

c10::DataPtr allocate_on(int device, size_t nbytes) {
  void* address = nbytes ? reinterpret_cast<void*>(sim_allocate(stream_on(device), nbytes)) : nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, address || !nbytes, "CUDA out of memory. Tried to allocate ", nbytes, " bytes.");
  return {address, address, release, Device(kCUDA, device)};
}

void copy_within(Address target, Address source, size_t nbytes) {
  std::vector<Access> accesses = {{target, target + nbytes, true}, {source, source + nbytes, false}};
  run_kernel(stream_on(sim_device_of(target)), accesses, "a copy on the device");
  std::memcpy(sim_behind(target), sim_behind(source), nbytes);
}

void resize(c10::StorageImpl* storage, size_t nbytes) {
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = allocate_on(storage->device().index(), nbytes);
  if (size_t kept = std::min(nbytes, storage->nbytes())) copy_within(Address(data.get()), Address(storage->data()), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(nbytes);
}

// Like torch's allocator, it ignores memory with another deleter, which copy-on-write memory has.
void record_stream(const c10::DataPtr& data, const Stream& stream) {
  if (data.get() && data.get_deleter() == release) sim_record_stream(Address(data.get()), number_of(stream));
}

}  // namespace sim

extern "C" {

int sim_current_device() { return current_device; }
void sim_set_device(int device) { current_device = device; }
int sim_current_stream(int device) { return current_streams[device]; }
void sim_set_stream(int stream) { current_streams[current_device = stream / kStreamsEach] = stream; }

bool sim_resize(c10::StorageImpl* storage, size_t nbytes) {
  try {
    return resize(storage, nbytes), true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

void sim_forbid_access(c10::StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

#ifdef TORCH_CAN_ALLOW_ACCESS
void sim_allow_access(c10::StorageImpl* storage) { storage->clear_data_ptr_access_error_msg_(); }
#endif
}
