#pragma once

#include <span>
#include <string>

#include "transport/job.h"

// Builds the list of each rank's recent collective calls that a timeout's message ends with.
namespace shardwise::detail {

/// Writes the call logs of this host's ranks to `store`, so that other hosts can report them.
void post_calls(c10d::Store& store, const CallLog& log);

/// The last calls of the world ranks `absent`, of the group's other members, and of the rest of
/// this host. It waits a second at most for the store.
std::string report_calls(const Members& members, std::span<const int> absent);

}  // namespace shardwise::detail
