#include "transport/liveness/interrupt.h"

#include <atomic>
#include <csignal>

namespace shardwise::detail {
namespace {

std::atomic<Clock::rep> last_interrupt = 0;
std::atomic<void (*)(int)> earlier_handler = nullptr;

void note_interrupt(int signal) {
  last_interrupt = Clock::now().time_since_epoch().count();  // clock_gettime is safe in a handler
  earlier_handler.load()(signal);
}

}  // namespace

void watch_interrupts() {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto present = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || present == SIG_DFL || present == SIG_IGN ||
      present == note_interrupt)
    return;
  earlier_handler = present;
  action.sa_handler = note_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool interrupted_since(Clock::time_point start) {
  return last_interrupt >= start.time_since_epoch().count();
}

}  // namespace shardwise::detail
