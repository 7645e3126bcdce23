#include "stop_signal.h"

#include <unistd.h>

#include <csignal>

namespace lm {
namespace {

volatile std::sig_atomic_t latest_signal = 0;
volatile std::sig_atomic_t announces = 0;

void note_signal(int number) {
  static constexpr char kText[] = "stopping: this step will be finished and saved\n";
  const int saved_errno = errno;
  if (announces != 0 && latest_signal == 0)
    std::ignore = write(STDERR_FILENO, kText, sizeof(kText) - 1);
  latest_signal = number;
  errno = saved_errno;
}

}  // namespace

StopSignal::StopSignal(const sw::ProcessGroupManager& groups) : groups_(groups) {
  announces = groups.world().rank() == 0 ? 1 : 0;
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, note_signal);
}

StopSignal::~StopSignal() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
}

int StopSignal::received() const {
  const Tensor number = at::scalar_tensor(static_cast<int>(latest_signal), at::kInt);
  for (const sw::Group& axis : groups_.axes()) sw::all_reduce_(number, axis, sw::ReduceOp::Max);
  return number.item<int>();
}

}  // namespace lm
