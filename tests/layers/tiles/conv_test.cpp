// Convolution and pooling on tiles, against the stock layers on the whole input.

#include <ATen/autocast_mode.h>

#include "layers/tiles/conv_weight_grad.h"
#include "support/draws.h"

namespace {

namespace nn = torch::nn;

/// Two axes for the tiles, of which `h` has 2 ranks if the job's size is even.
const sw::ProcessGroupManager& tile_groups() {
  static const sw::ProcessGroupManager groups(test_layout(
      c10::str("{axes: {h: ", 2 - world().size() % 2, ", w: auto}, groups: {tiles: [h, w]}}")));
  return groups;
}

/// Gives the axes to different dimensions, or both to one. The channels stay whole.
sw::Placement some_tiles(Draws& draw, at::IntArrayRef shape) {
  const auto any_dim = [&] {
    return draw.between(0, 5) == 0 ? 0 : draw.between(2, std::ssize(shape) - 1);
  };
  const auto split = [&](int64_t dim, const char* name) {
    const sw::Group& group = tile_groups().group(name);
    const int64_t named = draw.coin() ? dim : dim - std::ssize(shape);
    return sw::Split{named, draw.partition(shape[dim], group.size()), group};
  };
  const int64_t one = any_dim(), other = any_dim();
  if (one == other) return {split(one, "tiles")};
  return {split(one, "h"), split(other, "w")};
}

template <size_t D>
torch::ExpandingArray<D> some_sizes(Draws& draw, int64_t least, int64_t most) {
  std::vector<int64_t> sizes(D);
  for (int64_t& size : sizes) size = draw.between(least, most);
  return sizes;
}

/// An input that windows of these sizes fit, in either memory format.
template <size_t D>
Tensor some_input(Draws& draw, int64_t channels, const torch::ExpandingArray<D>& kernel,
                  const torch::ExpandingArray<D>& dilation, int64_t least) {
  std::vector<int64_t> shape = {draw.between(1, 2), channels};
  for (size_t i = 0; i < D; ++i) {
    const int64_t reach = dilation->at(i) * (kernel->at(i) - 1) + 1;
    shape.push_back(std::max(least, reach) + draw.between(0, D == 3 ? 3 : 8));
  }
  const Tensor x = random_tensor(shape, 1);
  return D > 1 && draw.coin() ? x.movedim(1, -1).contiguous().movedim(-1, 1) : x;
}

/// Compares the output, and the first or second derivatives of the input and the parameters.
template <typename Stock, typename Ours>
void expect_stock_layer(Stock stock, Ours ours, const Tensor& input, const sw::Placement& tiles,
                        bool twice) {
  stock->to(input.device(), torch::kDouble);
  ours->to(input.device(), torch::kDouble);
  const auto run_backward = [&](const Tensor& x, const Tensor& y, const Tensor& upstream) {
    const Tensor loss = (y.square() * upstream).sum();
    (twice ? torch::autograd::grad({loss}, {x}, {}, true, true)[0].square().sum() : loss)
        .backward();
  };
  const Tensor whole = input.detach().requires_grad_();
  const Tensor expected = stock(whole);
  const Tensor upstream = random_tensor(expected.sizes(), 2);
  run_backward(whole, expected, upstream);

  const Tensor x = sw::local_part(whole, tiles).requires_grad_();
  const Tensor y = ours(x, tiles).mul_(1);
  const sw::Placement out_tiles = ours->output_placement(tiles);
  ASSERT_TRUE(is_close(y, sw::local_part(expected, out_tiles)));
  if (whole.dim() == 4 && !whole.is_contiguous() && x.size(2) * x.size(3) != 1) {
    EXPECT_TRUE(y.is_contiguous(at::MemoryFormat::ChannelsLast))
        << x.sizes() << x.strides() << y.sizes() << y.strides();
  }
  run_backward(x, y, sw::local_part(upstream, out_tiles));
  EXPECT_CLOSE(x.grad(), sw::local_part(whole.grad(), tiles), 1e-8);
  for (const auto& item : stock->named_parameters())
    EXPECT_CLOSE(ours->named_parameters()[item.key()].grad(), item->grad(), 1e-8) << item.key();
}

template <size_t D, typename Stock>
void check_convolutions(int rounds) {
  Draws draw(10 * world().size() + D);
  for (int round = 0; round < rounds; ++round) {
    const int64_t groups = draw.between(1, 2);
    nn::ConvOptions<D> options(groups * draw.between(1, 2), groups * draw.between(1, 2),
                               some_sizes<D>(draw, 1, D == 3 ? 3 : 5));
    options.groups(groups).bias(draw.coin()).dilation(some_sizes<D>(draw, 1, 2));
    const int64_t most_padding = draw.between(0, 4);
    options.stride(some_sizes<D>(draw, 1, 3)).padding(some_sizes<D>(draw, 0, most_padding));
    using Mode = typename nn::ConvOptions<D>::padding_mode_t;
    options.padding_mode(std::array<Mode, 5>{torch::kZeros, torch::kZeros, torch::kCircular,
                                             torch::kReflect,
                                             torch::kReplicate}[draw.between(0, 4)]);
    // The stock layer gets `same` wrong for the other modes, if the dimensions' paddings differ.
    if (round % 5 == 0 && (D == 1 || options.padding_mode().index() == 0))
      options.stride(1).padding(torch::kSame);
    if (round % 10 == 1) options.padding(torch::kValid);
    const Tensor input = some_input<D>(draw, options.in_channels(), options.kernel_size(),
                                       options.dilation(), most_padding + 1);
    const sw::Placement tiles = some_tiles(draw, input.sizes());
    torch::manual_seed(round);
    const Stock stock(options);
    torch::manual_seed(round);
    const sw::TileHolder<sw::ConvImpl<D>> ours(options, tile_groups().group("tiles"));
    SCOPED_TRACE(c10::str("round ", round, ": ", *ours, " on ", input.sizes()));
    const auto clone = std::dynamic_pointer_cast<sw::ConvImpl<D>>(ours->clone());
    expect_stock_layer(stock, sw::TileHolder<sw::ConvImpl<D>>(clone), input, tiles, round % 3 == 0);
  }
}

TEST(Convolution, InOneDimension) { check_convolutions<1, nn::Conv1d>(30); }
TEST(Convolution, InTwoDimensions) { check_convolutions<2, nn::Conv2d>(60); }
TEST(Convolution, InThreeDimensions) { check_convolutions<3, nn::Conv3d>(20); }

template <size_t D, typename Stock>
void check_pooling(int rounds) {
  Draws draw(10 * world().size() + D);
  for (int round = 0; round < rounds; ++round) {
    nn::MaxPoolOptions<D> options(some_sizes<D>(draw, 1, 4));
    options.stride(some_sizes<D>(draw, 1, 3)).dilation(some_sizes<D>(draw, 1, 2));
    options.ceil_mode(draw.coin());
    for (size_t i = 0; i < D; ++i)
      options.padding()->at(i) = draw.between(0, options.kernel_size()->at(i) / 2);
    // Many values are equal, as after a ReLU, and all are below a padding of zeros.
    const Tensor input =
        some_input<D>(draw, 2, options.kernel_size(), options.dilation(), 1).relu() - 9;
    const sw::TileHolder<sw::MaxPoolImpl<D>> ours(options);
    SCOPED_TRACE(c10::str("round ", round, ": ", *ours, " on ", input.sizes()));
    expect_stock_layer(Stock(options), ours, input, some_tiles(draw, input.sizes()),
                       round % 3 == 0);
  }
}

TEST(MaxPooling, InOneDimension) { check_pooling<1, nn::MaxPool1d>(20); }
TEST(MaxPooling, InTwoDimensions) { check_pooling<2, nn::MaxPool2d>(30); }
TEST(MaxPooling, InThreeDimensions) { check_pooling<3, nn::MaxPool3d>(15); }

TEST(GlobalAveragePooling, EqualsTheMeanOfTheWhole) {
  Draws draw(world().size());
  for (int round = 0; round < 10; ++round) {
    const Tensor whole = some_input<2>(draw, 3, 1, 1, 1).requires_grad_();
    const sw::Placement tiles = some_tiles(draw, whole.sizes());
    sw::Placement samples = tiles;
    std::erase_if(samples, [](const sw::Split& split) { return split.dim % 4 != 0; });
    for (sw::Split& split : samples) split.dim = 0;
    const Tensor upstream = random_tensor({whole.size(0), 3}, 2);
    whole.mean({2, 3}).backward(upstream);
    const Tensor x = sw::local_part(whole, tiles).requires_grad_();
    const Tensor y = sw::global_average_pool(x, tiles);
    EXPECT_CLOSE(y, sw::local_part(whole.mean({2, 3}), samples));
    y.backward(sw::local_part(upstream, samples));
    EXPECT_CLOSE(x.grad(), sw::local_part(whole.grad(), tiles));
  }
}

sw::Placement even_tiles(int64_t height, int64_t width) {
  const sw::Group &h = tile_groups().group("h"), &w = tile_groups().group("w");
  return {{2, sw::Partition::even(height, h.size()), h},
          {3, sw::Partition::even(width, w.size()), w}};
}

TEST(Convolution, FloatsAndAutocastAreRightAtRealWidths) {
  const auto options = nn::Conv2dOptions(32, 48, 3).stride(2).padding(1);
  const auto device = doubles().device();
  const sw::Placement tiles = even_tiles(75, 70);
  for (const bool autocasts : {false, true}) {
    torch::manual_seed(0);
    nn::Conv2d stock(options);
    torch::manual_seed(0);
    sw::Conv2d ours(options, tile_groups().group("tiles"));
    stock->to(device, torch::kDouble);
    ours->to(device);
    const Tensor whole = random_tensor({2, 32, 75, 70}, 1).requires_grad_();
    const Tensor expected = stock(whole);
    const Tensor upstream = random_tensor(expected.sizes(), 2);
    expected.backward(upstream);
    const Tensor x = sw::local_part(whole, tiles)
                         .to(torch::kFloat, false, true, at::MemoryFormat::ChannelsLast)
                         .requires_grad_();
    at::autocast::set_autocast_enabled(device.type(), autocasts);
    const Tensor y = ours(x, tiles);
    at::autocast::set_autocast_enabled(device.type(), false);
    at::autocast::clear_cache();
    EXPECT_EQ(y.element_size(), autocasts ? 2 : 4);
    y.backward(sw::local_part(upstream, ours->output_placement(tiles)).to(y.dtype()));
    const auto is_near = [&](const Tensor& found, const Tensor& exact) {
      return is_close(found.to(torch::kDouble), exact,
                      (autocasts ? 2e-2 : 1e-5) * exact.abs().max().item<double>());
    };
    EXPECT_TRUE(is_near(y, sw::local_part(expected, ours->output_placement(tiles))));
    EXPECT_TRUE(is_near(x.grad(), sw::local_part(whole.grad(), tiles)));
    EXPECT_TRUE(is_near(ours->weight.grad(), stock->weight.grad()));
  }
}

// The layer uses it only on some processors.
TEST(Convolution, TheWeightGradientByProductsIsTheStockOne) {
  Draws draw(0);
  for (int round = 0; round < 20; ++round) {
    const auto kernel = some_sizes<2>(draw, 1, 4), stride = some_sizes<2>(draw, 1, 3);
    const auto padding = some_sizes<2>(draw, 0, 5), dilation = some_sizes<2>(draw, 1, 2);
    const Tensor x = some_input<2>(draw, 3, kernel, dilation, round % 2 == 0 ? 1 : 70);
    const Tensor weight = random_tensor({2, 3, kernel->at(0), kernel->at(1)}, 2).requires_grad_();
    const Tensor y = torch::conv2d(x, weight, {}, stride, at::IntArrayRef(padding), dilation);
    const Tensor upstream = random_tensor(y.sizes(), 3);
    y.backward(upstream);
    EXPECT_CLOSE(sw::detail::conv_weight_grad(upstream, x, weight, stride, padding, dilation),
                 weight.grad(), 1e-9)
        << round;
  }
}

TEST(Convolution, MistakesAreNamed) {
  const sw::Group& group = tile_groups().group("tiles");
  sw::Conv2d conv(nn::Conv2dOptions(2, 2, 5), group);
  conv->to(doubles().device(), torch::kDouble);
  const auto refusal = [&](at::IntArrayRef shape, const sw::Placement& tiles) {
    return error_of<sw::Error>(
        [&] { conv(sw::local_part(random_tensor(shape, 1), tiles), tiles); });
  };
  EXPECT_THAT(refusal({1, 3, 8, 8}, even_tiles(8, 8)), Mentions("Conv2d(2, 2)", "2 channels"));
  EXPECT_THAT(refusal({1, 2, 8, 4}, even_tiles(8, 4)), Mentions("dim 3 is 4 long", "window of 5"));
  EXPECT_THAT(refusal({2, 8, 8}, {}), Mentions("samples first"));
  EXPECT_THAT(error_of<sw::Error>([&] { conv->output_placement(even_tiles(8, 4)); }),
              Mentions("Conv2d", "too short"));
  EXPECT_THAT(
      error_of<sw::ConfigError>([&] { sw::Conv1d(nn::Conv1dOptions(1, 1, 3).stride(0), group); }),
      Mentions("stride"));
  EXPECT_THAT(error_of<sw::ConfigError>([] { sw::MaxPool2d(nn::MaxPool2dOptions(3).padding(2)); }),
              Mentions("half the kernel"));
  EXPECT_THAT(error_of<sw::Error>([&] { conv(random_tensor({1, 2, 99, 9}, 1), even_tiles(8, 8)); }),
              Mentions("output_placement"));
  if (group.size() == 1) return;
  const sw::Partition eight = sw::Partition::even(8, group.size());
  EXPECT_THAT(refusal({1, 2, 8, 8}, {}), Mentions("sums its gradients over 'tiles'", "replicated"));
  EXPECT_THAT(refusal({1, 8, 8, 8}, {{1, eight, group}}), Mentions("channels are split"));
  EXPECT_THAT(refusal({1, 2, 8, 8}, {sw::context_split(8, 2, group)}), Mentions("stripes"));
  conv = sw::Conv2d(nn::Conv2dOptions(2, 2, 1), sw::Group());
  EXPECT_THAT(refusal({1, 2, 8, 8}, {{2, eight, group}}),
              Mentions("not part of the layer's group"));
}

}  // namespace
