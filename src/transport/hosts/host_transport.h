#pragma once

#include <memory>
#include <optional>
#include <string>

#include "transport/job.h"
#include "transport/shm/region.h"
#include "transport/transport.h"

// Chooses a group's transport for CPU tensors: shm, Gloo, or both.
//
// The first of a group's ranks on each host reserves the shared memory for all of them. It calls
// `reserve_host_region`, and sends the text to the others.
namespace shardwise::detail {

/// `local` is from `Members::on_this_host`, and has two ranks or more.
std::string reserve_host_region(const Members& local);
/// Empty if there was no room.
std::optional<Region> parse_region(const std::string& text);

/// Whether this rank would share memory with others, or might, if /dev/shm had room.
bool lacks_shared_memory(const Members& members, const std::optional<Region>& region);

/// Without a `region`, this host's ranks use Gloo among themselves too.
std::unique_ptr<Transport> make_host_transport(const Members& members,
                                               const std::optional<Region>& region,
                                               bool reduce_in_float32);

}  // namespace shardwise::detail
