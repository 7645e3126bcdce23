#include "support/draws.h"

namespace {

using Halos = OnEachGroup;
ON_EACH(Halos);
using HalosWithPeers = OnEachGroup;
WITH_PEERS(HalosWithPeers);

/// `count` indices of `whole` from `first` on, by a lookup.
Tensor stock_range(const Tensor& whole, int64_t dim, int64_t first, int64_t count, bool periodic) {
  const int64_t length = whole.size(dim);
  const Tensor indices = torch::arange(first, first + count, doubles().dtype(torch::kLong));
  const Tensor with_zeros = torch::cat({whole, whole.narrow(dim, 0, 1) * 0}, dim);
  return with_zeros.index_select(
      dim, periodic ? indices.remainder(length)
                    : indices.masked_fill((indices < 0) | (indices >= length), length));
}

TEST_P(Halos, HoldTheNeighboursValuesAndReturnTheirGradients) {
  Draws draw(size);
  for (int round = 0; round < 60; ++round) {
    const std::vector shape = {draw.between(1, 3), draw.between(2, 3), draw.between(1, 9),
                               draw.between(2, 9)};
    const int64_t dim = draw.between(-4, 3);
    const auto format = draw.coin() ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    const Tensor whole = random_tensor(shape, round).contiguous(format).requires_grad_();
    const sw::Split split{dim, draw.partition(whole.size(dim), size), group};
    const int64_t before = draw.between(0, draw.coin() ? 2 : 20), after = draw.between(0, 3);
    const bool periodic = draw.coin();
    SCOPED_TRACE(c10::str("round ", round, ": ", split.partition, " along ", dim, " with ", before,
                          " and ", after, ", periodic ", periodic));
    // Cubes give the second derivative something to show.
    const auto loss_of = [&](const Tensor& range, int other) {
      return (range.pow(3) * random_tensor(range.sizes(), other)).sum();
    };
    const auto ranges = for_ranks([&](int other) {
      return stock_range(whole, dim, split.partition.offset(other) - before,
                         before + split.partition.size(other) + after, periodic);
    });
    const Tensor total =
        torch::stack(for_ranks([&](int other) { return loss_of(ranges[other], other); })).sum();
    const Tensor expected = torch::autograd::grad({total}, {whole}, {}, true, true)[0];
    expected.square().sum().backward();

    const Tensor x = sw::local_part(whole, {split}).requires_grad_();
    const Tensor range = sw::halo_exchange(x, split, before, after, periodic);
    EXPECT_SAME(range, ranges[rank]);
    EXPECT_FALSE(range.numel() > 0 && range.is_alias_of(x));
    EXPECT_TRUE(x.size(1) < 2 || range.is_contiguous(format));
    const Tensor gradient = torch::autograd::grad({loss_of(range, rank)}, {x}, {}, true, true)[0];
    EXPECT_CLOSE(gradient, sw::local_part(expected, {split}));
    gradient.square().sum().backward();
    EXPECT_CLOSE(x.grad(), sw::local_part(whole.grad(), {split}), 1e-7);
  }
}

TEST_P(HalosWithPeers, OnlyTheHalosBytesTravel) {
  const sw::Split rows{2, sw::Partition::even(10 * size, size), group};
  sw::Conv2d conv(torch::nn::Conv2dOptions(3, 2, 5).padding(2).bias(false), group);
  conv->to(doubles().device(), torch::kDouble);
  conv->weight.set_requires_grad(false);
  const Tensor x = random_tensor({2, 3, 10, 7}, 1).requires_grad_();
  const int64_t neighbours = rank == 0 || rank == size - 1 ? 1 : 2;
  const int64_t halos = neighbours * static_cast<int64_t>(x.slice(2, 0, 2).nbytes());
  const int64_t before = group.counters().bytes;
  const Tensor y = conv(x, {rows});
  EXPECT_EQ(group.counters().bytes - before, halos);
  y.sum().backward();
  EXPECT_EQ(group.counters().bytes - before, 2 * halos);
}

TEST_P(Halos, BadArgumentsAreNamed) {
  const Tensor x = random_tensor({2}, 1);
  const sw::Split split{0, sw::Partition::even(2 * size, size), group};
  const auto refusal = [](const Tensor& part, const sw::Split& as, int64_t before) {
    return error_of<sw::Error>([&] { sw::halo_exchange(part, as, before, 0, true); });
  };
  EXPECT_THAT(refusal(x, split, -1), Mentions("halo_exchange", "-1 before"));
  EXPECT_THAT(refusal(x, split, INT64_MAX), Mentions("give 0 to"));
  EXPECT_THAT(refusal(x.slice(0, 1), split, 1), Mentions("a length of 2"));
  EXPECT_THAT(refusal(x, {0, split.partition, group, {1, 1}}, 1), Mentions("stripes"));
  EXPECT_THAT(refusal(x.slice(0, 2), {0, sw::Partition::even(0, size), group}, 1),
              Mentions("empty"));
}

TEST_P(HalosWithPeers, RanksThatDisagreeGetAnError) {
  const Tensor x = random_tensor({2}, 1);
  const sw::Split split{0, sw::Partition::even(2 * size, size), group};
  const auto mismatch = [&](const Tensor& part, int64_t before) {
    return error_of<sw::MismatchError>([&] { sw::halo_exchange(part, split, before, 0); });
  };
  EXPECT_THAT(mismatch(x, rank == 0 ? 0 : 1), Mentions("0 before", "1 before"));
  EXPECT_THAT(mismatch(x.clone().requires_grad_(rank == 0), 1), Mentions("needs no gradient"));
  EXPECT_THAT(mismatch(x.slice(0, rank == 0 ? 1 : 0), 1), Mentions("a length of 2"));
}

}  // namespace
