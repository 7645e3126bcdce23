#include <random>

#include "support/ranks.h"

namespace {

using Collectives = OnEachGroup;
ON_EACH(Collectives);

Tensor sum_of(const std::vector<Tensor>& all) { return torch::stack(all).sum(0); }

TEST_P(Collectives, AllReduceGivesEachReductionAndKeepsItsInput) {
  const auto all = inputs({5, 7});
  const Tensor stacked = torch::stack(all);
  const Tensor x = all[rank].clone().requires_grad_();
  EXPECT_CLOSE(sw::all_reduce(x, group), stacked.sum(0));
  EXPECT_CLOSE(sw::all_reduce(x, group, sw::ReduceOp::Mean), stacked.mean(0));
  EXPECT_SAME(sw::all_reduce(x, group, sw::ReduceOp::Min), stacked.amin(0));
  EXPECT_SAME(sw::all_reduce(x, group, sw::ReduceOp::Max), stacked.amax(0));
  EXPECT_CLOSE(sw::all_reduce(x, group, sw::ReduceOp::Product), stacked.prod(0));
  EXPECT_SAME(x, all[rank]);
}

TEST_P(Collectives, ResultsAreNewAndDetached) {
  const Tensor x = random_tensor({4, 4}, 1).requires_grad_();
  const std::vector<Tensor> results = {sw::all_reduce(x, group),
                                       sw::all_gather(x, 0, group),
                                       sw::all_gather_list(x, group)[0],
                                       sw::reduce_scatter(x, 0, group),
                                       sw::all_to_all(x, 0, 1, group),
                                       sw::scatter(x, 0, 0, group),
                                       sw::reduce(x, size - 1, group),
                                       sw::gather(x, 0, size - 1, group),
                                       sw::all_reduce_async(x, group).wait()};
  for (const Tensor& result : results) {
    EXPECT_FALSE(result.defined() && (result.requires_grad() || result.is_alias_of(x)));
  }
}

TEST_P(Collectives, InPlaceSumOfAColumnLeavesTheOtherAlone) {
  const Tensor x = values({{1, 2}, {3, 4}}) * (rank + 1);
  const Tensor column = x.select(1, 0);
  EXPECT_TRUE(sw::all_reduce_(column, group).is_same(column));
  EXPECT_SAME(x.select(1, 0), values({1, 3}) * (size * (size + 1) / 2));
  EXPECT_SAME(x.select(1, 1), values({2, 4}) * (rank + 1));
}

TEST_P(Collectives, AutogradSeesAnInPlaceChange) {
  const Tensor weight = values({1, 2}).requires_grad_();
  const Tensor x = values({3, 4});
  const Tensor product = (weight * x).sum();
  sw::all_reduce_(x, group);
  EXPECT_THAT(error_of<c10::Error>([&] { product.backward(); }), Mentions("inplace operation"));
}

TEST_P(Collectives, ExpandedAndLazyViewsAreReadByValue) {
  const auto all = inputs({3, 1});
  EXPECT_CLOSE(sw::all_reduce(all[rank].expand({3, 4}), group), sum_of(all).expand({3, 4}));
  EXPECT_CLOSE(sw::all_reduce(all[rank]._neg_view(), group), -sum_of(all));
  const auto complex = for_ranks([&](int r) { return torch::complex(all[r], all[r] + 1).conj(); });
  EXPECT_SAME(sw::all_gather(complex[rank], 0, group), torch::cat(complex));
}

TEST_P(Collectives, ScalarsAreSummedButNotSplit) {
  const Tensor x = values(rank + 1);
  EXPECT_SAME(sw::all_reduce(x, group), values(size * (size + 1) / 2));
  EXPECT_SAME(sw::broadcast_(x.clone(), size - 1, group), values(size));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::reduce_scatter(x, 0, group); }), Mentions("0-dim"));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::all_gather(x, 0, group); }), Mentions("0-dim"));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::split_to(x, 0, group); }), Mentions("0-dim"));
}

TEST_P(Collectives, UnevenBatchesJoinInRankOrderWithKnownOffsets) {
  const std::vector<int64_t> batches = {1, 3, 2, 0};
  const auto all = for_ranks([&](int r) { return random_tensor({batches[r], 4}, r); });
  EXPECT_SAME(sw::all_gather(all[rank], 0, group), torch::cat(all));
  const auto partition = sw::Partition::of(all[rank], 0, group);
  EXPECT_EQ(partition.offset(rank), (std::vector<int64_t>{0, 1, 4, 6}[rank]));
  EXPECT_SAME(sw::all_gather(all[rank], -2, group, partition), torch::cat(all));
}

