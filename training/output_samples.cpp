#include "training/output_samples.h"

#include <ATen/Functions.h>

#include "parallel/groups/backward_passes.h"
#include "shardwise/errors.h"

namespace shardwise::detail {
namespace {

constexpr int64_t kSampleValues = 4096;

/// Both are on the CPU.
bool samples_agree(const at::Tensor& first, const at::Tensor& second, double tolerance) {
  if (first.equal(second)) return true;
  const auto wide = first.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor expected = first.to(wide);
  // A value near zero rounds as the others do. But a mask's -1e9 must not set the scale for all.
  const at::Tensor sizes = std::get<0>(at::_unique(expected.abs().nan_to_num(0, 0)));
  const double scale = std::min(sizes.max().item<double>(), 10 * sizes.median().item<double>());
  return second.to(wide).allclose(expected, tolerance, tolerance * scale, /*equal_nan=*/true);
}

/// The samples of one backward pass on one GPU, each as `[2, values]`.
class GpuSamples {
 public:
  /// Those of the present pass. Each GPU's nodes run on a thread of its own.
  static std::shared_ptr<GpuSamples> current() {
    thread_local std::weak_ptr<GpuSamples> latest;
    std::shared_ptr<GpuSamples> samples = latest.lock();
    if (samples && !samples->is_compared_) return samples;
    latest = samples = std::make_shared<GpuSamples>();
    check_at_end_of_backward([samples] { samples->compare(); });
    return samples;
  }

  void add(const at::Tensor& first, const at::Tensor& second) {
    pairs_.push_back(at::stack({first, second}).detach());
  }

 private:
  void compare() {
    is_compared_ = true;
    std::vector<at::Tensor> bytes;
    bytes.reserve(pairs_.size());
    for (const at::Tensor& pair : pairs_) {
      bytes.push_back(pair.view(-1).view(at::kByte).to(pairs_.front().device()));
    }
    const at::Tensor on_host = at::cat(bytes).cpu();
    int64_t offset = 0;
    for (const at::Tensor& pair : pairs_) {
      const auto length = static_cast<int64_t>(pair.nbytes());
      const at::Tensor both =
          on_host.narrow(0, offset, length).clone().view(pair.scalar_type()).view(pair.sizes());
      offset += length;
      // Some GPU kernels add in a different order each time, which can change a value's last bit.
      if (!samples_agree(both[0], both[1], pair.element_size() == 2 ? 2e-2 : 1e-5))
        reject_second_run();
    }
  }

  std::vector<at::Tensor> pairs_;
  std::atomic<bool> is_compared_ = false;
};

}  // namespace

at::Tensor sample_of(const at::Tensor& output) {
  // The step is odd, so that it does not stay in one column.
  const int64_t step = output.numel() / kSampleValues | 1;
  return output.detach().take(
      at::arange(0, output.numel(), step, output.options().dtype(at::kLong)));
}

void compare_samples(const at::Tensor& first, const at::Tensor& second) {
  if (first.sizes() != second.sizes() || first.dtype() != second.dtype() ||
      first.device() != second.device()) {
    reject_second_run();
  }
  if (first.numel() == 0) return;
  if (!first.is_cpu()) return GpuSamples::current()->add(first, second);
  if (!samples_agree(first, second, 1e-5)) reject_second_run();
}

void reject_second_run() {
  throw Error(
      "recompute: the function did not compute in backward what it computed in forward. Between "
      "the two, do not call eval(), train() or to(), freeze a parameter, or change anything else "
      "that it uses. It must draw random numbers from the default generators, and must not cache a "
      "tensor that needs a gradient.");
}

}  // namespace shardwise::detail
