#pragma once

#include <deque>
#include <set>
#include <string>

namespace shardwise::tools {

/// What waits to go to our standard output and error, in one order. It writes only what a pipe
/// has room for, so that a stalled reader does not keep us from signals and dying ranks.
class OutputQueue {
 public:
  /// Adds `text`, with `label` before each line. If it ends within a line, only more of the same
  /// `source` continues that.
  void add(const void* source, int target, const std::string& label, const std::string& text);
  /// Ends a line that was left open.
  void end_line();
  /// Writes as much as it can without blocking.
  void flush();
  /// Drops all that is for `target`, now and later.
  void abandon(int target) { broken_.insert(target); }

  /// The descriptor that has no room; negative if nothing waits.
  int awaited() const { return texts_.empty() ? -1 : texts_.front().first; }
  /// Whether the reader of `target` has gone.
  bool is_broken(int target) const { return broken_.contains(target); }

 private:
  std::deque<std::pair<int, std::string>> texts_;
  size_t written_ = 0;  // of the first text
  std::set<int> broken_;
  const void* open_source_ = nullptr;
  int open_target_ = -1;
};

}  // namespace shardwise::tools
