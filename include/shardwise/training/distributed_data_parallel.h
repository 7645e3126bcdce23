#pragma once

#include <torch/arg.h>

#include <memory>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// Options for `DistributedDataParallel`.
struct DistributedDataParallelOptions {
  /// The size of the buckets that are sent during backward.
  TORCH_ARG(int64_t, bucket_bytes) = 8 << 20;
  /// Your word that, in each backward pass, all ranks use the same parameters in the same order.
  /// NCCL needs it to send buckets during backward, and without it sends them when backward ends.
  /// Other backends do not need it. If it is untrue, the gradients are right or the pass throws.
  TORCH_ARG(bool, same_graph) = false;
};

/// While this object exists, `backward()` averages the gradients, as `sync_gradients` does. On
/// Gloo, and with `same_graph` on NCCL, it all-reduces each bucket of gradients as soon as it is
/// ready. It does not wrap the model: call the model as before. Nor does it broadcast the initial
/// values: call `sync_parameters` for that.
///
/// Every rank must make the same number of backward passes, each reaching at least one parameter.
///
///     sw::DistributedDataParallel ddp(model, groups);
///     { auto guard = ddp.no_sync(); loss(first_half).backward(); }
///     loss(second_half).backward();
class DistributedDataParallel {
  struct Reducer;

 public:
  /// A guard under which gradients only accumulate locally. The first backward pass after it
  /// averages all that has accumulated.
  class NoSync {
   public:
    NoSync(NoSync&&) noexcept = default;
    NoSync& operator=(NoSync&&) = delete;
    /// Once the last guard has ended, backward passes sync again.
    ~NoSync();

   private:
    friend DistributedDataParallel;
    explicit NoSync(std::shared_ptr<Reducer> reducer);
    std::shared_ptr<Reducer> reducer_;
  };

  /// All ranks call it. The model must have all its parameters by now.
  DistributedDataParallel(ModuleRef model, const ProcessGroupManager& groups,
                          const DistributedDataParallelOptions& options);
  /// The same, with the default options except for `bucket_bytes`.
  DistributedDataParallel(ModuleRef model, const ProcessGroupManager& groups,
                          int64_t bucket_bytes = 8 << 20);
  DistributedDataParallel(DistributedDataParallel&&) noexcept = default;
  DistributedDataParallel& operator=(DistributedDataParallel&&) = delete;
  /// Removes its hooks, so that `backward()` leaves gradients local again.
  ~DistributedDataParallel();

  /// A guard for all but the last backward pass of an accumulated step.
  [[nodiscard]] NoSync no_sync() const { return NoSync(reducer_); }

 private:
  std::shared_ptr<Reducer> reducer_;
};

}  // namespace shardwise
