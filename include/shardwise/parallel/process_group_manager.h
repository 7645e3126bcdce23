#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <string>
#include <vector>

#include "shardwise/config/layout.h"
#include "shardwise/parallel/group.h"

namespace shardwise {

namespace detail {
class ZeroSetup;
}

/// The groups that every layout has.
enum class ParallelMode {
  World,  ///< All ranks.
  Data,   ///< The ranks that hold the same shards and see different samples.
  Model,  ///< The ranks that together hold one copy of the model.
  Tensor  ///< The ranks that split a layer.
};

/// Connects the ranks and holds this rank's groups. All ranks construct it together, with the same
/// layout. A process may have several, if all ranks construct them in the same order.
///
///     sw::ProcessGroupManager groups(sw::Layout::from_file("layout.yaml"));
///     sw::all_reduce(x, groups.tensor());
class ProcessGroupManager {
 public:
  /// Reads the rank and world size from the launcher. Without a launcher, it warns and
  /// uses one rank.
  explicit ProcessGroupManager(const Layout& layout);
  /// Uses your own store for the rendezvous. The store's server must outlive every rank's groups.
  ProcessGroupManager(const Layout& layout, const c10::intrusive_ptr<c10d::Store>& store, int rank,
                      int size);
  /// A manager of one rank on `device`, which ignores the launcher. It has `layout`'s group names.
  static ProcessGroupManager alone(const Layout& layout = {}, c10::Device device = c10::kCPU);

  /// All ranks.
  const Group& world() const { return group(ParallelMode::World); }
  /// The ranks that hold the same shards and see different samples.
  const Group& data() const { return group(ParallelMode::Data); }
  /// The ranks that together hold one copy of the model.
  const Group& model() const { return group(ParallelMode::Model); }
  /// The ranks that split a layer.
  const Group& tensor() const { return group(ParallelMode::Tensor); }
  /// One of the four groups above.
  const Group& group(ParallelMode mode) const;
  /// One rank of each pipeline stage, in the stages' order. Without stages it is a group of one.
  const Group& pipeline() const;
  /// A mode, an axis or a named group. An unknown name is a `ConfigError`.
  const Group& group(const std::string& name) const;

  /// One group for each axis that has more than one rank, the fastest-varying axis first.
  const std::vector<Group>& axes() const;
  /// Where this rank computes.
  c10::Device device() const;
  /// The layout that the manager was made from.
  const Layout& layout() const;

  /// Makes every current and future wait on this rank's groups throw `PeerError`. It is safe to
  /// call from any thread.
  void abort() const;

  /// For the library's own use.
  const std::shared_ptr<detail::ZeroSetup>& zero_setup() const;

 private:
  struct State;
  ProcessGroupManager() = default;
  std::shared_ptr<State> state_;
};

}  // namespace shardwise
