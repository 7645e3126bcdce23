#include "parallel/collectives/duplicate_group.h"

#include "parallel/groups/communicator_factory.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {

Group duplicate_group(const Group& group, const std::string& name) {
  Communicator& original = group.communicator();
  const CommunicatorFactory& factory = original.factory();
  Members members = original.members();
  members.key += concat("/", original.next_number("duplicate"));
  members.is_duplicate = true;
  const bool reserves = members.rank == 0 && factory.can_share_memory(members);
  const auto region =
      all_gather_object(reserves ? factory.reserve_shm(members) : "", group).front();
  return Group(factory.connect(name, members, region.toStringRef(), original.counters()));
}

}  // namespace shardwise::detail
