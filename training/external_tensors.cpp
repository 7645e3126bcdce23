#include "training/external_tensors.h"

#include <ATen/Functions.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include "memory/pooled_tensor.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Several if `recompute` calls are nested.
thread_local std::vector<ExternalTensors*> recorders;
thread_local bool is_in_operator = false;

/// Lives while an operator runs. The operators that it calls in turn are not observed.
struct OperatorCall : at::ObserverContext {
  OperatorCall() { is_in_operator = true; }
  OperatorCall(const OperatorCall&) = delete;
  OperatorCall& operator=(const OperatorCall&) = delete;
  ~OperatorCall() override { is_in_operator = false; }
};

bool has_plain_storage(const at::Tensor& x) {
  return x.defined() && x.has_storage() && !x.is_nested();
}

const c10::StorageImpl* storage_of(const at::Tensor& x) {
  return x.storage().unsafeGetStorageImpl();
}

at::Tensor as_bytes(const c10::Storage& storage) {
  return at::empty({0}, at::dtype(at::kByte).device(storage.device())).set_(storage);
}

size_t count_hooks(const at::Tensor& x) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(x);
  return meta != nullptr && meta->cpp_hooks_list_ ? meta->cpp_hooks_list_->size() : 0;
}

template <typename Visit>
void for_each_tensor_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && has_plain_storage(value.toTensor())) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor_in(item, visit);
}

bool is_written(const c10::Argument& argument) {
  // Batch and instance norms update their statistics, although their schemas do not say so.
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (is_in_operator || recorders.empty()) return nullptr;
  const auto schema = call.operator_schema();
  if (!schema) return nullptr;  // a span of the profiler
  auto context = std::make_unique<OperatorCall>();
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    for_each_tensor_in(call.inputs()[i], [&](const at::Tensor& x) {
      for (auto* recorder : recorders)
        recorder->note_argument(x, is_written(schema->arguments()[i]));
    });
  }
  return context;
}

void note_result_for_all(const at::Tensor& x) {
  for (auto* recorder : recorders) recorder->note_result(x);
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context == nullptr) return;
  for (const c10::IValue& output : call.outputs()) for_each_tensor_in(output, note_result_for_all);
}

}  // namespace

void ExternalTensors::note_argument(const at::Tensor& x, bool is_written) {
  if (made_.contains(storage_of(x)) || x.is_inference()) return;
  auto use = uses_.find(storage_of(x));
  if (use == uses_.end()) {
    // An async collective's result comes from another thread.
    if (graph_->made(x)) return void(made_.insert(storage_of(x)));
    const auto& counter = x.unsafeGetTensorImpl()->version_counter();
    use = uses_
              .emplace(storage_of(x), Use{x.storage().getWeakStorageImpl(), counter,
                                          counter.current_version(), at::DimVector(x.sizes())})
              .first;
  }
  if (x.requires_grad()) with_gradients_.try_emplace(x.unsafeGetTensorImpl(), x.getIntrusivePtr());
  if (!is_written || use->second.bytes_before.defined()) return;
  changed_a_graph_ |= x.requires_grad() && c10::GradMode::is_enabled();
  use->second.bytes_before = as_bytes(x.storage()).clone();
  // Scratch tensors that came from no operator get here too. Their copies must not pile up.
  std::erase_if(uses_, [](const auto& entry) { return entry.second.storage.expired(); });
}

void ExternalTensors::note_result(const at::Tensor& x) {
  if (!uses_.contains(storage_of(x))) made_.insert(storage_of(x));
}

std::vector<at::Tensor> ExternalTensors::record(
    const std::function<std::vector<at::Tensor>()>& function, const Subgraph& graph) {
  std::optional<at::CallbackHandle> observer;
  if (recorders.empty()) {
    observer =
        at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    observe_new_tensors(note_result_for_all);
  }
  graph_ = &graph;
  recorders.push_back(this);
  const auto stop = c10::make_scope_exit([&] {
    recorders.pop_back();
    made_ = {};
    if (!observer) return;
    at::removeCallback(*observer);
    observe_new_tensors(nullptr);
  });
  std::vector<at::Tensor> outputs = function();
  if (changed_a_graph_) {
    throw Error(
        "recompute: the function changed, in place, a tensor that needs a gradient and that it did "
        "not make, so it cannot be run again; clone the tensor first");
  }
  // The caller may change the outputs as it likes.
  for (const at::Tensor& output : outputs) {
    const auto use = has_plain_storage(output) ? uses_.find(storage_of(output)) : uses_.end();
    if (use != uses_.end() && !use->second.bytes_before.defined()) uses_.erase(use);
  }
  return outputs;
}

void ExternalTensors::rewound(const std::function<void()>& action) const {
  struct Present {
    at::Tensor bytes;
    at::Tensor values;
    c10::VariableVersion counter;
    uint32_t version;
  };
  std::vector<Present> presents;
  std::vector<std::pair<at::Tensor, size_t>> hooked;
  for (const auto& entry : with_gradients_) {
    const at::Tensor x(entry.second.lock());
    if (const size_t hooks = x.defined() ? count_hooks(x) : 0) hooked.emplace_back(x, hooks);
  }
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [x, hooks] : hooked)
      torch::autograd::impl::get_autograd_meta(x)->cpp_hooks_list_->resize(hooks);
    for (Present& present : presents) {
      present.bytes.copy_(present.values);
      present.counter.set_version(present.version);
    }
  });
  for (const auto& [key, use] : uses_) {
    const c10::Storage storage(use.storage.lock());
    if (!storage) continue;
    const bool was_written = use.bytes_before.defined();
    if (was_written ? storage.nbytes() != use.bytes_before.nbytes()
                    : use.counter.current_version() != use.version) {
      throw Error(concat("recompute: a tensor of the shape ", at::IntArrayRef(use.shape),
                         " that the function uses was changed in place after the forward pass "
                         "read it, so running it again would give another result; change the "
                         "tensor after backward, or give the function a clone"));
    }
    if (!was_written) continue;
    const at::Tensor bytes = as_bytes(storage);
    presents.push_back({bytes, bytes.clone(), use.counter, use.counter.current_version()});
    bytes.copy_(use.bytes_before);
  }
  action();
}

}  // namespace shardwise::detail
