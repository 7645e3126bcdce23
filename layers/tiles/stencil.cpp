// A tile gets its halos one dimension after another, so the later exchanges bring the corners. The
// extended tile is a copy, and is not saved: backward builds it again from the tile, which the
// layer before usually keeps anyway, and from the halos.

#include "layers/tiles/stencil.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include <ranges>

#include "layers/tiles/halo.h"
#include "parallel/collectives/arguments.h"
#include "parallel/sharding/split.h"

namespace shardwise::detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The dimensions before those that a window slides over: the samples and the channels.
constexpr int64_t kLeadingDims = 2;

struct StencilCall : torch::CustomClassHolder {
  std::shared_ptr<const StencilKernel> kernel;
  std::vector<std::shared_ptr<const Halo>> halos;
  std::vector<int64_t> padding;
  std::vector<int64_t> out_shape;
  std::string caller = CallScope::current();
};

/// The kernels refuse an empty tile. A higher derivative must still reach the other ranks' calls,
/// so these zeros depend on what the real gradients would.
StencilKernel::Operands gradients_of_nothing(const Tensor& out_grad,
                                             const StencilKernel::Operands& x) {
  const auto& [tile, weight, bias] = x;
  if (!weight.defined()) return {at::zeros_like(tile) + out_grad.sum()};
  const Tensor zero = out_grad.sum() + tile.sum() + weight.slice(0, 0, 0).sum();
  return {at::zeros_like(tile) + zero, at::zeros_like(weight) + zero,
          bias.defined() ? at::zeros_like(bias) + zero : Tensor()};
}

struct StencilFunction : torch::autograd::Function<StencilFunction> {
  enum Saved { kKept = 3, kFirstHalo };  // after the operands

  static Tensor forward(AutogradContext* context, const Tensor& tile,
                        const std::optional<Tensor>& weight, const std::optional<Tensor>& bias,
                        const c10::intrusive_ptr<StencilCall>& call) {
    StencilKernel::Operands x = {tile, weight.value_or(Tensor()), bias.value_or(Tensor())};
    variable_list saved = {x[0], x[1], x[2], Tensor()};
    for (const auto& halo : call->halos) {
      saved.push_back(halo->exchange(x[0]));
      x[0] = halo->assemble(x[0], saved.back());
    }
    Tensor out;
    if (x[0].numel() > 0) {
      // No view is recorded below autograd, so callers may change the output in place.
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      std::tie(out, saved[kKept]) = call->kernel->forward(x, call->padding);
    } else {
      const bool follows_weight = weight && format_of(*weight) != at::MemoryFormat::Contiguous;
      out = at::empty(call->out_shape,
                      tile.options().memory_format(format_of(follows_weight ? *weight : tile)));
    }
    context->save_for_backward(saved);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto held = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const StencilCall&>(*held);
    const CallScope forward(call.caller);
    const CallScope backward("backward");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    StencilKernel::Operands x = {saved[0], saved[1], saved[2]};
    std::array<bool, 3> wanted = {};
    for (size_t i = 0; i < x.size(); ++i)
      wanted[i] = x[i].defined() && context->needs_input_grad(i);
    for (size_t i = 0; i < call.halos.size(); ++i) {
      x[0] = c10::GradMode::is_enabled() ? call.halos[i]->extend(x[0])
                                         : call.halos[i]->assemble(x[0], saved[kFirstHalo + i]);
    }
    auto [tile, weight, bias] =
        x[0].numel() > 0
            ? call.kernel->backward(gradients[0], x, saved[kKept], call.padding, wanted)
            : gradients_of_nothing(gradients[0], x);
    x[0].reset();
    if (!wanted[0]) return {Tensor(), weight, bias, Tensor()};
    for (const auto& halo : std::views::reverse(call.halos)) tile = halo->fold(tile);
    return {tile, weight, bias, Tensor()};
  }
};

/// The bounds of each rank's outputs.
std::vector<int64_t> bounds_of_outputs(const SlidingWindow& window, const Split& split) {
  std::vector<int64_t> bounds = window.output_bounds(bounds_of(split.partition));
  require(bounds.back() > 0, "dim ", split.dim, " is ", split.partition.total(), " long, and ",
          split.partition.total() + window.before + window.after,
          " with its padding, which is too short for a window of ", window.reach());
  return bounds;
}

/// Checks that each dimension after the channels is split at most once, into contiguous tiles.
void check_tiled_dims(const Placement& placement, int64_t dims) {
  const std::vector<int64_t> any_shape(dims);
  std::vector<bool> is_split(dims);
  for (const Split& split : placement) {
    const int64_t dim = wrap_dim(split.dim, any_shape);
    if (dim < kLeadingDims) continue;
    require_contiguous(split);
    require(!is_split[dim], "dim ", dim, " is split twice; split it once, over a named group");
    is_split[dim] = true;
  }
}

/// The splits of the dimensions that a window slides over, and then splits over a group of one for
/// those of them that are whole.
Placement splits_to_slide_over(const Tensor& x, Placement placement) {
  std::erase_if(placement, [](const Split& split) { return split.dim < kLeadingDims; });
  for (int64_t dim = kLeadingDims; dim < x.dim(); ++dim) {
    if (std::ranges::count(placement, dim, &Split::dim) > 0) continue;
    placement.push_back({dim, Partition::even(x.size(dim), 1), Group()});
  }
  return placement;
}

