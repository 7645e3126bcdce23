// The ranks all-gather how many of their tokens chose each expert. From that table, each works out
// on the host what it sends and receives, and how to sort the rows by expert.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/experts/expert_count.h"
#include "layers/needs_grad.h"
#include "parallel/collectives/all_to_all.h"
#include "parallel/collectives/call_steps.h"
#include "shardwise/layers/experts.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/losses.h"
#include "util/require.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

constexpr const char* kRouteName = "route_to_experts";

void check_choices(const Tensor& choices, int64_t tokens) {
  check_tensor(choices);
  require(choices.dim() == 2 && choices.size(0) == tokens && choices.size(1) > 0 &&
              at::isIntegralType(choices.scalar_type(), /*includeBool=*/false),
          "`choices` is ", choices.dtype(), " ", choices.sizes(), "; give integers as [", tokens,
          ", k], with a k of 1 or more");
}

/// `counts[rank * experts + expert]` of that rank's tokens chose that expert.
struct ChoiceCounts {
  int64_t experts;
  std::vector<int64_t> counts;

  int64_t of(int rank, int64_t first, int64_t count) const {
    return c10::sum_integers(at::IntArrayRef(counts).slice(rank * experts + first, count));
  }
};

AllToAllPlan plan_dispatch(const ChoiceCounts& chosen, const Partition& owners,
                           const Group& group) {
  std::vector<int64_t> sent(group.size()), received(group.size());
  int64_t longest = 0;
  int64_t first = 0;
  for (int to = 0; to < group.size(); first += owners.size(to++)) {
    for (int from = 0; from < group.size(); ++from) {
      const int64_t rows = chosen.of(from, first, owners.size(to));
      if (from == group.rank()) sent[to] = rows;
      if (to == group.rank()) received[from] = rows;
      longest = std::max(longest, rows);
    }
  }
  return {0, 0, Partition::from_sizes(sent), Partition::from_sizes(received), longest};
}

/// Reorders the blocks of a grid, which lie in `x` row by row with these lengths, column by column.
Tensor transpose_blocks(const Tensor& x, const std::vector<int64_t>& lengths, size_t rows) {
  const auto blocks = x.split_with_sizes(lengths);
  const size_t columns = blocks.size() / rows;
  std::vector<Tensor> ordered(blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) ordered[i % columns * rows + i / columns] = blocks[i];
  return at::cat(ordered);
}

/// Runs the experts on rows that are sorted by sender, and then by expert.
Tensor run_experts(const Tensor& arrived, const ChoiceCounts& chosen, const Partition& owners,
                   const Group& group, const ExpertFunction& experts) {
  const size_t senders = group.size();
  const size_t own = owners.size(group.rank());
  const int64_t first = owners.offset(group.rank());
  std::vector<int64_t> by_sender(senders * own), by_expert(senders * own);
  std::vector<int64_t> totals(std::max<size_t>(own, 1));
  for (size_t from = 0; from < senders; ++from) {
    for (size_t expert = 0; expert < own; ++expert) {
      const int64_t rows = chosen.counts[from * chosen.experts + first + expert];
      by_sender[from * own + expert] = by_expert[expert * senders + from] = rows;
      totals[expert] += rows;
    }
  }
  const bool is_sorted = senders == 1 || own <= 1;
  const Tensor out = experts(is_sorted ? arrived : transpose_blocks(arrived, by_sender, senders),
                             Partition::from_sizes(std::move(totals)));
  if (!out.defined() || out.dim() != 2 || out.size(0) != arrived.size(0)) {
    group.communicator().fail_call(
        kRouteName, concat("the function got ", arrived.size(0), " rows, and returned ",
                           out.defined() ? concat(out.sizes()) : "no tensor",
                           "; return a matrix with as many rows, even if there are none"));
  }
  return is_sorted ? out : transpose_blocks(out, by_expert, own);
}

/// `x.index_select(0, sources)`, where `copies` lists the places in the result of each row of `x`.
/// Backward reads those. The stock one would add in place, in an order that varies on a GPU.
struct CopyRows : torch::autograd::Function<CopyRows> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& sources, const Tensor& copies) {
    context->save_for_backward({copies});
    return x.index_select(0, sources);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const Tensor copies = context->get_saved_variables()[0];
    const Tensor rows = gradients[0].index_select(0, copies.flatten());
    return {copies.dim() == 1 ? rows : rows.unflatten(0, copies.sizes()).sum(1), Tensor(),
            Tensor()};
  }
};

/// Gives an empty output a gradient if the other ranks' outputs have one, so that this rank's
/// backward makes their calls even if its function returned a new tensor.
Tensor tracked_like_the_others(const Tensor& out, const Tensor& rows, const Group& group) {
  const bool is_empty = out.size(0) == 0;
  if (needs_grad(rows)) return is_empty ? out + rows.sum().to(out.dtype()) : out;
  if (!c10::GradMode::is_enabled()) return out;
  const Tensor any_learns =
      all_reduce(at::scalar_tensor(needs_grad(out), at::kInt), group, ReduceOp::Max);
  return is_empty && !needs_grad(out) && any_learns.item<bool>() ? out.detach().requires_grad_()
                                                                 : out;
}

}  // namespace
}  // namespace detail

