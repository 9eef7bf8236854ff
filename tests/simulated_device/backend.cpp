// A simulated accelerator: host memory and CPU kernels, under CUDA's rules about devices, forks and failed indices.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

using namespace at;

namespace {

constexpr auto SIM = DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1);

// ---- The state of a process

thread_local DeviceIndex current_index = 0;
pid_t started_in = 0;
bool has_asserted = false;
std::optional<Generator> default_generator;

DeviceIndex device_count() {
  std::string_view visible = getenv("SIMULATED_DEVICES") ? getenv("SIMULATED_DEVICES") : "0";
  return std::ranges::count(visible, ',') + 1;
}

void start() {
  if (!started_in) started_in = getpid();
  TORCH_CHECK(started_in == getpid(), "Cannot re-initialize sim in forked subprocess");
}

void require_no_assert() { TORCH_CHECK(!has_asserted, "sim error: device-side assert triggered"); }

// ---- Memory, devices and generators

struct SimAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    start();
    // As floats these bytes are NaN, so that a read of fresh memory shows.
    void* data = bytes ? memset(c10::alloc_cpu(bytes), 0xff, bytes) : nullptr;
    return {data, data, c10::free_cpu, Device(SIM, current_index)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} sim_allocator;

// Every operator ends before it returns, so there is one stream and nothing to wait for.
struct SimGuard : c10::impl::NoOpDeviceGuardImpl<SIM> {
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(SIM, current_index); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "sim error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override { require_no_assert(); }
};

struct SimGenerator : CPUGeneratorImpl {
  explicit SimGenerator(DeviceIndex index) {
    device_ = Device(SIM, index);
    key_set_ = SIM_KEYS;
  }
};

struct SimHooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<SimGenerator>(index); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard on(storage.device());
    auto fresh = sim_allocator.allocate(bytes);
    if (bytes && storage.nbytes()) memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
  }
} sim_hooks;

// ---- The operators that the CPU fallback is built on

Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  require_no_assert();
  auto view = from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor sim_copy(const Tensor& from, const Tensor& to, bool) {
  bool is_itself = from.data_ptr() == to.data_ptr() && from.sizes() == to.sizes() && from.strides() == to.strides();
  if (to.numel() && !is_itself) host_view(to).copy_(host_view(from));
  return to;
}

// The fallback's own copies of every operand would take most of the time. An empty output has yet to grow.
std::vector<Tensor> sim_to_cpu(TensorList tensors) {
  std::vector<Tensor> found;
  for (const auto& each : tensors) found.push_back(each.numel() ? host_view(each) : each.cpu());
  return found;
}

void grow_storage(const Tensor& tensor) {
  auto bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && bytes > tensor.storage().nbytes()) sim_hooks.resizePrivateUse1Bytes(tensor.storage(), bytes);
}

const Tensor& sim_resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

Tensor& sim_set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  grow_storage(tensor);
  return tensor;
}

Tensor sim_empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(sizes, &sim_allocator, SIM_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor sim_empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(sizes, strides, &sim_allocator, SIM_KEYS, c10::dtype_or_default(dtype));
}

// ---- Every other operator

// As on CUDA, only indices and scalars that are read may be on the CPU.
bool may_be_on_the_cpu(const Tensor& tensor, const c10::Argument& argument) {
  bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  bool is_index_list = argument.name() == "indices" && argument.type()->kind() == c10::TypeKind::ListType;
  return (tensor.dim() == 0 && !is_written) || is_index_list;
}

void require_one_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  std::optional<Device> first;
  auto check = [&](const c10::IValue& value, const c10::Argument& argument) {
    TORCH_CHECK(!value.isGenerator() || value.toGenerator().device().type() == SIM,
                "Expected a 'sim' device type for generator but found 'cpu'");
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const auto& tensor = value.toTensor();
    if (tensor.is_cpu() && may_be_on_the_cpu(tensor, argument)) return;
    TORCH_CHECK(!first || *first == tensor.device(), "Expected all tensors to be on the same device, but found ", *first,
                " and ", tensor.device(), " in ", schema.name());
    first = tensor.device();
  };
  for (size_t at = 0; at < values.size(); ++at) {
    if (!values[at].isList()) check(values[at], schema.arguments()[at]);
    else for (const auto& each : values[at].toListRef()) check(each, schema.arguments()[at]);
  }
}

// Meanwhile the CPU's kernels draw from the device's random stream.
struct DrawingFrom {
  Generator own;
  explicit DrawingFrom(Generator generator) : own(std::move(generator)) { swap_states(); }
  ~DrawingFrom() { swap_states(); }
  void swap_states() {
    auto cpu = at::detail::getDefaultCPUGenerator();
    auto state = cpu.get_state();
    cpu.set_state(own.get_state());
    own.set_state(state);
  }
};

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  size_t count = op.schema().arguments().size();
  require_one_device(op.schema(), torch::jit::last(*stack, count));
  require_no_assert();
  std::optional<DrawingFrom> drawing;
  for (auto value = stack->end() - count; value != stack->end(); ++value) {
    if (!value->isGenerator()) continue;
    drawing.emplace(value->toGenerator());
    *value = c10::IValue();
  }
  if (!drawing && op.hasTag(Tag::nondeterministic_seeded)) drawing.emplace(*default_generator);
  try {
    native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    // As on CUDA, a bad index costs the process its device for good.
    std::string_view message = error.what_without_backtrace();
    has_asserted = message.find("out of bounds") != message.npos || message.find("index out of range") != message.npos;
    throw;
  }
}

const bool has_hooks = (RegisterPrivateUse1HooksInterface(&sim_hooks), true);

}  // namespace

extern "C" void set_default_generator(c10::GeneratorImpl* generator) {
  default_generator = Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

REGISTER_ALLOCATOR(SIM, &sim_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard)

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim_empty);
  m.impl("empty_strided", sim_empty_strided);
  m.impl("resize_", sim_resize);
  m.impl("_copy_from", sim_copy);
  m.impl("_to_cpu", sim_to_cpu);
  m.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
    return sim_copy(from, to.resize_(from.sizes()), false);
  });
  m.impl("_local_scalar_dense", [](const Tensor& tensor) { return host_view(tensor).item(); });
  m.impl("record_stream", [](Tensor&, Stream) {});
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("is_set_to", native::is_set_to);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", [](Tensor& tensor, Storage storage) -> Tensor& { return native::set_(tensor, storage); });
  m.impl("set_.source_Storage_storage_offset", sim_set_storage);
}
