#pragma once

#include <memory>

#include "transport/transport.h"

// Transports that only copy within this process.
namespace shardwise::detail {

/// For a group of one: every output is a copy of the input.
std::unique_ptr<Transport> make_single_rank_transport();

/// For GPU tensors without NCCL: copies them through host memory, and lets `host` move them.
std::unique_ptr<Transport> make_staged_transport(Transport& host, int rank);

}  // namespace shardwise::detail
