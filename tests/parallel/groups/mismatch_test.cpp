#include "support/ranks.h"

namespace {

class Mismatch : public OnEachGroup {
 protected:
  /// The last rank does `odd` and the others `usual`. All must throw, and the group must go on.
  template <typename Usual, typename Odd>
  std::string disagree(Usual usual, Odd odd) {
    std::string message = error_of<sw::MismatchError>([&] {
      if (rank == size - 1) {
        odd();
      } else {
        usual();
      }
    });
    EXPECT_THAT(message, Mentions("group '" + group.name() + "'",
                                  c10::str("  rank ", group.ranks().back(), ": ")));
    EXPECT_SAME(sw::all_reduce(values({1}), group), values({size}));
    return message;
  }

  const Tensor four = torch::ones({4}, doubles().dtype(torch::kFloat));
  const Tensor square = four.view({2, 2});
};
WITH_PEERS(Mismatch);

TEST_P(Mismatch, Shapes) {
  const auto sum = [&](const Tensor& x) { return [this, x] { sw::all_reduce(x, group); }; };
  EXPECT_THAT(disagree(sum(four), sum(four.new_ones({6}))), Mentions("float32 [4]", "float32 [6]"));
  EXPECT_THAT(disagree(sum(four), sum(square)), Mentions("[4]", "[2, 2]"));
  EXPECT_THAT(disagree(sum(four.new_ones({0})), sum(four.new_ones({500'000}))),
              Mentions("[0]", "[500000]"));
  EXPECT_THAT(disagree([&] { sw::all_gather(square, 0, group); },
                       [&] { sw::all_gather(four.view({1, 4}), 0, group); }),
              Mentions("[*, 2]", "[*, 4]"));
}

TEST_P(Mismatch, DtypesAndOperations) {
  const auto sum = [&] { sw::all_reduce(four, group); };
  EXPECT_THAT(disagree(sum, [&] { sw::all_reduce(four.to(torch::kInt), group); }),
              Mentions("float32", "int32"));
  EXPECT_THAT(disagree(sum, [&] { sw::all_gather(four, 0, group); }),
              Mentions("all_reduce(", "all_gather("));
  EXPECT_THAT(disagree(sum, [&] { sw::barrier(group); }), Mentions("all_reduce(", "barrier("));
  EXPECT_THAT(disagree(sum, [&] { sw::all_reduce_async(four, group, sw::ReduceOp::Max).wait(); }),
              Mentions("sum", "max"));
  EXPECT_THAT(disagree([&] { sw::reduce_from(four, group); },
                       [&] { sw::all_reduce_with_grad(four, group); }),
              Mentions("reduce_from", "all_reduce_with_grad"));
}

TEST_P(Mismatch, RootsDimsPartitionsAndKeys) {
  EXPECT_THAT(
      disagree([&] { sw::broadcast_(four, 0, group); }, [&] { sw::broadcast_(four, 1, group); }),
      Mentions("root 0", "root 1"));
  EXPECT_THAT(disagree([&] { sw::reduce_scatter(square, 0, group); },
                       [&] { sw::reduce_scatter(square, 1, group); }),
              Mentions("dim 0", "dim 1"));
  EXPECT_THAT(
      disagree([&] { sw::reduce_scatter(four, 0, group); },
               [&] { sw::reduce_scatter(four, 0, group, sw::Partition::even(4, size, 1)); }),
      Mentions("partition [4, 0"));
  EXPECT_THAT(disagree([&] { sw::reduce_dict({{"loss", four}}, group); },
                       [&] { sw::reduce_dict({{"accuracy", four}}, group); }),
              Mentions("loss", "accuracy"));
}

// With the lengths given, nothing but the transport's own comparison can notice the dtypes.
TEST_P(Mismatch, EveryDataMovementComparesTheCall) {
  const auto ones = sw::Partition::even(size, size);
  const std::vector<std::function<void(const Tensor&)>> calls = {
      [&](const Tensor& x) { sw::all_reduce(x, group); },
      [&](const Tensor& x) { sw::reduce_scatter(x, 0, group, ones); },
      [&](const Tensor& x) { sw::all_gather(x, 1, group, ones); },
      [&](const Tensor& x) { sw::all_to_all(x, 0, 1, group, ones, ones); },
      [&](const Tensor& x) { sw::gather(x, 1, 0, group, ones); },
      [&](const Tensor& x) { sw::reduce(x, 0, group); },
      [&](const Tensor& x) { sw::broadcast_(x, 0, group); }};
  const Tensor column = four.new_ones({size, 1});
  for (const auto& call : calls) {
    EXPECT_THAT(disagree([&] { call(column); }, [&] { call(column.to(torch::kInt)); }),
                Mentions("float32", "int32"));
  }
}

TEST_P(Mismatch, NothingIsWrittenFirst) {
  const Tensor x = torch::full({rank == size - 1 ? 300'000 : 200'000}, rank + 1, doubles());
  const Tensor before = x.clone();
  EXPECT_THROW(sw::all_reduce_(x, group), sw::MismatchError);
  EXPECT_THROW(sw::broadcast_(x, 0, group), sw::MismatchError);
  EXPECT_SAME(x, before);
}

TEST_P(Mismatch, AnArgumentThatIsBadOnOneRankFailsOnAll) {
  const auto gather = [&] { sw::all_gather(four, 0, group); };
  EXPECT_THAT(disagree(gather, [&] { sw::all_gather(four, 2, group); }), Mentions("dim 2 is out"));
  EXPECT_THAT(disagree(gather, [&] { sw::all_gather(Tensor(), 0, group); }), Mentions("undefined"));
  EXPECT_THAT(
      disagree([&] { sw::gather_from(four, 0, group); }, [&] { sw::gather_from(four, 5, group); }),
      Mentions("dim 5 is out"));
  EXPECT_THAT(disagree([&] { sw::all_reduce_(four.clone(), group); },
                       [&] { sw::all_reduce_(four[0].expand({4}), group); }),
              Mentions("expanded"));
  const auto ones = sw::Partition::even(size, size);
  EXPECT_THAT(disagree([&] { sw::all_gather(four.narrow(0, 0, 1), 0, group, ones); },
                       [&] { sw::all_gather(four, 0, group, ones); }),
              Mentions("its tensor has 4"));
}

TEST_P(Mismatch, AnArgumentThatIsBadOnAllIsAPlainError) {
  EXPECT_THAT(error_of<sw::Error>([&] { sw::broadcast_(four, size, group); }),
              testing::AllOf(Mentions("broadcast", "not a world rank"),
                             testing::Not(Mentions("different calls"))));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::all_reduce(four.to_sparse(), group); }),
              Mentions("sparse"));
  EXPECT_THAT(error_of<sw::Error>(
                  [&] { sw::reduce_scatter(four, 0, group, sw::Partition::even(5, size)); }),
              Mentions("covers 5", "4 long"));
}

}  // namespace