TEST_P(Collectives, AllGatherListTakesAnyShapes) {
  const std::vector<std::vector<int64_t>> shapes = {{2, 3}, {}, {0, 5, 1}, {7}};
  const auto all = for_ranks([&](int r) { return random_tensor(shapes[r], r); });
  const auto now = sw::all_gather_list(all[rank], group);
  const auto later = sw::all_gather_list_async(all[rank], group).wait();
  ASSERT_EQ(now.size(), all.size());
  for (int r = 0; r < size; ++r) {
    EXPECT_SAME(now[r], all[r]);
    EXPECT_SAME(later.at(r), all[r]);
  }
}

TEST_P(Collectives, RootsAreRanksWithinTheGroup) {
  const auto all = inputs({3, 5});
  for (int root = 0; root < size; ++root) {
    const Tensor strided = all[rank].t().clone(at::MemoryFormat::Contiguous).t();
    sw::broadcast_(strided, root, group);
    EXPECT_SAME(strided, all[root]);
    EXPECT_SAME(sw::scatter(rank == root ? all[root] : Tensor(), 1, root, group),
                all[root].tensor_split(size, 1)[rank]);
    const Tensor reduced = sw::reduce(all[rank], root, group);
    const Tensor gathered = sw::gather(all[rank], 1, root, group);
    EXPECT_EQ(reduced.defined(), rank == root);
    EXPECT_EQ(gathered.defined(), rank == root);
    if (rank != root) continue;
    EXPECT_CLOSE(reduced, sum_of(all));
    EXPECT_SAME(gathered, torch::cat(all, 1));
  }
}

TEST_P(Collectives, AllToAllAlongOneDimension) {
  const auto all = for_ranks([&](int r) { return random_tensor({5 + 2 * r, 3}, r); });
  const auto parts = for_ranks([&](int r) { return all[r].tensor_split(size)[rank]; });
  EXPECT_SAME(sw::all_to_all(all[rank], 0, 0, group), torch::cat(parts));
}

// Shapes with empty dimensions, partitions with empty runs, and strides that differ by rank.
TEST_P(Collectives, SeededShapesAndPartitions) {
  std::mt19937 random(7);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const auto cut = [&](int64_t length) {
    std::vector<int64_t> sizes(size);
    const int64_t owners = 1 + below(size);
    const int64_t first = below(size);
    for (int64_t i = 0; i < length; ++i) ++sizes[(first + below(owners)) % size];
    return sw::Partition::from_sizes(sizes);
  };
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<int64_t> shape(2 + below(3));
    for (int64_t& length : shape) length = below(7);
    const auto dims = std::ssize(shape);
    const int64_t dim = below(dims);
    const int64_t other = (dim + 1 + below(dims - 1)) % dims;
    const auto along = cut(shape[dim]);
    const auto across = cut(shape[other]);
    const int root = static_cast<int>(below(size));
    SCOPED_TRACE(c10::str(at::IntArrayRef(shape), " dim ", dim, along, " and ", other, across));

    const auto all = inputs(shape, trial);
    const Tensor x = (rank + trial) % 2 == 0 ? all[rank] : all[rank].mT().contiguous().mT();
    const auto part = [&](const Tensor& whole) { return whole.split(along.sizes(), dim)[rank]; };
    EXPECT_CLOSE(sw::all_reduce(x, group), sum_of(all));
    EXPECT_CLOSE(sw::reduce_scatter(x, dim - dims, group, along), part(sum_of(all)));
    EXPECT_CLOSE(sw::reduce_scatter(x, dim, group), sum_of(all).tensor_split(size, dim)[rank]);
    EXPECT_SAME(sw::all_gather(part(all[0]), dim, group), all[0]);
    EXPECT_SAME(sw::scatter(x, dim, root, group, along), part(all[root]));
    EXPECT_SAME(sw::all_to_all(part(all[0]), other, dim, group, across),
                all[0].split(across.sizes(), other)[rank]);
    const Tensor gathered = sw::gather(part(all[0]), dim, root, group, along);
    EXPECT_TRUE(rank != root || is_close(gathered, all[0], 0));
  }
}

