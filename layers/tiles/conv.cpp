#include "shardwise/layers/conv.h"

#include <ATen/Functions.h>

#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "layers/linear/autocast.h"
#include "layers/needs_grad.h"
#include "layers/stage_marks.h"
#include "layers/tiles/conv_weight_grad.h"
#include "layers/tiles/stencil.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/split.h"
#include "util/require.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

class ConvKernel final : public StencilKernel {
 public:
  ConvKernel(at::IntArrayRef stride, at::IntArrayRef dilation, int64_t groups)
      : stride_(stride), dilation_(dilation), no_padding_(stride.size(), 0), groups_(groups) {}

  bool beats_autograd(const Operands& x) const override {
    return needs_grad(x[1]) && !has_tangent(x[2]) &&
           suits_conv_weight_grad(x[0], x[1], stride_, groups_);
  }

  std::tuple<Tensor, Tensor> forward(const Operands& x, at::IntArrayRef padding) const override {
    return {at::convolution(x[0], x[1], x[2], stride_, padding, dilation_, /*transposed=*/false,
                            no_padding_, groups_),
            Tensor()};
  }

  Operands backward(const Tensor& out_grad, const Operands& x, const Tensor&,
                    at::IntArrayRef padding, std::array<bool, 3> wanted) const override {
    const bool by_products = wanted[1] && !c10::GradMode::is_enabled() &&
                             suits_conv_weight_grad(x[0], x[1], stride_, groups_);
    // oneDNN would compute the weight's gradient for the sake of the bias's.
    const std::array stock = {wanted[0], wanted[1] && !by_products, wanted[2] && !by_products};
    auto [tile, weight, bias] =
        at::convolution_backward(out_grad, x[0], x[1], x[1].sizes().slice(0, 1), stride_, padding,
                                 dilation_, /*transposed=*/false, no_padding_, groups_, stock);
    if (by_products) {
      weight = conv_weight_grad(out_grad, x[0], x[1], stride_, padding, dilation_);
      if (wanted[2]) bias = out_grad.sum({2, 3}).sum(0);
    }
    return {tile, weight, x[2].defined() ? bias : Tensor()};
  }

 private:
  at::DimVector stride_, dilation_, no_padding_;
  int64_t groups_;
};

/// The gradients are right only if they are summed over just the model axes that split the input.
void require_tiles_of(const Group& group, const Placement& placement) {
  const auto model_ranks = [](const Group& one) {
    return one.size() / one.communicator().copies();
  };
  int covered = 1;
  for (const Split& split : placement) {
    require(split.dim != 1 || split.group.size() == 1,
            "the channels are split; gather them first, since the weight is whole");
    const int copies = std::min(group.communicator().copies(), split.group.communicator().copies());
    const int shared = common_ranks(split.group, group) / copies;
    require(split.dim == 0 || shared == model_ranks(split.group), "dim ", split.dim,
            " is split over '", split.group.name(), "', which is not part of the layer's group '",
            group.name(), "'; give the layer a group of all axes that split the tiles");
    covered *= shared;
  }
  require(covered == model_ranks(group), "the layer sums its gradients over '", group.name(),
          "', but the input is ", describe(placement),
          "; give a placement that is split over every model axis of that group");
}

template <size_t D>
torch::nn::detail::ConvNdOptions<D> checked_conv_options(const torch::nn::ConvOptions<D>& given) {
  const std::string layer = concat("Conv", D, "d");
  const auto* padding = std::get_if<torch::ExpandingArray<D>>(&given.padding());
  for (size_t i = 0; i < D; ++i) {
    check_windows({{given.kernel_size()->at(i), given.stride()->at(i), given.dilation()->at(i),
                    padding ? (*padding)->at(i) : 0, 0}},
                  layer);
  }
  return torch::nn::detail::ConvNdOptions<D>(given.in_channels(), given.out_channels(),
                                             given.kernel_size())
      .stride(given.stride())
      .padding(given.padding())
      .dilation(given.dilation())
      .groups(given.groups())
      .bias(given.bias())
      .padding_mode(given.padding_mode());
}

