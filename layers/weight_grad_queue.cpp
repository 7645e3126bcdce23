#include "layers/weight_grad_queue.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "layers/gradient_dtype.h"
#include "layers/versions.h"
#include "shardwise/errors.h"

namespace shardwise::detail {
namespace {

bool has_hooks(const at::Tensor& parameter) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(parameter);
  if (!meta->hooks_.empty() || meta->post_acc_grad_hooks_) return true;
  const auto node = torch::autograd::impl::try_get_grad_accumulator(parameter);
  return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
}

}  // namespace

std::shared_ptr<WeightGradQueue>& WeightGradQueue::current() {
  thread_local std::shared_ptr<WeightGradQueue> queue;
  return queue;
}

std::shared_ptr<WeightGradQueue> WeightGradQueue::current_for(const at::Tensor& weight) {
  const bool applies =
      current() && weight.requires_grad() && weight.is_leaf() && !has_hooks(weight);
  return applies ? current() : nullptr;
}

void WeightGradQueue::add(std::vector<at::Tensor> operands, std::function<void()> work) {
  if (!postpones_) return work();
  const int64_t versions = sum_of_versions(operands);
  const std::lock_guard lock(mutex_);
  items_.push_back({std::move(operands), versions, std::move(work)});
}

void WeightGradQueue::run() {
  const c10::NoGradGuard no_grad;
  for (Item& queued : std::exchange(items_, {})) {
    const Item item = std::move(queued);  // so that its operands are freed at once
    if (sum_of_versions(item.operands) != item.versions) {
      throw Error(
          "a layer's input, or its output's gradient, was changed in place before zero_bubble used "
          "it for the weight's gradient; clone it before the change");
    }
    item.work();
  }
}

bool has_plain_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  return gradient.defined() && !gradient.is_sparse() && gradient.is_contiguous();
}

void accumulate_gradient(const at::Tensor& parameter, const at::Tensor& gradient) {
  at::Tensor& sum = parameter.mutable_grad();
  if (sum.defined() && !sum.is_sparse()) return void(sum.add_(gradient));
  sum = (sum.defined() ? gradient + sum : gradient).to(gradient_dtype(parameter));
}

}  // namespace shardwise::detail