/// Adds one dimension's halo to `call`, unless the kernel's own padding will do.
void plan_dimension(StencilCall& call, const Stencil& stencil, const Split& split) {
  const SlidingWindow& window = stencil.windows[split.dim - kLeadingDims];
  const std::vector<int64_t> bounds = bounds_of_outputs(window, split);
  call.out_shape[split.dim] = bounds[split.group.rank() + 1] - bounds[split.group.rank()];
  const bool pads_itself =
      window.before == window.after && (stencil.border == Border::Constant || window.before == 0);
  if (split.group.size() == 1 && pads_itself) {
    call.padding[split.dim - kLeadingDims] = window.before;
    return;
  }
  std::vector<IndexRange> wanted(split.group.size());
  for (size_t rank = 0; rank < wanted.size(); ++rank) {
    wanted[rank] = window.inputs(bounds[rank], bounds[rank + 1]);
  }
  constexpr std::array kBorders = {"", ", circular", ", reflect", ", replicate"};
  call.halos.push_back(std::make_shared<Halo>(
      split, wanted, stencil.border, stencil.fill,
      concat(bounds.back(), " windows of ", window.reach(), ", stride ", window.stride,
             ", padding ", window.before, kBorders.at(static_cast<size_t>(stencil.border)))));
}

}  // namespace

void check_windows(const std::vector<SlidingWindow>& windows, const std::string& layer) {
  for (const SlidingWindow& one : windows) {
    if (std::min({one.kernel, one.stride, one.dilation}) >= 1 && one.before >= 0 &&
        std::max({one.kernel, one.stride, one.dilation, one.before}) <= kMaxHalo)
      continue;
    throw ConfigError(concat(layer, ": give a kernel size, stride and dilation from 1, and a ",
                             "padding from 0, up to ", kMaxHalo));
  }
}

Placement checked_tiles(const Tensor& x, const Placement& placement) try {
  check_tensor(x);
  require(x.dim() > kLeadingDims, "the input is ", x.sizes(), "; give [N, C, ...]");
  return checked_placement(placement, x.sizes(), "the input");
} catch (const ConfigError& error) {
  throw InvalidArgument(concat(error.what(), ". After a layer that changes the size, give that ",
                               "layer's output_placement"));
}

void fail_on_tiles(const Placement& placement, int64_t dims, const std::string& problem) {
  const auto first = std::ranges::find_if(placement, [&](const Split& split) {
    return split.group.size() > 1 && split.dim + (split.dim < 0 ? dims : 0) >= kLeadingDims;
  });
  if (first == placement.end()) throw Error(concat(CallScope::current(), ": ", problem));
  first->group.communicator().fail_call("forward", problem);
}

Placement Stencil::output_placement(const Placement& placement, const std::string& layer) const
    try {
  Placement result = placement;
  const std::vector<int64_t> any_shape(kLeadingDims + windows.size());
  check_tiled_dims(placement, std::ssize(any_shape));
  for (Split& split : result) {
    const int64_t dim = wrap_dim(split.dim, any_shape);
    if (dim < kLeadingDims) continue;
    const std::vector<int64_t> bounds = bounds_of_outputs(windows[dim - kLeadingDims], split);
    std::vector<int64_t> sizes(bounds.size() - 1);
    for (size_t rank = 0; rank < sizes.size(); ++rank)
      sizes[rank] = bounds[rank + 1] - bounds[rank];
    split.partition = Partition::from_sizes(std::move(sizes));
    split.segment_partitions.clear();
  }
  return result;
} catch (const InvalidArgument& invalid) {
  throw Error(concat(layer, ": ", invalid.what()));
}

Tensor Stencil::apply(const StencilKernel::Operands& x, const Placement& placement,
                      std::shared_ptr<const StencilKernel> kernel,
                      const std::function<void(const Placement&)>& check) const {
  const auto& [tile, weight, bias] = x;
  const int64_t dims = kLeadingDims + std::ssize(windows);
  const auto call = c10::make_intrusive<StencilCall>();
  try {
    check_tensor(tile);
    require(tile.dim() == dims, "the input is ", tile.sizes(), "; give ", dims,
            " dimensions, with the samples first, even for one sample");
    const Placement checked = checked_tiles(tile, placement);
    check_tiled_dims(checked, dims);
    check(checked);
    call->padding.resize(windows.size());
    call->out_shape = tile.sizes().vec();
    if (weight.defined()) call->out_shape[1] = weight.size(0);
    for (const Split& split : splits_to_slide_over(tile, checked))
      plan_dimension(*call, *this, split);
  } catch (const InvalidArgument& invalid) {
    fail_on_tiles(placement, dims, invalid.what());
  }
  const auto is_whole = [](const Split& split) { return split.group.size() == 1; };
  if (call->halos.empty() && std::ranges::all_of(placement, is_whole) &&
      !kernel->beats_autograd(x)) {
    return std::get<0>(kernel->forward(x, call->padding));
  }
  call->kernel = std::move(kernel);
  const CallScope note(gradient_note(tile));
  const auto optional = [](const Tensor& one) {
    return one.defined() ? std::optional(one) : std::nullopt;
  };
  return StencilFunction::apply(tile, optional(weight), optional(bias), call);
}

}  // namespace shardwise::detail
