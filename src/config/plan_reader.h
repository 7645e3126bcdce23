#pragma once

#include "config/yaml_entry.h"
#include "shardwise/config/layout.h"

namespace shardwise::detail {

/// Reads one `pattern: style` or `pattern: {style: ..., options}` of the `plan` section.
PlanEntry read_plan_entry(const Entry& entry);

}  // namespace shardwise::detail
