#include "layers/unfilled.h"

#include <ATen/Functions.h>

#include <cmath>

#include "parallel/collectives/arguments.h"

namespace shardwise::detail {
namespace {

at::Tensor first_value(const at::Tensor& parameter) {
  return parameter.detach().as_strided({}, {});
}

}  // namespace

void mark_unfilled(const at::Tensor& parameter) {
  if (parameter.defined() && parameter.numel() > 0) first_value(parameter).fill_(NAN);
}

bool is_unfilled(const at::Tensor& parameter) {
  return parameter.defined() && parameter.numel() > 0 &&
         first_value(parameter).isnan().item<bool>();
}

void require_filled(const at::Tensor& parameter) {
  require(
      !is_unfilled(parameter),
      "the layer was built under SkipInit and never filled; load it, or call reset_parameters()");
}

void shrink_to_part(const at::Tensor& parameter, const Split& split) {
  if (split.group.size() == 1 || parameter.size(split.dim) != split.partition.total()) return;
  parameter.mutable_grad().reset();
  if (!is_unfilled(parameter)) return parameter.set_data(local_part(parameter, {split}));
  std::vector<int64_t> shape = parameter.sizes().vec();
  shape[split.dim] = split.partition.size(split.group.rank());
  parameter.set_data(at::empty(shape, parameter.options()));
  mark_unfilled(parameter);
}

}  // namespace shardwise::detail
