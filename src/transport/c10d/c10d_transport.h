#pragma once

#include <memory>

#include "transport/c10d/c10d_connection.h"
#include "transport/transport.h"

namespace shardwise::detail {

/// The transport over any c10d backend.
std::unique_ptr<Transport> make_c10d_transport(std::unique_ptr<C10dConnection> connection, int rank,
                                               int size, bool reduce_in_float32);

}  // namespace shardwise::detail
