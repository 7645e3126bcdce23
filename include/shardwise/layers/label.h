#pragma once

#include <string>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// A layer's name in errors, traces and call signatures. It is unique among the layers that were
/// built on one group, and the same on every rank.
class Label {
 public:
  Label() = default;
  /// The label is "KIND #2" for the second layer of its kind on `group`.
  Label(std::string kind, const Group& group);

  /// Changes the label to "KIND `PATH`", which does not depend on the other layers that a rank has
  /// built. All ranks must call it.
  void set_path(const std::string& path);
  const std::string& text() const { return text_; }

 private:
  std::string kind_;
  Group group_;
  std::string text_;
  std::string path_;
  const Label* path_owner_ = nullptr;  // differs from `this` in a copy, which needs its own number
};

/// A layer that has a label.
class Labelled {
 public:
  /// For the library's own use.
  Label& label() { return label_; }

 private:
  Label label_;
};

}  // namespace shardwise::detail
