#include "shardwise/parallel/group.h"

#include "parallel/groups/communicator.h"

namespace shardwise {

Group::Group() {
  static const auto alone = detail::Communicator::single_rank("alone", 0, c10::kCPU);
  communicator_ = alone;
}

int Group::rank() const { return communicator_->members().rank; }
int Group::size() const { return communicator_->members().size(); }
const std::string& Group::name() const { return communicator_->name(); }
const std::vector<int>& Group::ranks() const { return communicator_->members().ranks; }
std::string Group::backend() const { return communicator_->backend(); }

GroupCounters Group::counters() const {
  const detail::Counters& counters = *communicator_->counters();
  return {counters.calls, counters.bytes,
          std::chrono::duration<double>(detail::Clock::duration(counters.waited)).count()};
}

}  // namespace shardwise
