#include "supervisor.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <functional>
#include <system_error>

#include "util/text.h"

namespace shardwise::tools {
namespace {

/// After a failure, the time for the other ranks to notice and print their own errors.
constexpr double kNoticeSeconds = 1;
/// After a failure, the time between SIGTERM and SIGKILL.
constexpr double kTerminateSeconds = 3;
/// After we are told to stop, the time for ranks to save their work. A second signal ends it.
constexpr double kShutdownSeconds = 30;

void say(const std::string& text) { write_all(STDERR_FILENO, "shardwise: " + text + "\n"); }

}  // namespace

Supervisor::Supervisor() {
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, exit codes are thrown away
  sigset_t handled;
  sigemptyset(&handled);
  for (const int number : {SIGCHLD, SIGPIPE, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (number != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&handled, number);  // nohup
  }
  sigprocmask(SIG_BLOCK, &handled, nullptr);
  // A shell starts a background job with these ignored, which ranks would inherit.
  std::signal(SIGINT, SIG_DFL);
  std::signal(SIGQUIT, SIG_DFL);
  signals_ = signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC);
  if (signals_ < 0) throw std::system_error(errno, std::generic_category(), "cannot watch signals");
}

Supervisor::~Supervisor() { close(signals_); }

int Supervisor::wait() {
  while (std::any_of(ranks_.begin(), ranks_.end(), std::mem_fn(&RankProcess::is_running))) {
    await_events();
    handle_signals();
    if (next_signal_at_ && next_signal_at_->passed()) {
      signal_all(next_signal_);
      schedule(SIGKILL, kTerminateSeconds);
      ending_ranks_ = true;
    }
  }
  for (RankProcess& rank : ranks_) {
    rank.output.finish();
    rank.errors.finish();
  }
  if (!verdict_.empty()) say(verdict_);
  return exit_code_;
}

void Supervisor::await_events() {
  std::vector<OutputRelay*> relays;
  std::vector<pollfd> events;
  for (RankProcess& rank : ranks_) {
    for (OutputRelay* relay : {&rank.output, &rank.errors}) {
      relays.push_back(relay);
      events.push_back({relay->descriptor(), POLLIN, 0});
    }
  }
  events.push_back({signals_, POLLIN, 0});
  poll(events.data(), events.size(),
       next_signal_at_ ? static_cast<int>(next_signal_at_->left().count()) : -1);
  for (size_t i = 0; i < relays.size(); ++i) {
    if (events[i].revents != 0) relays[i]->pump();
  }
}

void Supervisor::handle_signals() {
  signalfd_siginfo info{};
  while (read(signals_, &info, sizeof(info)) == sizeof(info)) {
    const auto number = static_cast<int>(info.ssi_signo);
    if (number == SIGCHLD) {
      // Signals that arrive together merge into the first, which names the rank that went first.
      for (RankProcess& rank : ranks_) {
        if (rank.id() == static_cast<pid_t>(info.ssi_pid)) note_ending(rank);
      }
      for (RankProcess& rank : ranks_) note_ending(rank);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
      signal_all(number);  // clusters warn of a job's end with these
    } else if (number != SIGPIPE) {
      signal_all(interrupted_ ? SIGKILL : number);
      if (exit_code_ == 0) {
        exit_code_ = 128 + number;
        verdict_ = detail::concat("stopped by signal ", number, " (", strsignal(number), ")");
        schedule(SIGKILL, kShutdownSeconds);
      }
      interrupted_ = ending_ranks_ = true;
    }
  }
}

void Supervisor::note_ending(RankProcess& rank) {
  if (!rank.has_just_ended() || rank.exit_code() == 0 || ending_ranks_) return;
  const std::string text = detail::concat("rank ", rank.rank(), " ", rank.ending());
  if (exit_code_ != 0) {
    verdict_ += "; then " + text;
    return;
  }
  exit_code_ = rank.exit_code();
  verdict_ = "the job failed: " + text;
  schedule(SIGTERM, kNoticeSeconds);
}

void Supervisor::signal_all(int number) const {
  for (const RankProcess& rank : ranks_) {
    rank.signal(number);
    if (number == SIGTERM || number == SIGINT) rank.signal(SIGCONT);  // or a stopped one lingers
  }
}

void Supervisor::schedule(int signal, double seconds) {
  next_signal_ = signal;
  next_signal_at_.emplace(seconds);
}

}  // namespace shardwise::tools
