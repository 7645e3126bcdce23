#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>

#include "rank_process.h"
#include "transport/liveness/deadline.h"

namespace shardwise::tools {

/// Watches ranks until all have ended: relays their output, passes signals on, and ends them all
/// when one fails.
class Supervisor {
 public:
  /// Takes over this process's signals. Make it before any thread or rank.
  explicit Supervisor(double shutdown_seconds);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  void start(const RankSpec& spec) { ranks_.emplace_back(spec, output_); }
  /// Returns the exit code: the first failure's, 128 plus a signal that we were sent, or 0.
  /// Calls `on_clean_exit` with each rank that exits with code 0.
  int wait(std::function<void(int)> on_clean_exit);

 private:
  void await_events();
  void drain_output();
  /// Stops the ranks and this process, and returns when it is continued.
  void suspend() const;
  void stop(int signal);
  void handle_signals();
  void record_exit(RankProcess& rank);
  void record_write_error();
  void signal_all(int number) const;
  void schedule(int signal, double seconds);

  double shutdown_seconds_;
  int signals_;
  std::function<void(int)> on_clean_exit_;
  OutputQueue output_;
  std::list<RankProcess> ranks_;
  int exit_code_ = 0;
  std::string exit_message_;
  bool terminating_ = false;  // so that what we killed is not reported as a failure
  /// Set by the first stop signal. Another one before this deadline is ignored as a duplicate.
  std::optional<detail::Deadline> duplicates_until_;
  bool has_write_error_ = false;
  bool force_stop_ = false;  // set by a second stop signal
  int next_signal_ = 0;
  std::optional<detail::Deadline> next_signal_at_;
};

}  // namespace shardwise::tools
