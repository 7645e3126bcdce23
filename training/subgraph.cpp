#include "training/subgraph.h"

#include <ATen/Functions.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <ranges>
#include <unordered_set>

namespace shardwise::detail {
namespace {

using torch::autograd::variable_list;

/// Stands in for the node beyond an exit.
struct Sink : Node {
  variable_list apply(variable_list&&) override { return {}; }
};

/// Starts a pass with these gradients. The engine itself takes no undefined ones.
struct Source : Node {
  explicit Source(variable_list gradients) : gradients(std::move(gradients)) {}
  variable_list apply(variable_list&&) override { return std::move(gradients); }
  variable_list gradients;
};

/// An edge to a new sink, which takes gradients of the shape and dtype that `edge` takes.
Edge sink_like(const Edge& edge) {
  NodePointer sink = make_node<Sink>();
  sink->add_input_metadata(Node::undefined_input());
  auto* metadata = &sink->mutable_input_metadata(0);  // it can be copied, but not assigned
  std::destroy_at(metadata);
  std::construct_at(metadata, edge.function->input_metadata(edge.input_nr));
  return {std::move(sink), 0};
}

}  // namespace

bool Subgraph::contains(const Node* node) const {
  return node != nullptr && node->thread_id() == thread_ && node->sequence_nr() >= first_ &&
         node->sequence_nr() < end_;
}

bool Subgraph::made(const at::Tensor& x) const {
  if (!x.requires_grad()) return false;
  const bool follows_base = x.is_view() && x._base().requires_grad();
  return contains(follows_base ? x._base().grad_fn().get() : x.grad_fn().get());
}

Subgraph::Walk Subgraph::walk(const at::Tensor& output) const {
  Walk found;
  std::vector<Node*> open = {output.grad_fn().get()};
  std::unordered_set<const Node*> seen;
  while (!open.empty()) {
    Node& node = *open.back();
    open.pop_back();
    found.structure += typeid(node).hash_code();
    for (Edge& edge : node.next_edges()) {
      if (!edge.is_valid()) continue;
      if (!contains(edge.function.get())) {
        found.exits.push_back({&edge, node.sequence_nr()});
      } else if (seen.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  }
  return found;
}

variable_list backward_to_exits(const variable_list& outputs, variable_list gradients,
                                const std::vector<std::vector<Edge*>>& exits,
                                const std::vector<bool>& wanted) {
  // The exits lead to sinks only during this pass, because a higher derivative needs the real ones.
  std::vector<std::pair<Edge*, Edge>> diverted;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [edge, original] : std::views::reverse(diverted)) *edge = original;
  });
  torch::autograd::edge_list sinks;
  std::vector<size_t> places;
  for (size_t place = 0; place < exits.size(); ++place) {
    if (exits[place].empty()) continue;
    const Edge sink = sink_like(*exits[place].front());
    for (Edge* edge : exits[place]) diverted.emplace_back(edge, std::exchange(*edge, sink));
    if (!wanted[place]) continue;
    sinks.push_back(sink);
    places.push_back(place);
  }
  variable_list results(exits.size());
  if (sinks.empty()) return results;

  const NodePointer source = make_node<Source>(std::move(gradients));
  for (const at::Tensor& output : outputs)
    source->add_next_edge(torch::autograd::impl::gradient_edge(output));
  const at::Tensor token = at::empty({0}, at::dtype(at::kFloat).device(outputs.front().device()));
  source->add_input_metadata(token);
  const bool creates_graph = c10::GradMode::is_enabled();
  const variable_list arrived = torch::autograd::Engine::get_default_engine().execute(
      {Edge(source, 0)}, {token}, /*keep_graph=*/creates_graph, creates_graph,
      /*accumulate_grad=*/false, sinks);
  for (size_t i = 0; i < places.size(); ++i) results[places[i]] = arrived[i];
  return results;
}

}  // namespace shardwise::detail
