#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <string>
#include <vector>

#include "shardwise/config/layout.h"
#include "shardwise/parallel/group.h"

namespace shardwise {

/// The groups that every layout has.
enum class ParallelMode {
  World,  ///< All ranks.
  Data,   ///< The ranks that hold the same shards and see different samples.
  Model,  ///< The ranks that together hold one copy of the model.
  Tensor  ///< The ranks that split a layer.
};

/// Connects the ranks and holds this rank's groups. All ranks construct it together, with the same
/// layout. Several may live in one process if all ranks make them in the same order.
///
///     sw::ProcessGroupManager groups(sw::Layout::from_file("layout.yaml"));
///     sw::all_reduce(x, groups.tensor());
class ProcessGroupManager {
 public:
  /// Takes the ranks from the launcher. Without one there is one rank, and a warning.
  explicit ProcessGroupManager(const Layout& layout);
  /// Meets through the user's own store, whose server must outlive every rank's groups.
  ProcessGroupManager(const Layout& layout, const c10::intrusive_ptr<c10d::Store>& store, int rank,
                      int size);
  /// One rank on `device`, whatever the launcher says. It has `layout`'s group names, if given.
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
  /// A mode, an axis or a named group. An unknown name is a `ConfigError`.
  const Group& group(const std::string& name) const;

  /// One group for each axis of the grid that has more than one rank, fastest first.
  const std::vector<Group>& axes() const;
  /// Where this rank computes.
  c10::Device device() const;
  /// The layout that the manager was made from.
  const Layout& layout() const;

  /// Ends every wait on this rank's groups, present and future, with `PeerError`. Safe from any
  /// thread.
  void abort() const;

 private:
  struct State;
  ProcessGroupManager() = default;
  std::shared_ptr<State> state_;
};

}  // namespace shardwise
