// Every op on a simulated GPU is the CPU's kernel, run on the memory behind the device's addresses.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <set>

#include "backend.h"

using namespace sim;
using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

namespace {

const DispatchKeySet kOnCpu(DispatchKey::CPU), kOnGpu(DispatchKey::CUDA);

size_t end_of(const Tensor& t) { return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset()); }

Access access_to(const Tensor& t, bool writes) {
  if (!t.numel()) return {0, 0, false};
  Address base = Address(writes ? t.storage().mutable_data() : t.storage().data());
  if (!base || end_of(t) > t.storage().nbytes()) {
    fault("a kernel is given a tensor that has no memory");
    TORCH_CHECK(false, "CUDA error: an illegal memory access was encountered");
  }
  return {base + t.storage_offset() * t.itemsize(), base + end_of(t), writes};
}

void grow(const Tensor& t) {
  if (t.numel() && end_of(t) > t.storage().nbytes()) resize(t.storage().unsafeGetStorageImpl(), end_of(t));
}

// One launch: CPU tensors that stand in for its arguments, and the memory that it touches.
class Launch {
 public:
  int device = -1;
  bool mixes_devices = false;

  IValue to_cpu(const IValue& value, bool writes, bool is_index = false) {
    if (value.isTensor()) return to_cpu(value.toTensor(), writes, is_index);
    if (value.isDevice()) return use(value.toDevice()), c10::Device(c10::kCPU);
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(to_cpu(item, writes, !value.isTensorList()));
    return list;
  }

  Tensor to_cpu(const Tensor& t, bool writes, bool is_index = false) {
    if (!t.defined()) return t;
    if (!t.is_cuda()) return mixes_devices |= t.dim() > 0 && !is_index, t;
    use(t.device());
    Access access = accesses_.emplace_back(access_to(t, writes));
    for (const auto& pair : pairs_)
      if (pair.real.is_same(t)) return pair.stand_in;
    c10::DataPtr data(sim_behind(access.start), c10::Device(c10::kCPU));
    c10::Storage storage({}, access.stop - access.start, std::move(data), c10::GetCPUAllocator(), true);
    Tensor stand_in = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kOnCpu, t.dtype());
    stand_in.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides());
    stand_in._set_conj(t.is_conj());
    stand_in._set_neg(t.is_neg());
    return pairs_.emplace_back(Pair{t, stand_in, sim_behind(access.start)}).stand_in;
  }

  void start(const char* name) {
    TORCH_CHECK(!sim_take_error(), "CUDA error: left pending by an earlier call");
    run_kernel(stream_on(device), accesses_, name_ = name);
  }

  // An `out=` argument may have been resized.
  void finish() {
    for (const auto& [real, stand_in, data] : pairs_) {
      if (real.sizes() == stand_in.sizes() && real.strides() == stand_in.strides()) continue;
      real.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
      grow(real);
      if (stand_in.storage().data() != data) fill(real, stand_in);
    }
  }

  IValue to_gpu(const IValue& value) {
    if (value.isTensorList()) {
      std::vector<Tensor> tensors;
      for (const IValue& item : value.toListRef()) tensors.push_back(to_gpu(item).toTensor());
      return tensors;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& t = value.toTensor();
    for (const auto& pair : pairs_)
      if (pair.stand_in.is_same(t)) return pair.real;
    TORCH_CHECK_NOT_IMPLEMENTED(t.layout() == c10::kStrided, "the simulated GPU has only dense tensors");
    c10::DeviceGuard guard(c10::Device(c10::kCUDA, device));
    Tensor real = at::detail::empty_strided_generic(t.sizes(), t.strides(), allocator(), kOnGpu, t.scalar_type());
    fill(real, t);
    return real;
  }

 private:
  struct Pair {
    Tensor real, stand_in;
    const void* data;
  };

  void use(c10::Device other) {
    int index = other.has_index() ? other.index() : c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
    mixes_devices |= device >= 0 && device != index;
    device = index;
  }

  void fill(const Tensor& real, const Tensor& values) {
    Access access = access_to(real, true);
    run_kernel(stream_on(device), {access}, name_);
    if (real.numel()) std::memcpy(sim_behind(access.start), values.const_data_ptr(), access.stop - access.start);
  }

  std::vector<Pair> pairs_;
  std::vector<Access> accesses_;
  const char* name_ = "";
};

