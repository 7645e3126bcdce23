// The function runs with autograd on, and its graph shows which earlier nodes each output depends
// on: the exits. Then that graph, which holds the activations, is dropped. In its place each output
// gets an `OutputNode`, with an edge to an `ExitNode` for each of its exits. So the rest of the
// graph is reached exactly as after a plain call.
//
// In backward the output nodes collect their gradients. The first exit node then runs the function
// again, and its backward as far as the exits. Each exit node passes on its own gradient.

#include "shardwise/training/recompute.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <map>
#include <mutex>
#include <set>

#include "shardwise/errors.h"
#include "training/output_samples.h"
#include "training/replay.h"

namespace shardwise::detail {
namespace {

using at::Tensor;
using torch::autograd::variable_list;
namespace autograd = torch::autograd::impl;

using EdgeId = std::pair<const Node*, uint32_t>;
EdgeId id_of(const Edge& edge) { return {edge.function.get(), edge.input_nr}; }

/// The tensors whose history is replaced. `index_of[i]` is the one for output i, if it has one.
struct Roots {
  variable_list tensors;
  std::vector<std::optional<size_t>> index_of;
};

bool same_elements(const Tensor& view, const at::TensorBase& base) {
  return view.dtype() == base.dtype() && view.is_conj() == base.is_conj() &&
         view.is_neg() == base.is_neg();
}

// An output that the function only passes on, such as an input, a parameter or a view of one, has
// no root. Views of one tensor share that tensor as their root, so that autograd still sees them
// all change when one is changed in place.
Roots roots_of(const variable_list& outputs, const Subgraph& graph) {
  const auto base_of = [](const Tensor& x) {
    return x.is_view() && x._base().requires_grad() && same_elements(x, x._base())
               ? Tensor(x._base())
               : x;
  };
  std::map<const c10::TensorImpl*, std::set<const c10::TensorImpl*>> views;
  for (const Tensor& output : outputs) {
    views[base_of(output).unsafeGetTensorImpl()].insert(output.unsafeGetTensorImpl());
  }
  Roots roots;
  std::map<const c10::TensorImpl*, size_t> known;
  for (const Tensor& output : outputs) {
    roots.index_of.emplace_back();
    if (!graph.made(output) || output.layout() != at::kStrided || output.is_nested()) continue;
    const Tensor base = base_of(output);
    const Tensor& root = views[base.unsafeGetTensorImpl()].size() > 1 ? base : output;
    const auto [entry, is_new] = known.emplace(root.unsafeGetTensorImpl(), roots.tensors.size());
    if (is_new) roots.tensors.push_back(root);
    roots.index_of.back() = entry->second;
  }
  return roots;
}

/// What backward needs of the first run. It holds the inputs, so the output nodes let go of it.
struct FirstRun {
  struct Root {
    Tensor sample;
    size_t structure;
    std::map<EdgeId, size_t> exits;  // to their numbers
  };

  Replay replay;
  std::vector<Root> roots = {};
};

/// One backward pass through one call.
struct Pass {
  std::shared_ptr<const FirstRun> first_run;
  std::map<size_t, Tensor> upstream;  // by root; those that have not been passed back yet
  std::map<size_t, Tensor> results;   // by exit; those whose nodes are still to run
  bool is_running = false;
};

/// The gradients of the exits in `wanted`.
variable_list run_backward(const FirstRun& first, const std::map<size_t, Tensor>& upstream,
                           const std::vector<bool>& wanted) {
  variable_list results;
  first.replay.run_again([&](const variable_list& all_outputs, const Subgraph& graph) {
    const Roots roots = roots_of(all_outputs, graph);
    if (roots.tensors.size() != first.roots.size()) reject_second_run();
    variable_list outputs;
    variable_list gradients;
    std::vector<std::vector<Edge*>> exits(wanted.size());
    for (const auto& [index, gradient] : upstream) {
      const FirstRun::Root& expected = first.roots[index];
      const Subgraph::Walk walk = graph.walk(roots.tensors[index]);
      if (walk.structure != expected.structure) reject_second_run();
      compare_samples(expected.sample, sample_of(roots.tensors[index]));
      std::set<size_t> reached;
      for (const Subgraph::Exit& exit : walk.exits) {
        const auto found = expected.exits.find(id_of(*exit.edge));
        if (found == expected.exits.end()) reject_second_run();
        exits[found->second].push_back(exit.edge);
        reached.insert(found->second);
      }
      if (reached.size() != expected.exits.size()) reject_second_run();
      outputs.push_back(roots.tensors[index]);
      gradients.push_back(gradient);
    }
    results = backward_to_exits(outputs, gradients, exits, wanted);
  });
  return results;
}

/// What the nodes of one call share.
class Call {
 public:
  explicit Call(size_t exits) : exits_(exits) {}

  void add_upstream(std::shared_ptr<const FirstRun> first_run, size_t root, const Tensor& gradient,
                    const std::vector<size_t>& wanted_exits) {
    const std::lock_guard lock(mutex_);
    Pass& pass = passes_[torch::autograd::get_current_graph_task_id()];
    pass.first_run = std::move(first_run);
    pass.upstream[root] = gradient;
    for (const size_t exit : wanted_exits) pass.results.try_emplace(exit);
  }

  /// Passes back the gradients that have arrived. The engine runs later nodes first, so on one
  /// device all of them arrive before the first exit node runs.
  void run_pending() {
    std::unique_lock lock(mutex_);
    Pass& pass = passes_[torch::autograd::get_current_graph_task_id()];
    if (pass.is_running) {
      throw Error("recompute: a function that computes on several devices must have one output");
    }
    if (pass.upstream.empty()) return;
    const auto first_run = std::move(pass.first_run);
    const auto upstream = std::exchange(pass.upstream, {});
    std::vector<bool> wanted(exits_);
    for (const auto& entry : pass.results) wanted[entry.first] = true;
    pass.is_running = true;
    lock.unlock();
    const variable_list gradients = run_backward(*first_run, upstream, wanted);
    lock.lock();
    pass.is_running = false;
    for (auto& [exit, total] : pass.results) {
      if (gradients[exit].defined())
        total = total.defined() ? total + gradients[exit] : gradients[exit];
    }
  }

  Tensor take_result(size_t exit) {
    const std::lock_guard lock(mutex_);
    const auto pass = passes_.find(torch::autograd::get_current_graph_task_id());
    auto result = pass->second.results.extract(exit);
    if (pass->second.results.empty()) passes_.erase(pass);
    return result ? std::move(result.mapped()) : Tensor();
  }

 private:
  size_t exits_;
  std::mutex mutex_;
  std::map<int, Pass> passes_;  // by graph task, so a pass that threw spoils no later one
};

struct ExitNode : Node {
  ExitNode(std::shared_ptr<Call> call, size_t exit) : call(std::move(call)), exit(exit) {}

  variable_list apply(variable_list&&) override {
    call->run_pending();
    variable_list result(1);
    result[0] = call->take_result(exit);
    return result;
  }
  std::string name() const override { return "RecomputeExit"; }

  std::shared_ptr<Call> call;
  size_t exit;
};

struct OutputNode : Node {
  OutputNode(std::shared_ptr<Call> call, std::shared_ptr<const FirstRun> first_run, size_t root,
             Tensor token)
      : call(std::move(call)),
        first_run(std::move(first_run)),
        root(root),
        token(std::move(token)) {}

