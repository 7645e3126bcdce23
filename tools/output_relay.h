#pragma once

#include <string>

namespace shardwise::tools {

/// Writes all of `text`, unless the reader has gone. False if it has.
bool write_all(int descriptor, const std::string& text);

/// Carries one output stream of a rank to ours, in whole, labelled lines.
class OutputRelay {
 public:
  /// `target` is our standard output or error.
  OutputRelay(int target, std::string label);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  ~OutputRelay();

  /// The end that the rank writes to. Call `close_rank_end` once the rank has it.
  int rank_end() const { return rank_end_; }
  void close_rank_end();
  /// The end to poll; negative once the stream has ended.
  int descriptor() const { return our_end_; }

  /// Passes on what is there, without blocking. False if there was nothing.
  bool pump();
  /// Passes on all that is left, with any unfinished line.
  void finish();

 private:
  void emit(bool everything);
  void close_our_end();

  int target_;
  std::string label_;
  int our_end_ = -1;
  int rank_end_ = -1;
  std::string pending_;
};

}  // namespace shardwise::tools