Border border_of(const torch::nn::detail::conv_padding_mode_t& mode) {
  if (std::holds_alternative<torch::enumtype::kCircular>(mode)) return Border::Periodic;
  if (std::holds_alternative<torch::enumtype::kReflect>(mode)) return Border::Reflect;
  return std::holds_alternative<torch::enumtype::kZeros>(mode) ? Border::Constant
                                                               : Border::Replicate;
}

}  // namespace
}  // namespace detail

template <size_t D>
ConvImpl<D>::ConvImpl(const torch::nn::ConvOptions<D>& options, const Group& group)
    : torch::nn::ConvNdImpl<D, ConvImpl>(detail::checked_conv_options(options)), group_(group) {
  label() = {
      detail::concat("Conv", D, "d(", options.in_channels(), ", ", options.out_channels(), ")"),
      group};
  share_parameters();
}

template <size_t D>
void ConvImpl<D>::reset() {
  torch::nn::ConvNdImpl<D, ConvImpl>::reset();
  share_parameters();
}

template <size_t D>
void ConvImpl<D>::share_parameters() {
  detail::sum_gradients_over(this->weight, group_, "Conv", "weight");
  if (this->options.bias()) detail::sum_gradients_over(this->bias, group_, "Conv", "bias");
}

template <size_t D>
void ConvImpl<D>::pretty_print(std::ostream& stream) const {
  std::ostringstream stock;
  torch::nn::ConvNdImpl<D, ConvImpl>::pretty_print(stock);
  const std::string text = stock.str();
  const size_t name = text.find("Conv");
  stream << "shardwise::" << text.substr(name, text.size() - 1 - name)
         << ", group=" << group_.name() << ")";
}

template <size_t D>
detail::Stencil ConvImpl<D>::stencil() const {
  const auto& given = this->options;
  const auto* padding = std::get_if<torch::ExpandingArray<D>>(&given.padding());
  detail::Stencil stencil{{}, detail::border_of(given.padding_mode())};
  for (size_t i = 0; i < D; ++i) {
    detail::SlidingWindow window{given.kernel_size()->at(i), given.stride()->at(i),
                                 given.dilation()->at(i), 0, 0};
    if (padding != nullptr) window.before = window.after = (*padding)->at(i);
    if (std::holds_alternative<torch::enumtype::kSame>(given.padding())) {
      window.before = (window.reach() - 1) / 2;
      window.after = window.reach() / 2;
    }
    stencil.windows.push_back(window);
  }
  return stencil;
}

template <size_t D>
Placement ConvImpl<D>::output_placement(const Placement& placement) const {
  return stencil().output_placement(placement, detail::concat("Conv", D, "d"));
}

template <size_t D>
at::Tensor ConvImpl<D>::forward(const at::Tensor& x, const Placement& placement) {
  const detail::LayerScope scope(label(), group_, x);
  const detail::StencilKernel::Operands operands = {
      detail::autocast(x), detail::autocast(this->weight), detail::autocast(this->bias)};
  const auto& given = this->options;
  const auto check = [&](const Placement& checked) {
    detail::require_on_this_stage(this->weight);
    detail::require_tiles_of(group_, checked);
    detail::require(x.size(1) == given.in_channels(), "the input is ", x.sizes(), "; give ",
                    given.in_channels(), " channels in dim 1");
    // A rank with an empty tile runs no kernel, which would notice this.
    detail::require(
        operands[0].dtype() == operands[1].dtype() && x.device() == this->weight.device(),
        "the input is ", x.dtype(), " on ", x.device(), ", but the weight is ",
        this->weight.dtype(), " on ", this->weight.device());
  };
  return stencil().apply(
      operands, placement,
      std::make_shared<detail::ConvKernel>(given.stride(), given.dilation(), given.groups()),
      check);
}

template class ConvImpl<1>;
template class ConvImpl<2>;
template class ConvImpl<3>;

}  // namespace shardwise
