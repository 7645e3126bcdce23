// Gives every ATen operator that has a CPU kernel one for CUDA tensors too, which checks the call
// as a GPU would and then runs the CPU kernel. Composite operators need none: they call these.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "simulated_gpu/device/cuda_rules.h"
#include "simulated_gpu/device/generator.h"
#include "simulated_gpu/device/host_views.h"
#include "simulated_gpu/device/memory.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// Replaces each tensor in `value` by `convert` of it. A list is replaced, and not changed.
template <typename Convert>
void map_tensors(IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) value = convert(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  c10::impl::GenericList list(value.toList().elementType());
  for (IValue entry : value.toListRef()) {
    map_tensors(entry, convert);
    list.push_back(std::move(entry));
  }
  value = list;
}

/// The device of the first CUDA tensor, or the one that a factory is asked for.
c10::Device device_of_call(const OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  std::optional<c10::Device> found;
  for (IValue value : arguments) {
    if (value.isDevice() && !found) found = resolve(value.toDevice());
    map_tensors(value, [&](const Tensor& x) {
      if (x.is_cuda() && !found) found = x.device();
      return x;
    });
  }
  TORCH_CHECK(found, "simulated GPU: ", op.schema().name(), " got a CUDA generator and no tensor");
  return *found;
}

void run_cpu_kernel(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const bool sparse = keys.has(DispatchKey::Sparse);
  op.redispatchBoxed(DispatchKeySet(sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
}

void run_on_host(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const size_t first = stack->size() - arguments.size();
  const c10::Device device = device_of_call(op, arguments);
  const c10::DeviceGuard on_device(device);
  // The CPU kernel's own calls are not the program's.
  const at::DisableRecordFunctionGuard unobserved;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  check_kernel_exists(op, arguments);
  const bool host_waits = needs_host_wait(op, arguments);
  const bool is_copy = schema.name() == "aten::copy_";
  const c10::Stream stream = current_stream(device);
  // A copy between two GPUs is ordered with the current streams of both.
  std::optional<c10::Stream> source_stream;
  if (is_copy && arguments[1].toTensor().is_cuda()) {
    source_stream = current_stream(arguments[1].toTensor().device());
    make_wait(stream, clock_of(*source_stream));
  }

  Kernel kernel(schema.name(), stream);
  HostViews views(device);
  std::vector<Tensor> written;
  const bool returns_cpu_tensor = is_copy && arguments[0].toTensor().is_cpu();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    IValue& value = (*stack)[first + i];
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (argument.name() == "generator") {
      value = next_draws(value.isNone() ? default_generator(device) : value.toGenerator());
    }
    map_tensors(value, [&](const Tensor& x) {
      const bool fits =
          x.is_cpu() ? accepts_cpu_tensor(op, argument, x) : x.device() == device || is_copy;
      TORCH_CHECK(fits, "simulated GPU: expected all tensors to be on the same device, but `",
                  argument.name(), "` of ", schema.name(), " is on ", x.device(), ", not ", device);
      if (x.is_cpu()) return x;
      for (const Tensor& part : dense_parts(x)) kernel.use(part, is_written(argument));
      if (is_written(argument)) written.push_back(x);
      return views.to_host(x);
    });
  }
  if (host_waits) synchronize(clock_of(stream));
  kernel.await_inputs();
  run_cpu_kernel(op, keys, stack);
  if (source_stream) make_wait(*source_stream, clock_of(stream));

  for (const Tensor& x : written) views.update(x);
  for (size_t i = first; i < stack->size() && !returns_cpu_tensor; ++i) {
    map_tensors((*stack)[i], [&](const Tensor& on_host) {
      Tensor result = views.to_device(on_host);
      for (const Tensor& part : dense_parts(result)) kernel.use(part, /*writes=*/true);
      return result;
    });
  }
}

/// Whether the CPU kernel of `op` touches no values, so that it serves CUDA tensors as it is.
bool reads_only_metadata(const OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  if (!returns.empty() && returns[0].alias_info() != nullptr && !is_written(returns[0]))
    return true;
  static const std::set<std::string> names = {
      "aten::set_",        "aten::is_set_to",
      "aten::sparse_dim",  "aten::dense_dim",
      "aten::_nnz",        "aten::is_coalesced",
      "aten::_coalesced_", "aten::_sparse_coo_tensor_with_dims_and_tensors"};
  return names.contains(op.schema().name());
}

/// The CPU kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& x, double p, std::optional<bool> train) {
  if (train == false) p = 0;
  const Tensor keep = at::empty_like(x, x.options().dtype(at::kBool)).bernoulli_(1 - p);
  return {x * keep * (p < 1 ? 1 / (1 - p) : 0), keep};
}

/// A GPU adds in a tree, and so is far more exact than the CPU kernel, which adds one by one.
Tensor vector_norm(const Tensor& x, const at::Scalar& p, at::OptionalIntArrayRef dims,
                   bool keep_dims, std::optional<at::ScalarType> dtype) {
  Tensor norm = at::empty({0}, x.options().dtype(at::kDouble));
  at::linalg_vector_norm_out(norm, x, p, dims, keep_dims,
                             x.is_complex() ? at::kComplexDouble : at::kDouble);
  return norm.to(c10::toRealValueType(dtype.value_or(x.scalar_type())));
}

/// The CPU has no kernel for it. Products of 16-bit floats are exact in float32.
Tensor mm_with_dtype(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  TORCH_CHECK(a.dtype() == b.dtype(), "simulated GPU: mm got ", a.dtype(), " and ", b.dtype());
  return a.to(dtype).mm(b.to(dtype));
}

void record_tensor_stream(Tensor& x, c10::Stream stream) {
  record_stream(x.storage().data_ptr(), stream);
}

void register_kernels(torch::Library& library, DispatchKey on_cpu, DispatchKey on_gpu) {
  using Function = torch::CppFunction;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(on_gpu)) continue;
    // These have one kernel for all devices, which looks for CUDA code that is not there.
    static const std::set<std::string> choosers = {"aten::copy_", "aten::convolution",
                                                   "aten::convolution_backward"};
    if (!op->hasKernelForDispatchKey(on_cpu) && !choosers.contains(c10::toString(name))) continue;
    library.impl(c10::toString(name).c_str(),
                 reads_only_metadata(*op) ? Function::makeFromBoxedFunction<run_cpu_kernel>()
                                          : Function::makeFromBoxedFunction<run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("linalg_vector_norm", vector_norm);
  library.impl("mm.dtype", mm_with_dtype);
  library.impl("native_dropout", native_dropout);
  library.impl("record_stream", record_tensor_stream);
  register_kernels(library, DispatchKey::CPU, DispatchKey::CUDA);
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  register_kernels(library, DispatchKey::SparseCPU, DispatchKey::SparseCUDA);
}

}  // namespace
}  // namespace simulated