at::Tensor route_to_experts(const at::Tensor& x, const at::Tensor& choices,
                            const at::Tensor& weights, int64_t expert_count, const Group& group,
                            const ExpertFunction& experts) {
  using detail::require;
  const detail::TraceSpan span(detail::kRouteName, group.name(), detail::value_bytes(x));
  at::Tensor on_host;
  const auto chosen = group.communicator().run(detail::kRouteName, 0, [&](auto& call) {
    detail::require(expert_count >= 1 && expert_count <= detail::kMaxExperts, "there are ",
                    expert_count, " experts; give 1 to ", detail::kMaxExperts);
    detail::describe_shard(call, x, 0);
    require(x.dim() == 2, "`x` is ", x.sizes(), "; flatten it to [tokens, width]");
    detail::check_choices(choices, x.size(0));
    detail::check_tensor(weights);
    require(weights.sizes() == choices.sizes() && weights.device() == x.device(), "`weights` is ",
            weights.sizes(), " on ", weights.device(), "; give ", choices.sizes(), " on ",
            x.device());
    on_host = choices.to(at::kCPU, at::kLong).contiguous().view(-1);
    detail::check_indices(on_host, expert_count, "expert");
    std::vector<int64_t> counts(expert_count);
    const auto* first = on_host.const_data_ptr<int64_t>();
    std::for_each(first, first + on_host.numel(), [&](int64_t expert) { ++counts[expert]; });
    call.signature.contents = detail::concat(expert_count, " experts");
    return detail::ChoiceCounts{
        expert_count,
        detail::gather_numbers(call, counts, std::vector(group.size(), expert_count))};
  });
  const detail::CallScope caller(detail::kRouteName);
  const Partition owners = Partition::even(expert_count, group.size());
  const detail::AllToAllPlan plan = detail::plan_dispatch(chosen, owners, group);
  const auto exchange = [&](const at::Tensor& rows, const detail::AllToAllPlan& how) {
    const detail::CallScope note(detail::gradient_note(rows));
    return detail::all_to_all_with_grad(rows, how, group);
  };

  const int64_t k = choices.size(1);
  const at::Tensor order =
      on_host.argsort(/*stable=*/true, 0).to(x.device(), /*non_blocking=*/true);
  const at::Tensor places =
      at::empty_like(order).index_copy_(0, order, at::arange(order.numel(), order.options()));
  const at::Tensor arrived = exchange(
      detail::CopyRows::apply(x, order.div(k, "floor"), places.view(choices.sizes())), plan);
  const at::Tensor outputs = detail::run_experts(arrived, chosen, owners, group, experts);
  const at::Tensor returned =
      exchange(detail::tracked_like_the_others(outputs, arrived, group), plan.reversed());

  // A token's outputs are added in the order of its choices, so the sum does not depend on `group`.
  const at::Tensor by_token =
      detail::CopyRows::apply(returned, places, order).unflatten(0, choices.sizes());
  return (by_token * weights.unsqueeze(2)).sum(1).to(returned.dtype());
}

at::Tensor load_balancing_loss(const at::Tensor& probabilities, const at::Tensor& choices,
                               const Group& group) {
  try {
    detail::check_tensor(probabilities);
    detail::require(probabilities.dim() == 2 && probabilities.is_floating_point(),
                    "`probabilities` is ", probabilities.dtype(), " ", probabilities.sizes(),
                    "; give floats as [tokens, experts]");
    // A GPU would have to stop for this check.
    detail::require(!probabilities.is_cpu() || !probabilities.lt(0).any().item<bool>(),
                    "a probability is below 0; give the softmax of the router's logits");
    detail::check_choices(choices, probabilities.size(0));
    detail::check_indices(choices, probabilities.size(1), "expert");
  } catch (const detail::InvalidArgument& invalid) {
    group.communicator().fail_call("load_balancing_loss", invalid.what());
  }
  const detail::CallScope caller("load_balancing_loss");
  const int64_t experts = probabilities.size(1);
  const auto doubles = probabilities.options().dtype(at::kDouble);
  const at::Tensor chosen = choices.flatten().to(doubles.device(), at::kLong);
  const at::Tensor counts =
      at::zeros({experts}, doubles).index_add_(0, chosen, at::ones(chosen.sizes(), doubles));
  const at::Tensor tokens = at::full({1}, probabilities.size(0), doubles);
  const auto totals =
      mean(at::cat({probabilities.sum(0, false, at::kDouble), counts, tokens}), StepCount{1}, group)
          .split(experts);
  const at::Tensor scale = totals[1].detach() * experts / totals[2].detach().clamp_min(1).square();
  return (totals[0] * scale).sum().to(at::toOpMathType(probabilities.scalar_type()));
}

}  // namespace shardwise
