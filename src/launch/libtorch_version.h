#pragma once

namespace shardwise::detail {

/// Throws `ConfigError` if the LibTorch that was loaded is of another release than the one that
/// Shardwise was built with. Patch releases are compatible.
void check_libtorch_version();

}  // namespace shardwise::detail
