// The driver's entry points that kvikio looks up. Those that it needs for files work; the rest refuse.
#include <cstdlib>

#include "gpu.h"

using namespace sim;

namespace {
constexpr int kInvalidValue = 1, kNotSupported = 801;
constexpr int kContext = 1, kMemoryType = 2, kOrdinal = 9;
thread_local std::vector<void*> contexts;

void* context_of(int device) { return reinterpret_cast<void*>(Address(device + 1)); }
int current_device() { return contexts.empty() ? 0 : reinterpret_cast<Address>(contexts.back()) - 1; }
}  // namespace

#define REFUSE(name) \
  int name() { return kNotSupported; }

extern "C" {

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR", 0; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in driver", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetCount(int* count) { return *count = kDevices, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = context_of(device), 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void** context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxGetDevice(int* device) { return *device = current_device(), 0; }

int cuPointerGetAttribute(void* value, int attribute, Address address) {
  int device = sim_device_of(address);
  if (attribute == kMemoryType) return *static_cast<int*>(value) = device < 0 ? 0 : 2, 0;
  if (device < 0) return kInvalidValue;
  if (attribute == kContext) return *static_cast<void**>(value) = context_of(device), 0;
  return attribute == kOrdinal ? (*static_cast<int*>(value) = device, 0) : kInvalidValue;
}

int cuPointerGetAttributes(unsigned count, int* attributes, void** values, Address address) {
  for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
  return 0;
}

int cuMemGetAddressRange_v2(Address* start, size_t* nbytes, Address address) {
  return *start = address, *nbytes = kCapacity, sim_device_of(address) < 0 ? kInvalidValue : 0;
}

int cuStreamSynchronize(void* stream) {
  return stream ? kNotSupported : (sim_synchronize_stream(current_device() * kStreamsEach), 0);
}

REFUSE(cuCtxCreate_v4) REFUSE(cuCtxDestroy_v2) REFUSE(cuDeviceGetAttribute) REFUSE(cuLaunchHostFunc)
REFUSE(cuEventCreate) REFUSE(cuEventDestroy_v2) REFUSE(cuEventQuery) REFUSE(cuEventRecord) REFUSE(cuEventSynchronize)
REFUSE(cuMemHostAlloc) REFUSE(cuMemFreeHost) REFUSE(cuMemHostRegister_v2) REFUSE(cuMemHostUnregister)
REFUSE(cuMemcpyAsync) REFUSE(cuMemcpyBatchAsync_v2) REFUSE(cuMemcpyDtoHAsync_v2) REFUSE(cuMemcpyHtoDAsync_v2)
REFUSE(cuStreamCreate) REFUSE(cuStreamDestroy_v2)
}
