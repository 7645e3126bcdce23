#include "parallel/collectives/duplicate_group.h"

#include "parallel/groups/communicator_factory.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {

Group duplicate_group(const Group& group, const std::string& name) {
  Communicator& original = group.communicator();
  const CommunicatorFactory& factory = original.factory();
  Members members = original.members();
  members.key += concat("/", original.next_number("duplicate"));
  members.is_independent = true;
  const Members local = members.on_this_host();
  const bool reserves = local.rank == 0 && factory.can_share_memory(members);
  const auto regions = all_gather_object(reserves ? reserve_host_region(local) : "", group);
  const auto leader = std::ranges::find(members.ranks, local.ranks.front()) - members.ranks.begin();
  return Group(factory.connect(name, members, parse_region(regions[leader].toStringRef()),
                               original.counters()));
}

}  // namespace shardwise::detail
