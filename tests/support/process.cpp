#include "support/process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>

#include "exec_arguments.h"
#include "transport/liveness/deadline.h"

namespace fs = std::filesystem;
using shardwise::detail::Deadline;
using shardwise::tools::pointers_to;

namespace {

/// The kernel's letter for it. A process that is gone counts as a zombie.
char state_of(pid_t id) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(id) + "/stat"), line);
  return line.empty() ? 'Z' : line[line.rfind(')') + 2];
}

}  // namespace

Process::Process(const Command& command, const Variables& variables) {
  Command environment;
  for (const auto& [name, value] : variables) environment.push_back(name + "=" + value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      environment.emplace_back(*entry);
    }
  }
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  const int error = posix_spawnp(&id_, command[0].c_str(), &actions, nullptr,
                                 pointers_to(command).data(), pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  pipe_ = ends[0];
  if (error != 0) throw std::runtime_error("cannot start " + command[0] + ": " + strerror(error));
}

Process::~Process() {
  if (!code_) {
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }
  close(pipe_);
}

void Process::signal(int number) const {
  if (!code_) kill(id_, number);
}

bool Process::read_some() {
  pollfd readable{pipe_, POLLIN, 0};
  if (poll(&readable, 1, 10) <= 0) return false;
  std::array<char, 1 << 16> buffer;
  const ssize_t count = read(pipe_, buffer.data(), buffer.size());
  if (count > 0) output_.append(buffer.data(), count);
  if (count == 0) usleep(2000);
  return count > 0;
}

std::string Process::await_output(const std::string& text) {
  for (const Deadline deadline(120); output_.find(text) == std::string::npos; read_some()) {
    if (deadline.passed()) throw std::runtime_error("never printed `" + text + "`:\n" + output_);
  }
  return output_;
}

Outcome Process::finish(double seconds) {
  for (const Deadline deadline(seconds); !code_; read_some()) {
    int status = 0;
    if (waitpid(id_, &status, WNOHANG) == id_) {
      code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    } else if (deadline.passed()) {
      throw std::runtime_error("the process hangs. Its output:\n" + output_);
    }
  }
  while (read_some()) {
  }
  return {*code_, output_};
}

std::string test_device() {
  const char* device = std::getenv("SHARDWISE_TEST_DEVICE");
  return device != nullptr ? device : "cpu";
}

std::string program(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").replace_filename(name);
}

Command operator+(Command first, const Command& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Command launched(int ranks, const Command& command, const Command& options) {
  return Command{program("shardwise"), "run", "-n", std::to_string(ranks)} + options +
         Command{"--"} + command;
}

Command on_test_device(const Command& command) {
  if (test_device() != "simulated") return command;
  return Command{"env", "LD_PRELOAD=libsimulated_gpu.so"} + command;
}

Command scenario(const std::string& name, const std::string& layout, const Command& arguments) {
  return on_test_device({program("scenarios"), name, "parallel: " + layout}) + arguments;
}

Variables plain_rank(int rank, int size, int port) {
  return {{"RANK", std::to_string(rank)},
          {"WORLD_SIZE", std::to_string(size)},
          {"MASTER_ADDR", "127.0.0.1"},
          {"MASTER_PORT", std::to_string(port)},
          {"OMP_NUM_THREADS", "1"}};
}

int free_port() {
  // The socket stays bound and never listens. The kernel then gives the port to no other test,
  // while a server that asks for it by number, with SO_REUSEADDR, still gets it.
  const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (bind(holder, generic, length) != 0 || getsockname(holder, generic, &length) != 0) {
    throw std::runtime_error("cannot find a free port");
  }
  return ntohs(address.sin_port);
}

bool is_running(pid_t id) { return state_of(id) != 'Z'; }

bool is_stopped(pid_t id) { return state_of(id) == 'T'; }

std::vector<double> numbers_after(const std::string& text, const std::string& label) {
  std::vector<double> numbers;
  for (size_t at = text.find(label); at != std::string::npos; at = text.find(label, at + 1)) {
    char* end = nullptr;
    const char* start = text.c_str() + at + label.size();
    const double number = std::strtod(start, &end);
    if (end != start) numbers.push_back(number);
  }
  return numbers;
}

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "shardwise-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string Scratch::write(const std::string& name, const std::string& contents) const {
  const fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}
