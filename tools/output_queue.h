#pragma once

#include <deque>
#include <set>
#include <string>

namespace shardwise::tools {

/// A single queue of the text for the launcher's stdout and stderr. It writes only what a pipe has
/// room for, so that a slow reader cannot delay the handling of signals and failed ranks.
class OutputQueue {
 public:
  /// Queues `text` for the descriptor `target`, with `label` before each line. If it ends in the
  /// middle of a line, only more text from the same `source` continues that line.
  void add(const void* source, int target, const std::string& label, const std::string& text);
  /// Ends a line that was left open.
  void end_line();
  /// Writes as much as it can without blocking.
  void flush();
  /// Discards all queued and future text for `target`.
  void abandon(int target) { broken_.insert(target); }

  /// The descriptor to poll for writing, or -1 if the queue is empty.
  int awaited() const { return texts_.empty() ? -1 : texts_.front().first; }
  /// Whether `target` was abandoned, for example because its reader closed the pipe.
  bool is_broken(int target) const { return broken_.contains(target); }

  /// The `errno` of the first write that failed although a reader was there, as on a full disk, or
  /// 0. Later text for that target is discarded.
  int write_error() const { return write_error_; }

 private:
  std::deque<std::pair<int, std::string>> texts_;
  size_t written_ = 0;  // of the first text
  std::set<int> broken_;
  std::set<int> failed_;
  int write_error_ = 0;
  const void* open_source_ = nullptr;
  int open_target_ = -1;
};

}  // namespace shardwise::tools