void as_it_is(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kOnCpu, stack); }

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto* result = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (result && !result->isWrite()) return as_it_is(op, stack);  // A view.

  at::AutoDispatchBelowADInplaceOrView below;
  Launch launch;
  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool writes = (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
    *value = launch.to_cpu(*value, writes);
    ++value;
  }
  TORCH_CHECK(!launch.mixes_devices, "Expected all tensors to be on the same device, in ", schema.name());
  launch.start(schema.name().c_str());
  op.redispatchBoxed(kOnCpu, stack);
  launch.finish();
  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    if (value->isScalar()) sim_synchronize_stream(stream_on(launch.device));
    *value = launch.to_gpu(*value);
  }
}

void order(int later, int earlier) {
  auto* event = sim_new_event();
  sim_record(event, earlier), sim_wait(later, event), sim_delete_event(event);
}

void copy(const OperatorHandle& op, Stack* stack) {
  bool non_blocking = torch::jit::pop(*stack).toBool();
  Tensor source = torch::jit::pop(*stack).toTensor(), target = stack->back().toTensor();
  if (!target.numel()) return;
  bool crosses = target.is_cuda() != source.is_cuda();
  int stream = stream_on((target.is_cuda() ? target : source).device().index());
  if (crosses && target.is_contiguous() && source.is_contiguous() && target.dtype() == source.dtype() &&
      target.sizes() == source.sizes() && target.is_conj() == source.is_conj() && target.is_neg() == source.is_neg()) {
    bool copied = sim_copy(access_to(target, true).start, access_to(source, false).start, target.nbytes(), stream);
    TORCH_CHECK(copied, "CUDA error: invalid argument");
    if (!non_blocking) sim_synchronize_stream(stream);
    return;
  }
  at::AutoDispatchBelowADInplaceOrView below;
  Launch launch;
  Stack arguments = {launch.to_cpu(target, true), launch.to_cpu(source, false), false};
  // As in torch, a copy between two GPUs comes after the current streams of both, and before their later work.
  int other = !crosses && target.device() != source.device() ? stream_on(source.device().index()) : stream;
  if (other != stream) order(stream, other), order(other, stream);
  launch.start("aten::copy_");
  if (other != stream) order(stream, other), order(other, stream);
  op.redispatchBoxed(kOnCpu, &arguments);
  if (crosses) sim_synchronize_stream(stream);
}

using Dtype = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Place = std::optional<c10::Device>;
using Format = std::optional<c10::MemoryFormat>;

Tensor empty(c10::IntArrayRef sizes, Dtype dtype, Layout, Place device, std::optional<bool>, Format format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, allocator(), kOnGpu, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Dtype dtype, Layout, Place device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kOnGpu, c10::dtype_or_default(dtype));
}

const Tensor& resize_tensor(const Tensor& t, c10::IntArrayRef sizes, Format format) {
  if (t.sizes() != sizes) t.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return grow(t), t;
}

Tensor& set_range(Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(t.device() == storage.device(), "Attempted to set the storage of a tensor to one on another device");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  impl->set_storage_offset(offset);
  return grow(t), t;
}

Tensor& set_nothing(Tensor& t) {
  return set_range(t, c10::Storage({}, 0, allocate_on(t.device().index(), 0), allocator(), true), 0, {0}, {});
}

void record(Tensor& t, c10::Stream stream) { record_stream(t.storage().data_ptr(), stream); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("set_.source_Storage_storage_offset", set_range);
  library.impl("set_", set_nothing);
  library.impl("record_stream", record);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());

  auto& dispatcher = c10::Dispatcher::singleton();
  const std::set<std::string> metadata_only = {"aten::set_", "aten::is_set_to", "aten::_fused_sdp_choice"};
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!name.name.starts_with("aten::") || !op->hasKernelForDispatchKey(DispatchKey::CPU) ||
        op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    library.impl(c10::toString(name).c_str(), metadata_only.count(name.name)
                                                  ? torch::CppFunction::makeFromBoxedFunction<as_it_is>()
                                                  : torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace
