#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

namespace shardwise::detail {

using torch::autograd::Edge;
using torch::autograd::Node;

/// LibTorch 2.10 holds autograd nodes by `shared_ptr`, and later versions by `intrusive_ptr`.
using NodePointer = decltype(Edge::function);

template <typename Kind, typename... Arguments>
NodePointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<NodePointer, std::shared_ptr<Node>>) {
    return std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...);
  }
}

/// The autograd nodes that this thread makes from this object's construction until `close()`.
class Subgraph {
 public:
  /// An edge from one of these nodes to an earlier node, or to a leaf's gradient accumulator.
  struct Exit {
    Edge* edge;
    uint64_t sequence_nr;  // of the node that it starts from
  };
  /// What one output's gradient passes through.
  struct Walk {
    std::vector<Exit> exits;
    size_t structure = 0;  // a hash of the kinds of node
  };

  void close() { end_ = at::sequence_number::peek(); }
  /// Whether the gradient of `x`, or of its base if it is a view, goes to one of these nodes.
  bool made(const at::Tensor& x) const;
  Walk walk(const at::Tensor& output) const;

 private:
  bool contains(const Node* node) const;

  uint64_t thread_ = at::RecordFunction::currentThreadId();
  uint64_t first_ = at::sequence_number::peek();
  uint64_t end_ = UINT64_MAX;  // which is an accumulator's number
};

/// Runs backward through part of a graph, from `outputs` to the edges in `exits`. Each entry of
/// `exits` lists the edges that lead to one place. Returns the gradient that arrives at each place
/// for which `wanted` is set. Nothing beyond the exits runs, not even a tensor's hooks.
std::vector<at::Tensor> backward_to_exits(const std::vector<at::Tensor>& outputs,
                                          std::vector<at::Tensor> gradients,
                                          const std::vector<std::vector<Edge*>>& exits,
                                          const std::vector<bool>& wanted);

}  // namespace shardwise::detail
