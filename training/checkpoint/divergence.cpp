#include "training/checkpoint/divergence.h"

#include <ATen/Functions.h>

#include <cmath>

#include "util/text.h"

namespace shardwise::detail {

void DivergenceCheck::add(const ModelTensor& source, const at::Tensor& values) {
  const bool is_learned = source.is_parameter || source.name().ends_with("running_mean") ||
                          source.name().ends_with("running_var");
  if (!is_learned || !with_nan_.empty() || !values.is_floating_point()) return;
  // A sum is the quickest pass over the values, and it is finite unless one is large or not finite.
  const at::Tensor summable = values.element_size() == 1 ? values.to(at::kFloat) : values;
  if (std::isfinite(summable.sum().item<double>())) return;
  if (summable.isnan().any().item<bool>()) with_nan_ = source.name();
  if (with_infinity_.empty() && summable.isinf().any().item<bool>()) with_infinity_ = source.name();
}

void DivergenceCheck::gather(const ProcessGroupManager& groups) {
  with_nan_ = first_nonempty(with_nan_, groups);
  with_infinity_ = first_nonempty(with_infinity_, groups);
}

void DivergenceCheck::record_in(Manifest& manifest) const {
  manifest.has_nan = !with_nan_.empty();
  manifest.has_infinity = !with_infinity_.empty();
}

void DivergenceCheck::check_replaces(const Manifest& present) const {
  if (present.id.empty() || present.has_nan.value_or(false)) return;
  // If the present save does not say, an infinity may be one that the model always had.
  if (with_nan_.empty() && (with_infinity_.empty() || present.has_infinity.value_or(true))) return;
  throw CheckpointError(concat("`", with_nan_.empty() ? with_infinity_ : with_nan_, "` holds ",
                               with_nan_.empty() ? "an infinity" : "NaN",
                               ", so the training has diverged, and the folder keeps its present "
                               "checkpoint; to keep these weights too, save to another folder"));
}

}  // namespace shardwise::detail
