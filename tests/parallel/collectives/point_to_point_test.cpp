#include "support/ranks.h"

namespace {

using Ring = OnEachGroup;
ON_EACH(Ring);

/// The group's first and last ranks talk, and any others take no part.
class Pair : public OnEachGroup {
 protected:
  const bool is_first = rank == 0;
  const bool takes_part = is_first || rank == size - 1;
  const int peer = is_first ? size - 1 : 0;
};
WITH_PEERS(Pair);

TEST_P(Pair, DtypeShapeAndFormatTravelWithTheTensor) {
  const std::vector<Tensor> messages = {
      random_tensor({3, 5}, 1),
      random_tensor({5, 3}, 2).t().to(torch::kBFloat16),
      random_tensor({}, 3).gt(0),
      random_tensor({0, 4}, 4).to(torch::kLong),
      random_tensor({2, 3, 4, 5}, 5).contiguous(at::MemoryFormat::ChannelsLast),
      random_tensor({4}, 6).cpu().requires_grad_(),
      random_tensor({1}, 7).expand({3 << 20})};
  if (!takes_part) return;
  for (const Tensor& x : messages) {
    if (is_first) {
      sw::send(x, peer, group);
      continue;
    }
    const Tensor arrived = sw::recv(peer, group);
    EXPECT_SAME(arrived, x);
    EXPECT_EQ(arrived.device(), x.device());
    EXPECT_EQ(arrived.suggest_memory_format(), x.suggest_memory_format());
    EXPECT_FALSE(arrived.requires_grad());
  }
}

TEST_P(Pair, APeerIsARankWithinTheGroup) {
  if (is_first) sw::send(values(10.0 + group.ranks()[0]), 1, group);
  if (rank == 1) {
    EXPECT_EQ(sw::recv(0, group).item<double>(), 10 + group.ranks()[0]);
  }
  EXPECT_THAT(error_of<sw::Error>([&] { sw::send(values(1), size, group); }),
              Mentions("send on group", "not a world rank"));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::recv(rank, group); }), Mentions("this rank itself"));
}

TEST_P(Pair, TwoSendsOrTwoReceivesAreAMismatchAtEverySize) {
  if (!takes_part) return;
  for (const int64_t bytes : {4, 64 << 20}) {
    const Tensor x = torch::full({bytes / 4}, rank, doubles().dtype(torch::kFloat));
    EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::send(x, peer, group); }),
                Mentions(c10::str("send(from rank ", group.ranks()[0]),
                         c10::str("send(from rank ", group.ranks().back()), "call send_recv"));
    EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::recv(peer, group); }), Mentions("recv("));
    EXPECT_TRUE(sw::send_recv(x, peer, group).equal(torch::full_like(x, peer)));
  }
}

TEST_P(Pair, TwoSendsAreFoundEvenWithoutCheckCalls) {
  const sw::ProcessGroupManager groups(test_layout("{check_calls: false}"));
  if (world().rank() > 1) return;
  EXPECT_THROW(sw::send(values(1), 1 - world().rank(), groups.world()), sw::MismatchError);
}

TEST_P(Pair, ATensorThatCannotBeSentIsAnErrorOnBoth) {
  if (!takes_part) return;
  EXPECT_THAT(error_of<sw::MismatchError>([&] {
                is_first ? sw::send(Tensor(), peer, group) : void(sw::recv(peer, group));
              }),
              Mentions("the tensor is undefined"));
}

TEST_P(Pair, SendRecvSwapsUnlikeTensors) {
  if (!takes_part) return;
  const std::array both = {random_tensor({2, 3}, 1), random_tensor({7}, 2).to(torch::kHalf)};
  EXPECT_SAME(sw::send_recv(both[is_first ? 0 : 1], peer, group), both[is_first ? 1 : 0]);
  EXPECT_SAME(sw::send_recv(both[0], rank, group), both[0]);
}

TEST_P(Pair, RanksThatDisagreeOnAShiftAreTold) {
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::shift(values(1), is_first ? 0 : 1, group); }),
              Mentions("by 0", "by 1"));
  const Tensor x = values({1, 2}).requires_grad_(is_first);
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::shift_with_grad(x, 1, group); }),
              Mentions("needs no gradient"));
  EXPECT_THAT(error_of<sw::MismatchError>([&] {
                sw::all_to_all_uneven_with_grad(x, 0, sw::Partition::even(2, size), group);
              }),
              Mentions("needs no gradient"));
}

TEST_P(Ring, ShiftMovesEachRanksOwnShapeAndItsGradientComesBack) {
  const auto of = [&](int other, int64_t seed) {
    const int place = (other % size + size) % size;
    return random_tensor({place, 3}, seed + place).t();
  };
  for (const int offset : {0, 1, -1, 2, 7}) {
    EXPECT_SAME(sw::shift(of(rank, 0), offset, group), of(rank - offset, 0));
    const Tensor x = of(rank, 0).requires_grad_();
    const Tensor moved = sw::shift_with_grad(x, offset, group);
    EXPECT_SAME(moved, of(rank - offset, 0));
    moved.backward(of(rank - offset, 100));
    EXPECT_SAME(x.grad(), of(rank, 100));
  }
}

TEST_P(Ring, AnUnevenAllToAllTellsWhoSentWhat) {
  const auto sent_by = [&](int from) {
    std::vector<int64_t> lengths(size);
    for (int to = 0; to < size; ++to) lengths[to] = (2 * from + to + 1) % 3;
    return sw::Partition::from_sizes(lengths);
  };
  const auto tensor_of = [&](int from, int64_t seed) {
    return random_tensor({2, sent_by(from).total()}, seed + from);
  };
  const auto arriving = [&](int64_t seed) {
    return for_ranks([&](int from) {
      return tensor_of(from, seed).narrow(1, sent_by(from).offset(rank), sent_by(from).size(rank));
    });
  };
  const Tensor x = tensor_of(rank, 0).requires_grad_();
  for (const auto& call : {sw::all_to_all_uneven, sw::all_to_all_uneven_with_grad}) {
    const auto [result, partition] = call(x, -1, sent_by(rank), group);
    EXPECT_SAME(result, torch::cat(arriving(0), 1));
    for (int from = 0; from < size; ++from)
      EXPECT_EQ(partition.size(from), sent_by(from).size(rank));
    if (result.requires_grad()) result.backward(torch::cat(arriving(100), 1));
  }
  EXPECT_SAME(x.grad(), tensor_of(rank, 100));
  EXPECT_THAT(error_of<sw::Error>(
                  [&] { sw::all_to_all_uneven(x, 0, sw::Partition::even(9, size), group); }),
              Mentions("covers 9"));
}

}  // namespace
