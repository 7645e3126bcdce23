#include "shardwise/layers/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>

#include "layers/dropout_mask.h"
#include "layers/dropout_scope.h"
#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "parallel/groups/trace_span.h"
#include "parallel/sharding/split.h"
#include "util/threads.h"

namespace shardwise {
namespace {

uint64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

/// The whole tensor's indices that `x` holds along `dim`.
at::Tensor indices_along(const at::Tensor& x, int64_t dim, const Placement& placement) {
  const auto options = x.options().dtype(at::kLong);
  std::vector<at::Tensor> runs;
  for (const auto& run : detail::runs_along(placement, dim, x.size(dim))) {
    runs.push_back(at::arange(run.whole, run.whole + run.length, options));
  }
  return runs.size() == 1 ? runs[0] : at::cat(runs);
}

at::Tensor mask_for(const at::Tensor& x, const Placement& placement, uint64_t seed, double p) {
  at::Tensor keep = at::empty(x.sizes(), x.options().dtype(at::kBool));
  if (x.numel() == 0) return keep;
  const auto whole = detail::whole_shape(x.sizes(), placement);
  at::Tensor starts = at::zeros({1}, x.options().dtype(at::kLong));
  for (int64_t dim = 0; dim + 1 < x.dim(); ++dim) {
    starts = (starts.unsqueeze(1) + indices_along(x, dim, placement)).flatten() * whole[dim + 1];
  }
  const at::Tensor offsets = x.dim() > 0 ? indices_along(x, x.dim() - 1, placement) : starts;
  const detail::MaskParams params{seed,
                                  static_cast<uint64_t>(std::ldexp(p, 32)),
                                  starts.data_ptr<int64_t>(),
                                  offsets.data_ptr<int64_t>(),
                                  starts.numel(),
                                  offsets.numel(),
                                  keep.data_ptr<bool>()};
  if (x.is_cpu()) {
    detail::run_on_ranges(x.numel(), [&](int64_t first, int64_t count) {
      detail::fill_mask(params, first, first + count);
    });
  } else {
    const c10::DeviceGuard device(x.device());
    detail::fill_mask_on_gpu(params);
  }
  return keep;
}

}  // namespace

DropoutImpl::DropoutImpl(double p) : p_(p) {
  if (!(p >= 0 && p <= 1)) throw ConfigError(detail::concat("Dropout: p is ", p, "; give 0 to 1"));
}

void DropoutImpl::pretty_print(std::ostream& stream) const {
  stream << "shardwise::Dropout(p=" << p_ << ")";
}

uint64_t DropoutImpl::next_seed(const Placement& placement) {
  const uint64_t seed = draw_seed();
  const auto spans_data = [](const Split& split) {
    return split.group.communicator().copies() > 1;
  };
  if (!model_copy_ || std::any_of(placement.begin(), placement.end(), spans_data)) return seed;
  if (!model_copy_->has_warned.exchange(true)) {
    TORCH_WARN("Dropout: it was not told how the batch is split over `data`, so each copy of the ",
               "model draws its own mask, and the result depends on the layout. Put the forward ",
               "pass in an sw::DropoutScope.");
  }
  return seed + static_cast<uint64_t>(model_copy_->index);
}

at::Tensor DropoutImpl::forward(const at::Tensor& x, const Placement& placement) {
  detail::check_tensor(x);
  Placement checked = detail::checked_placement(placement, x.sizes(), "Dropout: the input");
  if (!is_training() || p_ == 0) return x;
  checked = detail::with_scoped_splits(checked, x.sizes());
  const detail::TraceSpan span("Dropout", (checked.empty() ? Group() : checked.back().group).name(),
                               detail::value_bytes(x));
  const at::Tensor kept = x * mask_for(x, checked, next_seed(checked), p_);
  return p_ == 1 ? kept : kept * (1 / (1 - p_));
}

}  // namespace shardwise
