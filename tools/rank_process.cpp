#include "rank_process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>

#include "exec_arguments.h"
#include "util/text.h"

namespace shardwise::tools {
namespace {

std::string label_of(const RankSpec& spec) {
  return spec.label ? detail::concat("[rank ", spec.rank, "] ") : "";
}

/// In the child, between fork and exec.
void prepare_child(const RankSpec& spec, pid_t parent, int output, int errors) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // the parent died before the prctl took effect
  if (spec.rank != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(output, STDOUT_FILENO);
  dup2(errors, STDERR_FILENO);
  if (!spec.cpus.empty()) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (const int cpu : spec.cpus) CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof(cpus), &cpus);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

RankProcess::RankProcess(const RankSpec& spec, OutputQueue& queue)
    : output(queue, STDOUT_FILENO, label_of(spec)),
      errors(queue, STDERR_FILENO, label_of(spec)),
      rank_(spec.rank) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : spec.environment) variables.push_back(name + "=" + value);
  const auto arguments = pointers_to(spec.command);
  const auto environment = pointers_to(variables);
  const auto fail = [&](int error) {
    throw std::system_error(error, std::generic_category(),
                            "cannot start `" + spec.command[0] + "`");
  };

  std::array<int, 2> report{};  // closes at a successful exec, and carries errno otherwise
  if (pipe2(report.data(), O_CLOEXEC) != 0) fail(errno);
  const pid_t parent = getpid();
  id_ = fork();
  int error = errno;
  if (id_ == 0) {
    prepare_child(spec, parent, output.rank_end(), errors.rank_end());
    execvpe(arguments[0], arguments.data(), environment.data());
    error = errno;
    _exit(write(report[1], &error, sizeof(error)) > 0 ? 127 : 126);
  }
  close(report[1]);
  const bool started = id_ > 0 && read(report[0], &error, sizeof(error)) == 0;
  close(report[0]);
  if (!started && id_ > 0) waitpid(id_, nullptr, 0);
  if (!started) fail(error);
  output.close_rank_end();
  errors.close_rank_end();
}

RankProcess::~RankProcess() {
  signal(SIGKILL);
  waitpid(id_, nullptr, 0);
}

void RankProcess::signal(int number) const { kill(-id_, number); }

bool RankProcess::has_just_ended() {
  if (!is_running()) return false;
  // WNOWAIT leaves the process a zombie, so that its pid cannot be reused by an unrelated process
  // that we might then signal.
  siginfo_t status{};
  if (waitid(P_PID, id_, &status, WEXITED | WNOHANG | WNOWAIT) != 0 || status.si_pid == 0) {
    return false;
  }
  const int number = status.si_status;
  const bool exited = status.si_code == CLD_EXITED;
  exit_code_ = exited ? number : 128 + number;
  exit_description_ =
      exited ? detail::concat("exited with code ", number)
             : detail::concat("was killed by signal ", number, " (", strsignal(number), ")");
  return true;
}

}  // namespace shardwise::tools
