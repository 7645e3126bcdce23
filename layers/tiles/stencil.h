#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>

#include "layers/tiles/halo_ranges.h"
#include "shardwise/layers/placement.h"

// What convolution and pooling share: a window that slides over the tiles of `[N, C, ...]`.
namespace shardwise::detail {

/// The stock operator, on a tile that has its halos. `padding` is what is left for it to add along
/// the dimensions that are not split.
class StencilKernel {
 public:
  /// An input, a weight and a bias, or their gradients. Pooling has only the first.
  using Operands = std::array<at::Tensor, 3>;

  StencilKernel() = default;
  StencilKernel(const StencilKernel&) = delete;
  StencilKernel& operator=(const StencilKernel&) = delete;
  virtual ~StencilKernel() = default;

  /// Whether `backward` is worth using on an input that is not split.
  virtual bool beats_autograd(const Operands&) const { return false; }
  /// The output, and anything else that backward needs. It is differentiable.
  virtual std::tuple<at::Tensor, at::Tensor> forward(const Operands& x,
                                                     at::IntArrayRef padding) const = 0;
  virtual Operands backward(const at::Tensor& out_grad, const Operands& x, const at::Tensor& kept,
                            at::IntArrayRef padding, std::array<bool, 3> wanted) const = 0;
};

struct Stencil {
  std::vector<SlidingWindow> windows;  // one for each dimension after the channels
  Border border = Border::Constant;
  at::Scalar fill = 0;

  /// The whole length of each of those dimensions must be one that a window fits.
  Placement output_placement(const Placement& placement, const std::string& layer) const;

  /// This rank's tile of the output. `check` may throw `InvalidArgument`, and is given the
  /// placement with dims counted from the front.
  at::Tensor apply(const StencilKernel::Operands& x, const Placement& placement,
                   std::shared_ptr<const StencilKernel> kernel,
                   const std::function<void(const Placement&)>& check) const;
};

/// Throws `ConfigError` unless each window has sizes that make sense.
void check_windows(const std::vector<SlidingWindow>& windows, const std::string& layer);

/// Checks that `x` is a tile of `[N, C, ...]` as `placement` says, and throws `InvalidArgument` if
/// not. Returns the placement with dims counted from the front.
Placement checked_tiles(const at::Tensor& x, const Placement& placement);

/// Throws for a tile that is invalid, in the group where the other ranks will wait first.
[[noreturn]] void fail_on_tiles(const Placement& placement, int64_t dims,
                                const std::string& problem);

}  // namespace shardwise::detail
