#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// Hooks `parameter`, so that each gradient is summed over `group` before it is accumulated. A
/// frozen parameter is hooked too. No axis is summed twice: if one group contains another, only the
/// larger is kept. `owner` and `name` form the all-reduce's label.
void sum_gradients_over(const at::Tensor& parameter, const Group& group, const std::string& owner,
                        const std::string& name);

/// Sums the gradients of `parameter` over the same groups as those of `like`, which may be
/// undefined.
void sum_gradients_like(const at::Tensor& parameter, const at::Tensor& like,
                        const std::string& name);

/// If the parameter's sum spans `data`, makes it a mean along that axis, for the present gradient
/// and all later ones. Until this is called, nothing says that the ranks of `data` hold copies of
/// the model: a program may split one model over `world`. A second call does nothing.
void average_sum_over_data(const at::Tensor& parameter);

bool is_summed(const at::Tensor& parameter);
/// Whether one of its sums has an axis of `group`.
bool is_summed_over(const at::Tensor& parameter, const Group& group);

/// The label of the parameter's sum over `group`; empty if it has none.
std::string sum_label(const at::Tensor& parameter, const Group& group);
/// Labels the parameter's all-reduces with its `path` from now on.
void label_sums(const at::Tensor& parameter, const std::string& path);
/// Throws `ConfigError` if `parameter`'s gradient is summed over an axis of `group`. Splitting it
/// over that group would add up the gradients of different shards.
void check_not_summed_over(const at::Tensor& parameter, const Group& group);

}  // namespace shardwise::detail
