#include "supervisor.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <functional>
#include <system_error>
#include <utility>

#include "util/text.h"

namespace shardwise::tools {
namespace {

/// After a failure, the time for the other ranks to notice and print their own errors.
constexpr double kNoticeSeconds = 1;
/// After a failure, the time between SIGTERM and SIGKILL.
constexpr double kTerminateSeconds = 3;
/// `timeout` signals its child and then the child's group, so one request may arrive twice.
constexpr double kDuplicateSignalSeconds = 0.25;
/// After a stop signal, how long to wait for a blocked reader before dropping the last output.
constexpr int kReaderMilliseconds = 1000;

}  // namespace

Supervisor::Supervisor(double shutdown_seconds) : shutdown_seconds_(shutdown_seconds) {
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, exit codes are thrown away
  sigset_t handled;
  sigemptyset(&handled);
  for (const int number :
       {SIGCHLD, SIGPIPE, SIGXFSZ, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    const bool stays_ignored = number == SIGHUP || number == SIGTSTP;  // as under nohup
    if (!stays_ignored || action.sa_handler != SIG_IGN) sigaddset(&handled, number);
  }
  sigprocmask(SIG_BLOCK, &handled, nullptr);
  // A shell starts a background job with these ignored, which ranks would inherit.
  std::signal(SIGINT, SIG_DFL);
  std::signal(SIGQUIT, SIG_DFL);
  signals_ = signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC);
  if (signals_ < 0) throw std::system_error(errno, std::generic_category(), "cannot watch signals");
}

Supervisor::~Supervisor() { close(signals_); }

int Supervisor::wait(std::function<void(int)> on_clean_exit) {
  on_clean_exit_ = std::move(on_clean_exit);
  while (std::any_of(ranks_.begin(), ranks_.end(), std::mem_fn(&RankProcess::is_running))) {
    await_events();
    handle_signals();
    if (next_signal_at_ && next_signal_at_->passed()) {
      signal_all(next_signal_);
      schedule(SIGKILL, kTerminateSeconds);
      terminating_ = true;
    }
  }
  for (RankProcess& rank : ranks_) {
    rank.output.finish();
    rank.errors.finish();
  }
  drain_output();
  return exit_code_;
}

void Supervisor::await_events() {
  // Backpressure: while queued output is blocked, read no more from the ranks.
  const bool reads = output_.awaited() < 0;
  int timeout = -1;
  const auto wake_at = [&](const std::optional<detail::Deadline>& deadline) {
    if (!deadline) return;
    const auto left = static_cast<int>(deadline->left().count());
    timeout = timeout < 0 ? left : std::min(timeout, left);
  };
  wake_at(next_signal_at_);
  std::vector<OutputRelay*> relays;
  std::vector<pollfd> events;
  for (RankProcess& rank : ranks_) {
    for (OutputRelay* relay : {&rank.output, &rank.errors}) {
      relays.push_back(relay);
      events.push_back({reads ? relay->descriptor() : -1, POLLIN, 0});
      if (reads) wake_at(relay->show_at());
    }
  }
  events.push_back({signals_, POLLIN, 0});
  events.push_back({output_.awaited(), POLLOUT, 0});
  poll(events.data(), events.size(), timeout);
  for (size_t i = 0; i < relays.size(); ++i) {
    if (events[i].revents != 0) relays[i]->pump();
    const auto& deadline = relays[i]->show_at();
    if (reads && deadline && deadline->passed()) relays[i]->show();
  }
  output_.flush();
  record_write_error();
}

void Supervisor::drain_output() {
  output_.end_line();
  while (true) {
    if (!exit_message_.empty())
      output_.add(this, STDERR_FILENO, "shardwise: ", std::exchange(exit_message_, {}) + "\n");
    output_.flush();
    record_write_error();
    if (!exit_message_.empty()) continue;
    if (output_.awaited() < 0) return;
    std::array<pollfd, 2> events = {{{signals_, POLLIN, 0}, {output_.awaited(), POLLOUT, 0}}};
    const int ready =
        poll(events.data(), events.size(), duplicates_until_ ? kReaderMilliseconds : -1);
    if (ready == 0 || force_stop_) output_.abandon(output_.awaited());
    handle_signals();
  }
}

void Supervisor::handle_signals() {
  signalfd_siginfo info{};
  while (read(signals_, &info, sizeof(info)) == sizeof(info)) {
    const auto number = static_cast<int>(info.ssi_signo);
    if (number == SIGCHLD) {
      // Pending SIGCHLDs merge into the first one, whose pid is the rank that exited first.
      for (RankProcess& rank : ranks_) {
        if (rank.id() == static_cast<pid_t>(info.ssi_pid)) record_exit(rank);
      }
      for (RankProcess& rank : ranks_) record_exit(rank);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
      signal_all(number);  // clusters warn of a job's end with these
    } else if (number == SIGTSTP) {
      suspend();
    } else if (number != SIGPIPE && number != SIGXFSZ) {  // the failed write shows these
      stop(number);
    }
  }
}

void Supervisor::suspend() const {
  // Ranks have sessions of their own, so the terminal's Ctrl-Z misses them and SIGTSTP is void.
  signal_all(SIGSTOP);
  raise(SIGSTOP);
  signal_all(SIGCONT);
}

void Supervisor::stop(int signal) {
  if (duplicates_until_) {
    force_stop_ = duplicates_until_->passed();
    if (force_stop_) signal_all(SIGKILL);
    return;
  }
  signal_all(signal);
  duplicates_until_.emplace(kDuplicateSignalSeconds);
  terminating_ = true;
  if (exit_code_ != 0) return;
  exit_code_ = 128 + signal;
  exit_message_ = detail::concat("stopped by signal ", signal, " (", strsignal(signal), ")");
  schedule(SIGKILL, shutdown_seconds_);
}

void Supervisor::record_exit(RankProcess& rank) {
  if (!rank.has_just_ended() || terminating_) return;
  if (rank.exit_code() == 0) return on_clean_exit_(rank.rank());
  const std::string text = detail::concat("rank ", rank.rank(), " ", rank.exit_description());
  if (exit_code_ != 0) {
    exit_message_ += "; then " + text;
    return;
  }
  exit_code_ = rank.exit_code();
  exit_message_ = "the job failed: " + text;
  schedule(SIGTERM, kNoticeSeconds);
}

void Supervisor::record_write_error() {
  if (output_.write_error() == 0 || std::exchange(has_write_error_, true)) return;
  if (!exit_message_.empty()) exit_message_ += "; ";
  exit_message_ +=
      detail::concat("cannot write the ranks' output: ", std::strerror(output_.write_error()));
  if (exit_code_ != 0) return;
  exit_code_ = 1;
  signal_all(SIGTERM);
  terminating_ = true;
  schedule(SIGKILL, shutdown_seconds_);
}

void Supervisor::signal_all(int number) const {
  const bool ends = number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGQUIT;
  for (const RankProcess& rank : ranks_) {
    rank.signal(number);
    if (ends) rank.signal(SIGCONT);  // in case it is stopped
  }
}

void Supervisor::schedule(int signal, double seconds) {
  next_signal_ = signal;
  next_signal_at_.emplace(seconds);
}

}  // namespace shardwise::tools
