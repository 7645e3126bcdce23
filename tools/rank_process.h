#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "output_relay.h"

namespace shardwise::tools {

using Environment = std::map<std::string, std::string>;

struct RankSpec {
  int rank;
  std::vector<std::string> command;
  Environment environment;
  std::vector<int> cpus;  // empty to inherit the launcher's affinity
  bool label;
};

/// A rank's child process. It leads its own session, so `signal` reaches its children too.
class RankProcess {
 public:
  /// Call it before this process starts any thread. Throws if the program cannot be started.
  RankProcess(const RankSpec& spec, OutputQueue& queue);
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  /// Kills the rank's process group and reaps the rank.
  ~RankProcess();

  int rank() const { return rank_; }
  pid_t id() const { return id_; }
  void signal(int number) const;

  /// Returns true only on the first call that finds the process has exited.
  bool has_just_ended();
  bool is_running() const { return !exit_code_; }
  /// As a shell reports it: 128 plus the number for a signal.
  int exit_code() const { return *exit_code_; }
  /// "exited with code 1", or "was killed by signal 9 (Killed)".
  const std::string& exit_description() const { return exit_description_; }

  OutputRelay output;
  OutputRelay errors;

 private:
  int rank_;
  pid_t id_;
  std::optional<int> exit_code_;
  std::string exit_description_;
};

}  // namespace shardwise::tools
