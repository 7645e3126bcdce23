#pragma once

#include <nlohmann/json.hpp>

#include <shardwise/parallel/process_group_manager.h>
#include "workload.h"

/// A forward and backward pass over one sample, which the ranks of `groups.model()` split. The
/// request's `sample` names the work. compare/sample_peers.py has the same models and inputs.
Workload split_sample(const nlohmann::json& request, const shardwise::ProcessGroupManager& groups);
