// The only file that sees Gloo's headers, or their stand-ins.

#include "transport/c10d/gloo_backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sched.h>

#include <cstdlib>

namespace shardwise::detail {
namespace {

/// Threads started in this object's lifetime inherit SCHED_BATCH, so they do not preempt other
/// threads when they wake.
///
/// Gloo's socket thread spins on a lock that the sending thread holds. If it has just preempted
/// that thread, it spins until the next scheduler tick, which costs milliseconds per message.
class BatchScheduling {
 public:
  BatchScheduling() : changed_(sched_getscheduler(0) == SCHED_OTHER && use(SCHED_BATCH)) {}
  BatchScheduling(const BatchScheduling&) = delete;
  BatchScheduling& operator=(const BatchScheduling&) = delete;
  ~BatchScheduling() {
    if (changed_) use(SCHED_OTHER);
  }

 private:
  static bool use(int policy) {
    const sched_param parameters{};
    return sched_setscheduler(0, policy, &parameters) == 0;  // 0 is this thread alone
  }
  bool changed_;
};

using Gloo = c10d::ProcessGroupGloo;

/// Making the device starts the socket thread.
c10::intrusive_ptr<Gloo::Options> options_with_device(const std::string& address,
                                                      std::chrono::milliseconds timeout) {
  const BatchScheduling batch_scheduling;
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (interfaces != nullptr && *interfaces != '\0') return Gloo::Options::create_default(timeout);
  auto options = Gloo::Options::create(timeout);
  options->devices.push_back(Gloo::createDeviceForHostname(address));
  return options;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout) {
  const auto options = options_with_device(address, timeout);
  options->threads = 1;  // a group runs one collective at a time
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

}  // namespace shardwise::detail
