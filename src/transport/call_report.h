#pragma once

#include <span>
#include <string>

#include "transport/job.h"

// What a timeout says of the ranks' last calls.
namespace shardwise::detail {

/// Leaves the logs of this host's ranks in the job's `store`, for other hosts' reports.
void post_calls(c10d::Store& store, const CallLog& log);

/// The last calls of the world ranks `absent`, of the group's other members, and of the rest of
/// this host. It waits a second at most for the store.
std::string report_calls(const Members& members, std::span<const int> absent);

}  // namespace shardwise::detail
