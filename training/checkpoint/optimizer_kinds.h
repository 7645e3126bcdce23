#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <variant>

// What checkpoints know of each optimizer: the names of its options and of its state.
namespace shardwise::detail {

/// The members of one parameter group's options, by name.
using OptionFields = std::map<std::string, std::variant<double*, bool*>>;

/// The members of one parameter's state.
struct StateFields {
  struct Field {
    std::string name;
    at::Tensor* tensor;
    bool needed;  // whether a step with these options uses it
  };
  std::vector<Field> tensors;
  int64_t* step;  // null if the optimizer does not count steps
};

struct OptimizerKind {
  std::string name;
  OptionFields (*options)(torch::optim::OptimizerOptions&);
  StateFields (*state)(torch::optim::OptimizerParamState&, const torch::optim::OptimizerOptions&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
  bool has_master_weights = false;  // it keeps a 16-bit parameter's state in float32
  bool keeps_gradients = false;     // its state has the gradient's dtype
  bool needs_state = false;         // its state must exist even before the first step
};

/// Throws `CheckpointError`, naming the class, for one that checkpoints do not know.
const OptimizerKind& kind_of(const torch::optim::Optimizer& optimizer);

}  // namespace shardwise::detail
