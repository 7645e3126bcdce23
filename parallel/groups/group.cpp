#include "shardwise/parallel/group.h"

#include "parallel/groups/communicator.h"

namespace shardwise {

Group::Group() {
  static const auto alone = detail::Channel::solo("alone", 0, c10::kCPU);
  channel_ = alone;
}

int Group::rank() const { return channel_->members().rank; }
int Group::size() const { return channel_->members().size(); }
const std::string& Group::name() const { return channel_->name(); }
const std::vector<int>& Group::ranks() const { return channel_->members().ranks; }
std::string Group::backend() const { return channel_->backend(); }

GroupCounters Group::counters() const {
  const detail::Tally& tally = *channel_->tally();
  return {tally.calls, tally.bytes,
          std::chrono::duration<double>(detail::Clock::duration(tally.waited)).count()};
}

}  // namespace shardwise
