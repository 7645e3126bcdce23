#include "shardwise/parallel/vocabulary.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "parallel/losses/row_losses.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace {

using at::Tensor;
using detail::LossOptions;
using detail::require;

/// Checks the logits, and whatever `more` checks. Returns the vocabulary's partition.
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
} catch (const detail::InvalidArgument& invalid) {
  group.communicator().fail_call("check", invalid.what());
}

/// A stable top-k along the last dimension: equal values keep their order.
std::tuple<Tensor, Tensor> greatest(const Tensor& x, int64_t k) {
  if (k == 1 && x.size(-1) > 0) return x.max(-1, /*keepdim=*/true);
  const auto [values, indices] = x.sort(/*stable=*/true, -1, /*descending=*/true);
  return {values.slice(-1, 0, k), indices.slice(-1, 0, k)};
}

}  // namespace

Tensor vocab_parallel_cross_entropy(const Tensor& logits, const Tensor& target, int64_t vocabulary,
                                    const Group& group, const LossOptions& options) {
  const detail::CallScope caller("vocab_parallel_cross_entropy");
  const Partition classes = check_logits(logits, vocabulary, group, [&] {
    detail::check_target(logits.sizes().slice(0, logits.dim() - 1), target, vocabulary, options);
  });
  return detail::cross_entropy_of(logits, target, classes, group, options);
}

std::tuple<Tensor, Tensor> vocab_parallel_topk(const Tensor& logits, int64_t k, int64_t vocabulary,
                                               const Group& group) {
  const detail::CallScope caller("vocab_parallel_topk");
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
  const detail::CallScope caller("vocab_parallel_sample");
  if (!(temperature > 0)) {
    group.communicator().fail_call("check",
                                   "give a temperature above 0; for none, k = 1 is greedy");
  }
  const auto [values, indices] = vocab_parallel_topk(logits, k, vocabulary, group);
  const Tensor odds = (values.to(at::kCPU, at::kDouble) / temperature).softmax(-1).reshape({-1, k});
  const Tensor drawn = broadcast_(odds.multinomial(1), 0, group).to(indices.device());
  return indices.reshape({-1, k}).gather(1, drawn).view(logits.sizes().slice(0, logits.dim() - 1));
}

}  // namespace shardwise