  variable_list apply(variable_list&& gradients) override {
    const auto first = [&] {
      const std::lock_guard lock(mutex_);
      return first_run;
    }();
    if (!first) {
      throw Error(
          "recompute: backward has already passed through this output, and freed the inputs; give "
          "the first backward pass retain_graph = true");
    }
    std::vector<size_t> wanted;
    for (size_t i = 0; i < num_outputs(); ++i) {
      if (task_should_compute_output(i))
        wanted.push_back(static_cast<const ExitNode&>(*next_edge(i).function).exit);
    }
    call->add_upstream(first, root, gradients[0], wanted);
    if (first->roots.size() == 1) call->run_pending();
    variable_list tokens(num_outputs(), token);
    return tokens;
  }
  void release_variables() override {
    const std::lock_guard lock(mutex_);
    first_run.reset();
  }
  std::string name() const override { return "RecomputeBackward"; }

  std::shared_ptr<Call> call;
  std::shared_ptr<const FirstRun> first_run;
  size_t root;
  Tensor token;  // an empty gradient, which brings the exit nodes to its device's thread
};

/// Records the first run in `first`, and returns the roots with their new history.
variable_list replace_history(const variable_list& roots, const Subgraph& graph,
                              const std::shared_ptr<FirstRun>& first) {
  std::vector<Subgraph::Walk> walks;
  std::vector<Subgraph::Exit> all_exits;
  for (const Tensor& root : roots) {
    const auto& exits = walks.emplace_back(graph.walk(root)).exits;
    all_exits.insert(all_exits.end(), exits.begin(), exits.end());
  }
  // The exits are numbered in the order of their first use. Their nodes then run in the order of a
  // plain backward pass, which keeps the all-reduces of shared weights in one order on all ranks.
  std::ranges::stable_sort(all_exits, {}, &Subgraph::Exit::sequence_nr);
  std::map<EdgeId, size_t> numbers;
  std::vector<Edge> edges;
  for (const Subgraph::Exit& exit : all_exits) {
    if (numbers.emplace(id_of(*exit.edge), edges.size()).second) edges.push_back(*exit.edge);
  }

  const auto call = std::make_shared<Call>(edges.size());
  const Tensor token = at::empty({0}, at::dtype(at::kFloat).device(roots.front().device()));
  std::vector<NodePointer> exit_nodes;
  for (const Edge& edge : edges) {
    const auto& node = exit_nodes.emplace_back(make_node<ExitNode>(call, exit_nodes.size()));
    node->add_next_edge(edge);
    node->add_input_metadata(token);
  }
  variable_list replaced;
  for (size_t i = 0; i < roots.size(); ++i) {
    first->roots.push_back({sample_of(roots[i]), walks[i].structure, {}});
    NodePointer node = make_node<OutputNode>(call, first, i, token);
    for (const Subgraph::Exit& exit : walks[i].exits) {
      const auto& entry = *numbers.find(id_of(*exit.edge));
      if (first->roots.back().exits.insert(entry).second)
        node->add_next_edge({exit_nodes[entry.second], 0});
    }
    replaced.push_back(roots[i].detach());
    node->add_input_metadata(replaced.back());
    autograd::set_gradient_edge(replaced.back(), {std::move(node), 0});
  }
  return replaced;
}

}  // namespace

variable_list recompute_tensors(TensorFunction function, const variable_list& inputs) {
  const auto first = std::make_shared<FirstRun>(FirstRun{{std::move(function), inputs}});
  variable_list results;
  first->replay.run_first([&](const variable_list& outputs, const Subgraph& graph) {
    results = outputs;
    const Roots roots = roots_of(outputs, graph);
    // A new history would lose forward-mode derivatives, so with those the plain graph stays.
    const auto has_tangent = [](const Tensor& x) { return x._fw_grad(0).defined(); };
    if (roots.tensors.empty() || std::ranges::any_of(roots.tensors, has_tangent)) return;
    const variable_list replaced = replace_history(roots.tensors, graph, first);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!roots.index_of[i]) continue;
      const Tensor& output = outputs[i];
      const Tensor& root = replaced[*roots.index_of[i]];
      results[i] = output.is_same(roots.tensors[*roots.index_of[i]])
                       ? root
                       : root.as_strided(output.sizes(), output.strides(), output.storage_offset());
    }
  });
  return results;
}

}  // namespace shardwise::detail
