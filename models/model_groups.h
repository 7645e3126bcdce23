#pragma once

#include "shardwise/models/decoder.h"

// The groups that `ModelOptions` names. Each call throws `ConfigError` if its group cannot serve.
namespace shardwise::models::detail {

Group context_group_of(const ModelOptions& options, const ProcessGroupManager& groups);
Group expert_group_of(const ModelOptions& options, const Group& context,
                      const ProcessGroupManager& groups);

}  // namespace shardwise::models::detail
