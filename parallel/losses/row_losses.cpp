#include "parallel/losses/row_losses.h"

#include <ATen/OpMathType.h>

#include "parallel/collectives/arguments.h"
#include "parallel/collectives/replicated_inputs.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

Tensor class_weights(const Tensor& like, const LossOptions& options) {
  return options.weight().defined() ? options.weight().to(like.options()) : Tensor();
}

/// The weight of each row's target, and 0 for a row that is ignored.
Tensor row_weights(const Tensor& target, const Tensor& like, const LossOptions& options) {
  const Tensor ignored = target == options.ignore_index();
  const Tensor weights = class_weights(like, options);
  return (weights.defined() ? weights.take(target.masked_fill(ignored, 0))
                            : at::ones(target.sizes(), like.options()))
      .masked_fill(ignored, 0);
}

}  // namespace

void check_target(at::IntArrayRef rows, const Tensor& target, int64_t vocabulary,
                  const LossOptions& options) {
  check_tensor(target);
  require(target.scalar_type() == at::kLong, "the target is ", target.scalar_type(),
          "; give class indices as int64 (class probabilities are not supported)");
  require(target.sizes() == rows, "the target has the shape ", target.sizes(),
          " and the rows of logits ", rows, "; give one index for each row");
  require(options.label_smoothing() >= 0 && options.label_smoothing() <= 1, "label_smoothing is ",
          options.label_smoothing(), "; give 0 to 1");
  require(!options.weight().defined() || options.weight().sizes().equals({vocabulary}),
          "`weight` must have one value for each of the ", vocabulary, " classes");
  check_indices(target.masked_fill(target == options.ignore_index(), 0), vocabulary, "target");
}

// For each row, the ranks all-gather their greatest logit, their sum of exp(logit - that maximum),
// the target's logit (0 if another rank has it) and, for smoothing, their weighted sum of logits.
RowLosses row_losses(const Tensor& logits, const Tensor& target, const Partition& classes,
                     const Group& group, const LossOptions& options, bool overwrite) {
  note_replicated(target, group);
  const int64_t offset = classes.offset(group.rank());
  const int64_t width = logits.size(-1);
  const Tensor weights = class_weights(logits, options);
  const double smoothing = options.label_smoothing();
  RowLosses rows;
  rows.ignored = target == options.ignore_index();
  rows.target_weight = row_weights(target, logits, options);

  // Finite, so that a shard of masked (-inf) logits, or an empty one, adds exactly nothing.
  constexpr float kFloor = std::numeric_limits<float>::lowest();
  rows.local_max = width > 0 ? logits.detach().amax(-1).clamp_min(kFloor)
                             : at::full(target.sizes(), kFloor, logits.options());
  std::vector<Tensor> parts = {rows.local_max, {}, at::zeros_like(rows.local_max)};
  if (width > 0) {
    const Tensor column = (target - offset).unsqueeze(-1);
    rows.target_column = column.clamp(0, width - 1);
    rows.is_remote_target = column.lt(0).logical_or_(column.ge(width));
    parts[2] =
        logits.gather(-1, rows.target_column).masked_fill(rows.is_remote_target, 0).squeeze(-1);
  }
  if (smoothing > 0) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    parts.push_back(weights.defined() ? logits.matmul(weights.narrow(0, offset, width))
                                      : logits.sum(-1));
  }
  parts[1] = (overwrite ? logits.sub_(rows.local_max.unsqueeze(-1))
                        : logits - rows.local_max.unsqueeze(-1))
                 .exp_()
                 .sum(-1);
  const auto all =  // each [ranks, ...]
      gather_from(at::stack(parts).unsqueeze(0), 0, group,
                  Partition::even(group.size(), group.size()))
          .unbind(1);

  rows.global_max = all[0].detach().amax(0);
  rows.log_sum = (all[1] * (all[0].detach() - rows.global_max).exp()).sum(0).log();
  Tensor losses = (rows.log_sum + (rows.global_max - all[2].sum(0))) * rows.target_weight;
  if (smoothing > 0) {
    const Tensor normaliser = rows.log_sum + rows.global_max;
    const Tensor spread =
        (weights.defined() ? normaliser * weights.sum() : normaliser * classes.total()) -
        all[3].sum(0);
    losses = losses * (1 - smoothing) + spread * (smoothing / static_cast<double>(classes.total()));
  }
  rows.losses = losses.masked_fill(rows.ignored, 0);
  return rows;
}

// With the target's weight t, smoothing s, V classes and their weights w, the gradient for class c
// is p(c) * ((1 - s) t + s sum(w) / V) - s w(c) / V, less (1 - s) t for the target itself.
void exponentials_to_gradient_(const Tensor& exponentials, const RowLosses& rows,
                               const Tensor& upstream, const Partition& classes, int rank,
                               const LossOptions& options) {
  const int64_t width = exponentials.size(-1);
  if (width == 0) return;
  const double smoothing = options.label_smoothing();
  const Tensor weights = class_weights(exponentials, options);
  const Tensor counted = upstream.masked_fill(rows.ignored, 0).unsqueeze(-1);
  const Tensor on_target = counted * rows.target_weight.unsqueeze(-1) * (1 - smoothing);
  const Tensor on_each = counted * (smoothing / static_cast<double>(classes.total()));

  const Tensor to_probability = (rows.local_max - rows.global_max - rows.log_sum).exp();
  exponentials.mul_(
      to_probability.unsqueeze(-1) *
      (on_target + (weights.defined() ? on_each * weights.sum() : on_each * classes.total())));
  if (smoothing > 0 && weights.defined()) {
    exponentials.addcmul_(on_each, weights.narrow(0, classes.offset(rank), width), -1);
  } else if (smoothing > 0) {
    exponentials.sub_(on_each);
  }
  exponentials.scatter_add_(-1, rows.target_column,
                            on_target.neg().masked_fill_(rows.is_remote_target, 0));
}

Tensor total_weight(const Tensor& target, const Tensor& like, const LossOptions& options) {
  return row_weights(target, like, options).sum();
}

at::Tensor cross_entropy_of(const at::Tensor& logits, const at::Tensor& target,
                            const Partition& classes, const Group& group,
                            const LossOptions& options) {
  const at::Tensor wide = logits.to(at::toOpMathType(logits.scalar_type()));
  at::Tensor losses = row_losses(wide, target, classes, group, options).losses;
  if (reduction_is_none(options)) return losses;
  return reduction_is_mean(options) ? losses.sum() / total_weight(target, wide, options)
                                    : losses.sum();
}

}  // namespace shardwise::detail
