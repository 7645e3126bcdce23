#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// From now on, each gradient that arrives at `parameter` is summed over `group` and divided by
/// `divisor` first. A frozen parameter is prepared too. No axis is summed twice: of two groups,
/// one within the other, the larger is kept. `owner` and `name` make its label.
void sum_gradients_over(const at::Tensor& parameter, const Group& group, const std::string& owner,
                        const std::string& name, int divisor = 1);

bool is_summed(const at::Tensor& parameter);

/// The label of the parameter's sum over `group`; empty if it has none.
std::string sum_label(const at::Tensor& parameter, const Group& group);
/// Calls the parameter's sums by its `path` from now on.
void label_sums(const at::Tensor& parameter, const std::string& path);
/// Throws `ConfigError` if splitting `parameter` over `group` would add different shards'
/// gradients.
void check_not_summed_over(const at::Tensor& parameter, const Group& group);

}  // namespace shardwise::detail
