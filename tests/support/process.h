#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

using Command = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

struct Outcome {
  int code;  // 128 plus the number for a signal
  std::string output;
};

/// A child process with its output and errors captured together. No shell is involved.
class Process {
 public:
  explicit Process(const Command& command, const Variables& variables = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  void signal(int number) const;
  /// Returns the output so far, once it contains `text`. Throws if it never does.
  std::string await_output(const std::string& text);
  /// Throws if the process is still running after `seconds`: it hangs.
  Outcome finish(double seconds = 120);

 private:
  bool read_some();

  pid_t id_ = -1;
  int pipe_ = -1;
  std::string output_;
  std::optional<int> code_;
};

inline Outcome run(const Command& command, const Variables& variables = {}) {
  return Process(command, variables).finish();
}

/// Where the tests compute: "cpu", "cuda" or "simulated".
std::string test_device();

/// The path of a program that this build made.
std::string program(const std::string& name);
/// `command` under `shardwise run -n ranks`.
Command launched(int ranks, const Command& command, const Command& options = {});
/// `command`, on the simulated GPU if that is the device under test.
Command on_test_device(const Command& command);
/// The command for one of the programs in tests/scenarios.
Command scenario(const std::string& name, const std::string& layout = "{}",
                 const Command& arguments = {});
Command operator+(Command first, const Command& second);

/// The variables of one rank of a job that has no launcher.
Variables plain_rank(int rank, int size, int port);
/// A loopback port for a server, which no other test will be given.
int free_port();
bool is_running(pid_t id);
bool is_stopped(pid_t id);
/// Every number that follows `label` in `text`.
std::vector<double> numbers_after(const std::string& text, const std::string& label);

/// A folder that is removed with the object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }
  std::string write(const std::string& name, const std::string& contents) const;

 private:
  std::filesystem::path path_;
};
