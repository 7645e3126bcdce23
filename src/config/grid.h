#pragma once

#include <string>
#include <vector>

#include "shardwise/config/layout.h"

namespace shardwise::detail {

/// A layout resolved for a given world size. It tells which ranks form which groups.
class Grid {
 public:
  struct Axis {
    std::string name;
    int size;
    int stride;  // in world ranks
  };
  /// The name of the implicit axis of size `model / (tensor x named axes x pipeline)`. It is the
  /// empty string, so it cannot collide with a name of the user's.
  static inline const std::string kRest;
  /// The name of an axis or group as messages print it.
  static std::string shown(const std::string& name) {
    return name == kRest ? "rest of model" : name;
  }

  /// Throws `ConfigError` if the layout is wrong or does not fit.
  Grid(const Layout& layout, int world_size);

  int world_size() const { return world_size_; }
  /// The axes, smallest stride first: tensor, the layout's axes, `kRest`, pipeline if the layout
  /// has that key, and data.
  const std::vector<Axis>& axes() const { return axes_; }
  /// world, data, model, tensor, pipeline if there is that axis, then the layout's axes and groups.
  const std::vector<std::string>& names() const { return names_; }

  int stages() const { return stages_; }

  /// The world ranks of the group `name` that holds `rank`, in ascending order.
  std::vector<int> members(const std::string& name, int rank) const;
  /// Every group called `name`.
  std::vector<std::vector<int>> all_groups(const std::string& name) const;

 private:
  bool spans(const std::string& group, const Axis& axis) const;

  int world_size_;
  int stages_ = 1;
  std::vector<Axis> axes_;
  std::vector<std::string> names_;
  std::map<std::string, std::vector<std::string>> unions_;
};

/// One line for each setting that ranks must agree on. Equivalent layouts give the same text.
std::string describe(const Layout& layout, const Grid& grid);

}  // namespace shardwise::detail
