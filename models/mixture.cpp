#include "shardwise/models/mixture.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "activation.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::models {
namespace {

using at::Tensor;

struct Routing {
  Tensor probabilities;     // [tokens, experts], at least float32
  Tensor weights, choices;  // [tokens, experts for each]
};

Routing route(const Tensor& logits, const Experts& experts) {
  const Tensor probabilities = logits.softmax(1, at::toOpMathType(logits.scalar_type()));
  // Unlike `topk`, a stable sort breaks ties in the same way for any number of rows.
  const Tensor choices =
      probabilities.detach().argsort(/*stable=*/true, 1, true).slice(1, 0, experts.per_token);
  const Tensor top = probabilities.gather(1, choices);
  return {probabilities, experts.renormalizes ? top / top.sum(1, true) : top, choices};
}

ExpertLinear expert_linear(const Config& config, int64_t in, int64_t out, const Group& owners) {
  return ExpertLinear(config.experts->count,
                      torch::nn::LinearOptions(in, out).bias(config.mlp_bias), owners);
}

}  // namespace

MixtureImpl::MixtureImpl(const Config& config, const Group& owners, const Group& replicas)
    : experts(config.experts.value()),
      gated(config.gated),
      activation(detail::activation_named(config.activation)),
      replicas(replicas),
      router(register_module(
          "router", Linear(torch::nn::LinearOptions(config.width, experts.count).bias(false)))),
      up(register_module(
          "up", expert_linear(config, config.width, (gated ? 2 : 1) * experts.hidden, owners))),
      down(register_module("down", expert_linear(config, experts.hidden, config.width, owners))) {}

std::pair<Tensor, Tensor> MixtureImpl::forward(const Tensor& x, const Tensor& counted) {
  const Partition shares = Partition::even(x.size(0) * x.size(1), replicas.size());
  const Tensor tokens = split_to(x.flatten(0, 1), 0, replicas, shares);
  const auto [probabilities, weights, choices] = route(router(tokens), experts);
  const Tensor mixed = route_to_experts(
      tokens, choices, weights, experts.count, up->group(),
      [&](const Tensor& rows, const Partition& by_expert) {
        return down(detail::activate(up(rows, by_expert), activation, gated), by_expert);
      });
  const Tensor out = gather_from(mixed, 0, replicas, shares).view(x.sizes());
  if (!counted.defined()) return {out, Tensor()};
  const Tensor mask = split_to(counted.flatten(), 0, replicas, shares).unsqueeze(1);
  const Tensor chosen = at::zeros_like(probabilities).scatter_(1, choices, 1);
  return {out, (at::stack({chosen, probabilities}) * mask).sum(1, false, at::kDouble)};
}

// No rows travel: each rank runs its own experts, and one all-reduce adds their outputs.
void MixtureImpl::decode(const Tensor& out, const Tensor& x) const {
  const Tensor logits = at::empty({x.size(0), experts.count}, x.options());
  inference::linear(logits, x, *router);
  const Routing routing = route(logits, experts);
  const Tensor choices = routing.choices.cpu().contiguous();
  const Group& owners = up->group();
  const int64_t first = Partition::even(experts.count, owners.size()).offset(owners.rank());
  std::map<int64_t, std::vector<int64_t>> by_expert;  // places in `choices`
  for (int64_t place = 0; place < choices.numel(); ++place) {
    const int64_t expert = choices.const_data_ptr<int64_t>()[place] - first;
    if (expert >= 0 && expert < up->local_pieces()) by_expert[expert].push_back(place);
  }
  const Tensor sum = at::zeros(out.sizes(), out.options());  // since `out` may be `x`
  const Tensor weights = routing.weights.reshape({choices.numel(), 1});
  for (const auto& [expert, list] : by_expert) {
    const Tensor places = at::tensor(list).to(x.device());
    const Tensor tokens = places.div(experts.per_token, "floor");
    const Tensor rows = x.index_select(0, tokens);
    const Tensor hidden = at::empty({rows.size(0), up->options.out_features()}, x.options());
    const Tensor activated = hidden.narrow(1, 0, experts.hidden);
    inference::linear(hidden, rows, *up, expert);
    inference::activate(activated, hidden, activation);
    inference::linear(rows, activated, *down, expert);
    sum.index_add_(0, tokens, rows.mul_(weights.index_select(0, places)));
  }
  inference::copy(out, all_reduce_(sum, owners));
}

}  // namespace shardwise::models
