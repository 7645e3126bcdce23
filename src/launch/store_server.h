#pragma once

#include <memory>
#include <string>

#include "transport/network.h"

namespace shardwise::detail {

/// Serves c10d's TCP store on `listener`, which it takes over, for as long as the result lives.
std::shared_ptr<void> serve_store(const std::string& host, Listener listener);

}  // namespace shardwise::detail
