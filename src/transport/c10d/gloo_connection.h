#pragma once

#include <memory>

#include "transport/c10d/c10d_connection.h"
#include "transport/job.h"

namespace shardwise::detail {

/// Gloo for CPU tensors. It opens no socket until its first use.
std::unique_ptr<Link> make_gloo_link(const Members& members);

}  // namespace shardwise::detail
