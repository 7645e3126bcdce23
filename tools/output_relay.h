#pragma once

#include <optional>
#include <string>

#include "output_queue.h"
#include "transport/liveness/deadline.h"

namespace shardwise::tools {

/// Forwards a rank's stdout or stderr to the launcher's, in whole lines labelled with the rank.
class OutputRelay {
 public:
  /// `target` is our standard output or error.
  OutputRelay(OutputQueue& queue, int target, std::string label);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  ~OutputRelay();

  /// The end that the rank writes to. Call `close_rank_end` once the rank has it.
  int rank_end() const { return rank_end_; }
  void close_rank_end();
  /// The end to poll; negative once the stream has ended.
  int descriptor() const { return our_end_; }

  /// Forwards the available output without blocking. Returns false if there was none.
  bool pump();
  /// When to forward an unfinished line, such as a prompt. Set only if the target is a terminal.
  const std::optional<detail::Deadline>& show_at() const { return show_at_; }
  /// Forwards the unfinished line.
  void show();
  /// Forwards all remaining output, including an unfinished line.
  void finish();

 private:
  void close_our_end();

  OutputQueue& queue_;
  int target_;
  bool is_terminal_;
  std::string label_;
  int our_end_ = -1;
  int rank_end_ = -1;
  size_t bytes_read_ = 0;
  std::string pending_;
  std::optional<detail::Deadline> show_at_;
};

}  // namespace shardwise::tools
