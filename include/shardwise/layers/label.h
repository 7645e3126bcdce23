#pragma once

#include <string>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// What a layer is called in errors, traces and the comparison of calls. No two layers that were
/// built on one group have the same, and a layer has the same on every rank.
class Label {
 public:
  Label() = default;
  /// "KIND #2", for the second of its kind on `group`.
  Label(std::string kind, const Group& group);

  /// Makes it "KIND `PATH`". All ranks call it, so it no longer matters what else each has built.
  void set_path(const std::string& path);
  const std::string& text() const { return text_; }

 private:
  std::string kind_;
  Group group_;
  std::string text_;
  std::string path_;
  const Label* path_owner_ = nullptr;  // which label got `path_`: a clone needs a number of its own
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
