#pragma once

#include <memory>

#include "transport/job.h"
#include "transport/transport.h"

namespace shardwise::detail {

/// The members of each host, as indices into `members.ranks`. The first of each is its leader.
std::vector<std::vector<int>> members_by_host(const Members& members);

/// The transport of a group that spans hosts. `local` joins the members on this rank's host, and
/// Gloo joins the hosts.
std::unique_ptr<Transport> make_two_level_transport(const Members& members,
                                                    std::unique_ptr<Transport> local,
                                                    bool reduce_in_float32);

}  // namespace shardwise::detail
