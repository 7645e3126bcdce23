#pragma once

#include <shardwise/shardwise.h>

/// One of every kind of tensor that a checkpoint must get right: tied, fused, split along either
/// dimension or both, too short to give each rank a part, replicated, unused, and buffers.
struct CheckpointModel : torch::nn::Module, shardwise::Sharded {
  explicit CheckpointModel(const shardwise::ProcessGroupManager& groups)
      : tensor(groups.tensor()),
        data(groups.data()),
        h(groups.group("h")),
        tiles{{0, shardwise::Partition::even(3, h.size()), h},
              {1, shardwise::Partition::even(4, tensor.size()), tensor}} {
    namespace sw = shardwise;
    tokens = register_module("tokens", sw::Embedding(7, 4, tensor));
    up = register_module("up", sw::ColumnParallelLinear(
                                   sw::ColumnParallelLinearOptions(4, 6).segments({2, 1}), tensor));
    down = register_module("down", sw::RowParallelLinear(2, 4, tensor));
    norm = register_module("norm", sw::SyncBatchNorm(4, data));
    drop = register_module("drop", sw::Dropout(0.3));
    head = register_module("head", sw::ColumnParallelLinear(
                                       sw::ColumnParallelLinearOptions(4, 7).bias(false), tensor));
    head->tie_weight(tokens);
    grid = register_parameter("grid", sw::local_part(torch::randn({3, 4}), tiles));
    register_parameter("unused", torch::randn({2}));
    to(groups.device(), torch::kDouble);
  }

  std::map<std::string, shardwise::Placement> placements() const override {
    return {{"grid", tiles}};
  }

  /// On a batch drawn from the default generator.
  torch::Tensor loss() {
    namespace sw = shardwise;
    const sw::Placement batch = {{0, sw::Partition::even(5, data.size()), data}};
    const auto ids = sw::local_part(torch::randint(7, {5, 3}), batch).to(grid.device());
    const auto x = tokens(ids) + sw::gather_from(sw::gather_from(grid, 1, tensor), 0, h);
    const auto parts = up(x).tensor_split(3, -1);  // two of the first segment, one of the second
    const auto gate =
        torch::cat({parts[0], parts[1]}, -1).unflatten(-1, {parts[2].size(-1), 2}).sum(-1);
    const auto y = drop(x + down(gate.tanh() * parts[2]), batch);
    const auto losses = sw::vocab_parallel_cross_entropy(
        head(norm(y.transpose(1, 2)).transpose(1, 2)), ids.roll(1, 1), 7, tensor,
        torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum));
    return sw::mean(losses, ids.numel(), data);
  }

  void train_for(int steps, torch::optim::Optimizer& optimizer,
                 const shardwise::ProcessGroupManager& groups) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      loss().backward();
      shardwise::sync_gradients(*this, groups);
      optimizer.step();
      for (auto& group : optimizer.param_groups())
        group.options().set_lr(0.9 * group.options().get_lr());
    }
  }

  shardwise::Group tensor, data, h;
  shardwise::Placement tiles;
  shardwise::Embedding tokens{nullptr};
  shardwise::ColumnParallelLinear up{nullptr}, head{nullptr};
  shardwise::RowParallelLinear down{nullptr};
  shardwise::SyncBatchNorm norm{nullptr};
  shardwise::Dropout drop{nullptr};
  torch::Tensor grid;
};
