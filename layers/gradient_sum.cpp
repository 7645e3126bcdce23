#include "layers/gradient_sum.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/VariableHooksInterface.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "layers/gradient_dtype.h"
#include "layers/weight_grad_queue.h"
#include "parallel/collectives/sparse_sum.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/split.h"
#include "shardwise/errors.h"
#include "shardwise/layers/label.h"
#include "shardwise/parallel/primitives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// The hook that all-reduces a parameter's gradient. A parameter has one, for all its groups.
struct SumHook {
  struct Sum {
    Group group;
    Label label;
  };
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;  // which owns this
  std::vector<Sum> sums = {};
  bool averages_copies = false;

  int copies() const {
    int product = 1;
    for (const Sum& sum : sums) product *= sum.group.communicator().copies();
    return product;
  }

  at::TensorBase operator()(const at::TensorBase& arriving) const {
    at::Tensor gradient =
        arriving.defined() ? at::Tensor(arriving) : zero_gradient(at::Tensor(parameter.lock()));
    // A 16-bit gradient is rounded once, however many steps it takes.
    const auto dtype = gradient.scalar_type();
    const int divisor = averages_copies ? copies() : 1;
    if (sums.size() > 1 || divisor > 1) gradient = gradient.to(at::toOpMathType(dtype));
    for (const auto& [group, label] : sums) {
      const CallScope caller(label.text());
      gradient = gradient.is_sparse() ? sparse_sum(gradient, group) : reduce_from(gradient, group);
    }
    gradient = (divisor > 1 ? gradient / divisor : gradient).to(dtype);
    // LibTorch lets no hook replace an undefined gradient, so the other ranks' sum goes straight to
    // `grad`. That would be wrong in `autograd::grad`, where LibTorch's error stands.
    const auto* chosen_inputs = torch::autograd::get_current_graph_task_exec_info();
    if (arriving.defined() || (chosen_inputs != nullptr && !chosen_inputs->empty()))
      return gradient;
    accumulate_gradient(at::Tensor(parameter.lock()), gradient);
    return {};
  }
};

SumHook* find_hook(const at::Tensor& parameter) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(parameter);
  if (meta == nullptr || !meta->cpp_hooks_list_) return nullptr;
  for (auto& hook : *meta->cpp_hooks_list_) {
    if (auto* ours = hook.target<SumHook>()) return ours;
  }
  return nullptr;
}

SumHook& hook_of(const at::Tensor& parameter) {
  if (find_hook(parameter) == nullptr) {
    // LibTorch hooks only tensors that need a gradient, but the hook stays when they are frozen.
    const bool frozen = !parameter.requires_grad();
    parameter.set_requires_grad(true);
    at::impl::GetVariableHooks()->_register_hook(
        parameter, SumHook{decltype(SumHook::parameter)(parameter.getIntrusivePtr())});
    parameter.set_requires_grad(!frozen);
  }
  return *find_hook(parameter);
}

}  // namespace

void average_sum_over_data(const at::Tensor& parameter) {
  SumHook* const hook = find_hook(parameter);
  if (hook == nullptr || hook->averages_copies || hook->copies() == 1) return;
  hook->averages_copies = true;
  const c10::NoGradGuard no_grad;
  if (parameter.grad().defined()) parameter.mutable_grad().div_(hook->copies());
}

bool is_summed(const at::Tensor& parameter) { return find_hook(parameter) != nullptr; }

bool is_summed_over(const at::Tensor& parameter, const Group& group) {
  return is_summed(parameter) &&
         std::ranges::any_of(find_hook(parameter)->sums,
                             [&](const auto& sum) { return common_ranks(sum.group, group) > 1; });
}

void sum_gradients_like(const at::Tensor& parameter, const at::Tensor& like,
                        const std::string& name) {
  if (!like.defined() || !is_summed(like)) return;
  for (const auto& sum : find_hook(like)->sums) {
    sum_gradients_over(parameter, sum.group, "SharedWeights", name);
  }
}

std::string sum_label(const at::Tensor& parameter, const Group& group) {
  if (!is_summed(parameter)) return {};
  for (const auto& sum : find_hook(parameter)->sums) {
    if (sum.group.ranks() == group.ranks()) return sum.label.text();
  }
  return {};
}

void label_sums(const at::Tensor& parameter, const std::string& path) {
  if (!is_summed(parameter)) return;
  for (auto& sum : find_hook(parameter)->sums) sum.label.set_path(path);
}

void check_not_summed_over(const at::Tensor& parameter, const Group& group) {
  if (!is_summed(parameter)) return;
  for (const auto& sum : find_hook(parameter)->sums) {
    if (common_ranks(sum.group, group) <= 1) continue;
    throw ConfigError(concat("the layer is in SharedWeights over '", sum.group.name(),
                             "', so it cannot be split over '", group.name(),
                             "'; do one or the other"));
  }
}

void sum_gradients_over(const at::Tensor& parameter, const Group& group, const std::string& owner,
                        const std::string& name) {
  if (group.size() == 1 || !(parameter.is_floating_point() || parameter.is_complex())) return;
  auto& sums = hook_of(parameter).sums;
  for (const auto& earlier : sums) {
    const int common = common_ranks(earlier.group, group);
    if (common == group.size()) return;
    if (common > 1 && common < earlier.group.size()) {
      throw ConfigError(concat(owner, " `", name, "` is shared over both '", earlier.group.name(),
                               "' and '", group.name(),
                               "', which overlap; share it once, over a named group "
                               "of all their axes"));
    }
  }
  std::erase_if(sums, [&](const auto& earlier) { return common_ranks(earlier.group, group) > 1; });
  sums.push_back({group, {concat(owner, "(", name, ")"), group}});
}

}  // namespace shardwise::detail
