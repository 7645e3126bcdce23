#include "shardwise/training/adamw.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <torch/optim/serialize.h>

#include <unordered_set>

#include "parallel/groups/call_signature.h"
#include "parallel/groups/zero_setup.h"
#include "shardwise/errors.h"
#include "training/optim/state_shards.h"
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

  void add(const Tensor& parameter, const Tensor& given_gradient, AdamWParamState& state) {
    const Tensor work = working_copy(parameter, state);
    state.exp_avg(laid_out_as(state.exp_avg(), work));
    state.exp_avg_sq(laid_out_as(state.exp_avg_sq(), work));
    if (options_.amsgrad()) state.max_exp_avg_sq(laid_out_as(state.max_exp_avg_sq(), work));
    const Tensor gradient = laid_out_as(given_gradient, work);
    state.step(state.step() + 1);
    // An empty shard's version must keep up with the others': see `DataShard`.
    if (work.numel() == 0) return torch::autograd::impl::bump_version(parameter);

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

void AdamW::shard_state(ModuleRef model, const ProcessGroupManager& groups) {
  groups.zero_setup()->note_sharded_state();
  if (groups.layout().zero < 1 || groups.data().size() == 1) return;
  shards_ = std::make_shared<detail::StateShards>(model, groups);
  for (const auto& group : param_groups_) {
    for (const Tensor& parameter : group.params()) {
      const Split* split = shards_->split_of(parameter);
      const auto found = state_.find(parameter.unsafeGetTensorImpl());
      if (split == nullptr || found == state_.end() || !found->second) continue;
      auto& state = dynamic_cast<AdamWParamState&>(*found->second);
      for (Tensor* x :
           {&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq(), &state.master()}) {
        if (x->defined() && x->sizes() == parameter.sizes())
          *x = detail::own_rows(*x, split).clone();
      }
    }
  }
}

std::optional<Split> AdamW::state_split(const Tensor& parameter) const {
  const Split* split = shards_ ? shards_->split_of(parameter) : nullptr;
  return split != nullptr ? std::optional(*split) : std::nullopt;
}

Tensor AdamW::step(LossClosure closure) {
  Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  const c10::NoGradGuard no_grad;
  const detail::CallScope caller("AdamW::step");
  std::unordered_set<const c10::TensorImpl*> seen;  // since a tied parameter may come twice
  std::vector<Tensor> stepped;
  std::vector<size_t> group_ends;
  for (const auto& group : param_groups_) {
    std::ranges::copy_if(group.params(), std::back_inserter(stepped), [&](const Tensor& parameter) {
      return parameter.grad().defined() && seen.insert(parameter.unsafeGetTensorImpl()).second;
    });
    group_ends.push_back(stepped.size());
  }
  if (shards_) shards_->check_same_parameters(stepped);

  for (size_t group = 0, next = 0; group < param_groups_.size(); ++group) {
    Batch batch(static_cast<const AdamWOptions&>(param_groups_[group].options()));
    for (; next < group_ends[group]; ++next) {
      const Tensor& parameter = stepped[next];
      const Split* split = shards_ ? shards_->split_of(parameter) : nullptr;
      auto& state = state_[parameter.unsafeGetTensorImpl()];
      if (!state) state = std::make_unique<AdamWParamState>();
      batch.add(detail::own_rows(parameter, split),
                detail::own_rows(parameter.grad().to_dense(), split),
                dynamic_cast<AdamWParamState&>(*state));
    }
    batch.run();
  }
  for (size_t i = 0; shards_ && i < stepped.size(); ++i) shards_->all_gather(stepped[i]);
  return loss;
}

void AdamW::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<AdamWParamState, AdamWOptions>(archive, *this);
}

void AdamW::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<AdamWParamState, AdamWOptions>(archive, *this);
}

}  // namespace shardwise
