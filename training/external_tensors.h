#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "training/subgraph.h"

namespace shardwise::detail {

/// The tensors that a function uses but did not make: arguments, parameters, buffers and whatever
/// it captures. They are found by observing its operators, so it does not matter how it holds them.
class ExternalTensors {
 public:
  /// Calls `function`, whose autograd nodes form `graph`, and returns its outputs. Throws if it
  /// makes a change that cannot be undone.
  std::vector<at::Tensor> record(const std::function<std::vector<at::Tensor>()>& function,
                                 const Subgraph& graph);

  /// Calls `action` while the tensors that the function wrote to have the values that it found, and
  /// then puts today's values back. Hooks that it gives the tensors are removed, since the first
  /// run has added them already. Throws if a tensor that it only read has changed since.
  void rewound(const std::function<void()>& action) const;

  /// For the observer: an operator is about to use `x`, or has returned it.
  void note_argument(const at::Tensor& x, bool is_written);
  void note_result(const at::Tensor& x);

 private:
  /// One storage. Its views share a version counter.
  struct Use {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::VariableVersion counter;
    uint32_t version;
    at::DimVector shape;
    at::Tensor bytes_before = {};  // only if the function wrote to it
  };

  std::unordered_map<const c10::StorageImpl*, Use> uses_;
  std::unordered_map<const c10::TensorImpl*,
                     c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
      with_gradients_;
  // These are used only while recording.
  const Subgraph* graph_ = nullptr;
  std::unordered_set<const c10::StorageImpl*> made_;
  bool changed_a_graph_ = false;
};

}  // namespace shardwise::detail