TEST_P(Collectives, TensorsLargerThanTheBuffers) {
  const auto all = inputs({3, 211, 401});
  const Tensor& x = all[rank];
  const Tensor sum = sw::all_reduce(x, group);
  EXPECT_CLOSE(sum, sum_of(all));
  EXPECT_SAME(sw::broadcast_(sum.clone(), 0, group), sum);  // the same bits on every rank
  EXPECT_SAME(sw::all_reduce_(x.clone(), group, sw::ReduceOp::Max), torch::stack(all).amax(0));
  for (int64_t dim = 0; dim < 3; ++dim) {
    EXPECT_SAME(sw::all_gather(all[0].tensor_split(size, dim)[rank], dim, group), all[0]);
    EXPECT_CLOSE(sw::reduce_scatter(x, dim, group, sw::ReduceOp::Mean),
                 (sum / size).tensor_split(size, dim)[rank]);
    EXPECT_SAME(sw::all_to_all(all[0].tensor_split(size, dim)[rank], (dim + 1) % 3, dim, group),
                all[0].tensor_split(size, (dim + 1) % 3)[rank]);
  }
  EXPECT_SAME(sw::scatter(x, 2, size - 1, group), all.back().tensor_split(size, 2)[rank]);
}

TEST_P(Collectives, LongEvenRowsOfAnInnerDimension) {
  const auto all = inputs({300, int64_t{80} * size});
  EXPECT_SAME(sw::all_gather(all[0].chunk(size, 1)[rank], 1, group), all[0]);
  EXPECT_CLOSE(sw::reduce_scatter(all[rank], 1, group), sum_of(all).chunk(size, 1)[rank]);
}

TEST_P(Collectives, ChannelsLastStaysChannelsLast) {
  for (const auto format : {at::MemoryFormat::ChannelsLast, at::MemoryFormat::ChannelsLast3d}) {
    std::vector<int64_t> shape = {2, 9, 3, 8};
    if (format == at::MemoryFormat::ChannelsLast3d) shape.push_back(2);
    const Tensor whole = random_tensor(shape, 3);
    const Tensor x = whole.contiguous(format);
    const auto check = [&](const Tensor& result, const Tensor& expected) {
      EXPECT_TRUE(result.is_contiguous(format));
      EXPECT_CLOSE(result, expected);
    };
    check(sw::all_reduce(x, group), whole * size);
    check(sw::all_reduce_(x.clone(), group), whole * size);
    check(sw::all_gather_list(x, group).back(), whole);
    for (int64_t dim = 0; dim < 4; ++dim) {  // some ranks get nothing of dims 0 and 2
      const Tensor part = sw::split_to(x, dim, group);
      check(part, whole.tensor_split(size, dim)[rank]);
      check(sw::gather_from(part, dim, group), whole);
      check(sw::reduce_scatter(x, dim, group), part * size);
      check(sw::scatter(x, dim, 0, group), part);
      check(sw::all_to_all(part, (dim + 1) % 4, dim, group),
            whole.tensor_split(size, (dim + 1) % 4)[rank]);
    }
  }
}

TEST_P(Collectives, ObjectsAreGathered) {
  c10::Dict<std::string, Tensor> dict;
  dict.insert("x", torch::arange(rank + 1));
  const auto all =
      sw::all_gather_object(c10::ivalue::Tuple::create(std::string(rank, 'a'), rank, dict), group);
  ASSERT_EQ(std::ssize(all), size);
  for (int r = 0; r < size; ++r) {
    const auto& items = all[r].toTupleRef().elements();
    EXPECT_EQ(items[0].toStringRef(), std::string(r, 'a'));
    EXPECT_EQ(items[1].toInt(), r);
    EXPECT_SAME(items[2].toGenericDict().at("x").toTensor(), torch::arange(r + 1));
  }
}

TEST_P(Collectives, ReduceDictGivesMeansInEachDtype) {
  const auto all = inputs({2, 2});
  const auto means = sw::reduce_dict({{"loss", values(rank).to(torch::kFloat).requires_grad_()},
                                      {"matrix", all[rank].t()},
                                      {"count", torch::tensor(rank)}},
                                     group);
  const double middle = (size - 1) / 2.0;
  EXPECT_SAME(means.at("loss"), values(middle).to(torch::kFloat));
  EXPECT_FALSE(means.at("loss").requires_grad());
  EXPECT_CLOSE(means.at("matrix"), sum_of(all).t() / size);
  EXPECT_SAME(means.at("count"), values(middle));
  EXPECT_TRUE(sw::reduce_dict({}, group).empty());
}

TEST_P(Collectives, WorkInInferenceMode) {
  const c10::InferenceMode inference;
  const Tensor x = values({1, 2});
  sw::all_reduce_(x, group);
  sw::all_reduce_async_(x, group).wait();
  EXPECT_SAME(sw::all_gather(x, 0, group), values({1, 2}).repeat(size) * size * size);
}

}  // namespace
