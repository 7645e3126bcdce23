#include "shardwise/training/adamw.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <torch/optim/serialize.h>

#include <unordered_set>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise {
namespace {

using at::Tensor;
using torch::optim::AdamWOptions;

/// About how many values go into one fused call on a GPU. This limits the memory for the float32
/// copies of 16-bit gradients.
constexpr int64_t kBatchValues = 1 << 26;

/// `x` with the dtype, device and strides of `like`; zeros if it is undefined. The fused kernel
/// walks all its tensors' memory side by side and checks none of this.
Tensor laid_out_as(const Tensor& x, const Tensor& like) {
  if (!x.defined()) return at::zeros_like(like);
  if (x.sizes() != like.sizes()) {
    throw Error(detail::concat("AdamW: a parameter has the shape ", like.sizes(),
                               " but its gradient or state has ", x.sizes(),
                               "; make the optimizer after the model is split or loaded"));
  }
  const bool same = x.strides() == like.strides() && x.dtype() == like.dtype() &&
                    x.device() == like.device() && !x.is_conj() && !x.is_neg();
  return same ? x : at::empty_like(like).copy_(x);
}

/// The tensor that the kernel updates: the master weights of a 16-bit parameter, and otherwise the
/// parameter itself, or a contiguous copy if it is not dense.
Tensor working_copy(const Tensor& parameter, AdamWParamState& state) {
  const auto wide = at::toOpMathType(parameter.scalar_type());
  if (wide == parameter.scalar_type()) {
    state.master(Tensor());
    return parameter.is_non_overlapping_and_dense() ? parameter : parameter.contiguous();
  }
  Tensor fresh = parameter.to(wide);
  // A master weight that no longer rounds to its parameter is out of date. The values are compared
  // because loading a tensor does not always bump its version counter.
  if (state.master().defined()) {
    const Tensor master = laid_out_as(state.master(), fresh);
    at::where_out(fresh, master.to(parameter.scalar_type()).eq(parameter), master, fresh);
  }
  state.master(fresh);
  return fresh;
}

/// Parameters of one group that go through the kernel together.
class Batch {
 public:
  explicit Batch(const AdamWOptions& options) : options_(options) {}

  void add(const Tensor& parameter, AdamWParamState& state) {
    const Tensor work = working_copy(parameter, state);
    state.exp_avg(laid_out_as(state.exp_avg(), work));
    state.exp_avg_sq(laid_out_as(state.exp_avg_sq(), work));
    if (options_.amsgrad()) state.max_exp_avg_sq(laid_out_as(state.max_exp_avg_sq(), work));
    const Tensor gradient = laid_out_as(parameter.grad().to_dense(), work);
    state.step(state.step() + 1);
    if (work.numel() == 0) return;

    const auto real = [](const Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; };
    const bool fits = !work_.empty() && work.is_cuda() && work.device() == work_[0].device() &&
                      real(work).dtype() == work_[0].dtype() && state.step() == step_ &&
                      values_ < kBatchValues;
    if (!fits) run();
    step_ = state.step();
    values_ += work.numel();
    work_.push_back(real(work));
    gradients_.push_back(real(gradient));
    exp_avgs_.push_back(real(state.exp_avg()));
    exp_avg_sqs_.push_back(real(state.exp_avg_sq()));
    if (options_.amsgrad()) max_exp_avg_sqs_.push_back(real(state.max_exp_avg_sq()));
    results_.emplace_back(parameter, work);
  }

  void run() {
    if (work_.empty()) return;
    const std::vector steps(work_.size(),
                            at::full({}, step_, work_[0].options().dtype(at::kFloat)));
    const auto [beta1, beta2] = options_.betas();
    at::_fused_adamw_(work_, gradients_, exp_avgs_, exp_avg_sqs_, max_exp_avg_sqs_, steps,
                      options_.lr(), beta1, beta2, options_.weight_decay(), options_.eps(),
                      options_.amsgrad(),
                      /*maximize=*/false);
    for (const auto& [parameter, work] : results_) {
      if (work.is_same(parameter)) {
        torch::autograd::impl::bump_version(parameter);
      } else {
        parameter.copy_(work);
      }
    }
    for (auto* list : {&work_, &gradients_, &exp_avgs_, &exp_avg_sqs_, &max_exp_avg_sqs_})
      list->clear();
    results_.clear();
    values_ = 0;
  }

 private:
  const AdamWOptions& options_;
  int64_t step_ = 0;
  int64_t values_ = 0;
  std::vector<Tensor> work_, gradients_, exp_avgs_, exp_avg_sqs_, max_exp_avg_sqs_;
  std::vector<std::pair<Tensor, Tensor>> results_;
};

}  // namespace

std::unique_ptr<torch::optim::OptimizerParamState> AdamWParamState::clone() const {
  return std::make_unique<AdamWParamState>(*this);
}

void AdamWParamState::serialize(torch::serialize::InputArchive& archive) {
  torch::optim::AdamWParamState::serialize(archive);
  c10::IValue saved;
  if (archive.try_read("master", saved)) master(saved.toTensor());
}

void AdamWParamState::serialize(torch::serialize::OutputArchive& archive) const {
  torch::optim::AdamWParamState::serialize(archive);
  if (master().defined()) archive.write("master", c10::IValue(master()));
}

Tensor AdamW::step(LossClosure closure) {
  Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  const c10::NoGradGuard no_grad;
  std::unordered_set<const c10::TensorImpl*> stepped;
  for (auto& group : param_groups_) {
    Batch batch(static_cast<const AdamWOptions&>(group.options()));
    for (const Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      if (!stepped.insert(parameter.unsafeGetTensorImpl()).second) continue;  // tied
      auto& state = state_[parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<AdamWParamState>();
      batch.add(parameter, dynamic_cast<AdamWParamState&>(*state));
    }
    batch.run();
  }
  return loss;
}

void AdamW::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<AdamWParamState, AdamWOptions>(archive, *this);
}

void AdamW::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<AdamWParamState, AdamWOptions>(archive, *this);
}

}  // namespace shardwise
