#include "shardwise/parallel/vocabulary.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "parallel/arguments.h"
#include "parallel/channel.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise {
namespace {

using at::Tensor;
using detail::require;
using LossOptions = torch::nn::functional::CrossEntropyFuncOptions;

/// Checks the logits, and whatever `more` checks. Returns the vocabulary's division.
template <typename More>
Partition check_logits(const Tensor& logits, int64_t vocabulary, const Group& group,
                       More more) try {
  detail::check_tensor(logits);
  require(vocabulary > 0, "the vocabulary is ", vocabulary, "; give the whole vocabulary's size");
  Partition classes = Partition::even(vocabulary, group.size());
  require(logits.is_floating_point(), "the logits are ", logits.scalar_type(), "; give floats");
  require(logits.dim() > 0 && logits.size(-1) == classes.size(group.rank()),
          "the logits have the shape ", logits.sizes(), ", but a vocabulary of ", vocabulary,
          " gives the ranks the widths ", classes,
          "; pass this rank's part, with the classes last");
  more();
  return classes;
} catch (const detail::Refusal& refusal) {
  group.channel().refuse("check", refusal.what());
}

void check_target(const Tensor& logits, const Tensor& target, int64_t vocabulary,
                  const LossOptions& options) {
  detail::check_tensor(target);
  require(target.scalar_type() == at::kLong, "the target is ", target.scalar_type(),
          "; give class indices as int64 (class probabilities are not supported)");
  require(target.sizes() == logits.sizes().slice(0, logits.dim() - 1), "the target has the shape ",
          target.sizes(), " and the logits ", logits.sizes(), "; give one index for each row");
  require(options.label_smoothing() >= 0 && options.label_smoothing() <= 1, "label_smoothing is ",
          options.label_smoothing(), "; give 0 to 1");
  require(!options.weight().defined() || options.weight().sizes().equals({vocabulary}),
          "`weight` must have one value for each of the ", vocabulary, " classes");
  detail::check_indices(target.masked_fill(target == options.ignore_index(), 0), vocabulary,
                        "target");
}

/// The greatest `k` along the last dimension, equal ones in their present order.
std::tuple<Tensor, Tensor> greatest(const Tensor& x, int64_t k) {
  if (k == 1 && x.size(-1) > 0) return x.max(-1, /*keepdim=*/true);
  const auto [values, indices] = x.sort(/*stable=*/true, -1, /*descending=*/true);
  return {values.slice(-1, 0, k), indices.slice(-1, 0, k)};
}

}  // namespace

// One message a call. For each row a rank gives its greatest logit, its sum of exponentials below
// that, the target's logit if it holds it, and for smoothing its weighted sum of logits.
Tensor vocab_parallel_cross_entropy(const Tensor& logits, const Tensor& target, int64_t vocabulary,
                                    const Group& group, const LossOptions& options) {
  const detail::Caller caller("vocab_parallel_cross_entropy");
  const Partition classes = check_logits(
      logits, vocabulary, group, [&] { check_target(logits, target, vocabulary, options); });
  const int64_t offset = classes.offset(group.rank());
  const int64_t width = logits.size(-1);
  const Tensor x = logits.to(at::toOpMathType(logits.scalar_type()));
  const Tensor ignored = target == options.ignore_index();
  const Tensor weights = options.weight().defined() ? options.weight().to(x.options()) : Tensor();
  const double smoothing = options.label_smoothing();

  // Finite, so that a shard of masked (-inf) logits, or an empty one, adds exactly nothing.
  constexpr float kFloor = std::numeric_limits<float>::lowest();
  const Tensor peak = width > 0 ? x.detach().amax(-1).clamp_min(kFloor)
                                : at::full(target.sizes(), kFloor, x.options());
  const Tensor local = target - offset;
  const Tensor picked = width > 0 ? x.gather(-1, local.clamp(0, width - 1).unsqueeze(-1))
                                        .squeeze(-1)
                                        .masked_fill(local.lt(0).logical_or_(local.ge(width)), 0)
                                  : at::zeros_like(peak);
  std::vector<Tensor> parts = {peak, (x - peak.unsqueeze(-1)).exp_().sum(-1), picked};
  if (smoothing > 0) {
    parts.push_back((weights.defined() ? x * weights.narrow(0, offset, width) : x).sum(-1));
  }
  const auto all =  // each [ranks, ...]
      gather_from(at::stack(parts).unsqueeze(0), 0, group,
                  Partition::even(group.size(), group.size()))
          .unbind(1);

  const Tensor top = all[0].detach().amax(0);
  const Tensor log_sum = (all[1] * (all[0].detach() - top).exp()).sum(0).log();
  const Tensor row_weights =
      (weights.defined() ? weights.take(target.masked_fill(ignored, 0)) : at::ones_like(top))
          .masked_fill(ignored, 0);
  Tensor losses = (log_sum + (top - all[2].sum(0))) * row_weights;
  if (smoothing > 0) {
    const Tensor normaliser = log_sum + top;
    const Tensor spread =
        (weights.defined() ? normaliser * weights.sum() : normaliser * vocabulary) - all[3].sum(0);
    losses = losses * (1 - smoothing) + spread * (smoothing / static_cast<double>(vocabulary));
  }
  losses = losses.masked_fill(ignored, 0);

  if (std::holds_alternative<torch::enumtype::kNone>(options.reduction())) return losses;
  if (std::holds_alternative<torch::enumtype::kSum>(options.reduction())) return losses.sum();
  return losses.sum() / row_weights.sum();
}

std::tuple<Tensor, Tensor> vocab_parallel_topk(const Tensor& logits, int64_t k, int64_t vocabulary,
                                               const Group& group) {
  const detail::Caller caller("vocab_parallel_topk");
  const Partition classes = check_logits(logits, vocabulary, group, [&] {
    require(k >= 1 && k <= vocabulary, "k is ", k, "; give 1 to ", vocabulary);
  });
  std::vector<int64_t> counts = classes.sizes();
  for (int64_t& count : counts) count = std::min(count, k);
  const Partition candidates = Partition::from_sizes(counts);

  // Float64 holds both a logit and an index exactly, so they travel together.
  const auto [values, indices] = greatest(logits.detach(), k);
  const Tensor mine =
      at::stack({values.to(at::kDouble), (indices + classes.offset(group.rank())).to(at::kDouble)});
  const Tensor all = all_gather(mine, -1, group, candidates);
  const auto [best, places] = greatest(all[0], k);
  return {best.to(logits.scalar_type()), all[1].gather(-1, places).to(at::kLong)};
}

Tensor vocab_parallel_argmax(const Tensor& logits, int64_t vocabulary, const Group& group) {
  return std::get<1>(vocab_parallel_topk(logits, 1, vocabulary, group)).squeeze(-1);
}

Tensor vocab_parallel_sample(const Tensor& logits, int64_t k, double temperature,
                             int64_t vocabulary, const Group& group) {
  const detail::Caller caller("vocab_parallel_sample");
  if (!(temperature > 0)) {
    group.channel().refuse("check", "give a temperature above 0; for none, k = 1 is greedy");
  }
  const auto [values, indices] = vocab_parallel_topk(logits, k, vocabulary, group);
  const Tensor odds = (values.to(at::kCPU, at::kDouble) / temperature).softmax(-1).reshape({-1, k});
  const Tensor drawn = broadcast_(odds.multinomial(1), 0, group).to(indices.device());
  return indices.reshape({-1, k}).gather(1, drawn).view(logits.sizes().slice(0, logits.dim() - 1));
}

}  // namespace shardwise
