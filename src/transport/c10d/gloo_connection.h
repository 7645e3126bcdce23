#pragma once

#include <memory>

#include "transport/c10d/c10d_connection.h"
#include "transport/job.h"

namespace shardwise::detail {

/// Gloo for CPU tensors. It opens no socket until its first use.
std::unique_ptr<C10dConnection> make_gloo_connection(const Members& members);

}  // namespace shardwise::detail
