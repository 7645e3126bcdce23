#include "support/ranks.h"

namespace {

using Forward = std::function<Tensor(const Tensor&)>;

class Primitives : public OnEachGroup {
 protected:
  /// Checks the value, the gradient for `upstream`, and that neither is changed on the way.
  static void check(const Forward& forward, const Tensor& input, const Tensor& expected,
                    const Tensor& upstream, const Tensor& expected_gradient) {
    const Tensor x = input.clone().requires_grad_();
    const Tensor y = forward(x);
    EXPECT_CLOSE(y, expected);
    const Tensor strided = upstream.mT().clone(at::MemoryFormat::Contiguous).mT();
    y.backward(strided);
    EXPECT_CLOSE(x.grad(), expected_gradient);
    EXPECT_SAME(x, input);
    EXPECT_SAME(strided, upstream);
  }

  Tensor part(const Tensor& whole, int64_t dim) const {
    return whole.tensor_split(size, dim)[rank];
  }
  static Tensor sum(const std::vector<Tensor>& all) { return torch::stack(all).sum(0); }

  const Tensor whole = random_tensor({5, 10}, 1);
  const Tensor upstream = random_tensor({5, 10}, 2);
  const std::vector<Tensor> partials = inputs({5, 10}, 3);
  const std::vector<Tensor> upstreams = inputs({5, 10}, 4);
};
ON_EACH(Primitives);

TEST_P(Primitives, CopyAndSums) {
  check([&](auto& x) { return sw::copy_to(x, group); }, whole, whole, upstreams[rank],
        sum(upstreams));
  check([&](auto& x) { return sw::reduce_from(x, group); }, partials[rank], sum(partials), upstream,
        upstream);
  check([&](auto& x) { return sw::all_reduce_with_grad(x, group); }, partials[rank], sum(partials),
        upstreams[rank], sum(upstreams));
}

TEST_P(Primitives, SplitsAndGathers) {
  for (const int64_t dim : {0, 1, -1}) {
    check([&](auto& x) { return sw::split_to(x, dim, group); }, whole, part(whole, dim),
          part(upstream, dim), upstream);
    check([&](auto& x) { return sw::gather_from(x, dim, group); }, part(whole, dim), whole,
          upstream, part(upstream, dim));
    check([&](auto& x) { return sw::all_gather_with_grad(x, dim, group); }, part(whole, dim), whole,
          upstreams[rank], part(sum(upstreams), dim));
    check([&](auto& x) { return sw::reduce_scatter_with_grad(x, dim, group); }, partials[rank],
          part(sum(partials), dim), part(upstream, dim), upstream);
  }
}

TEST_P(Primitives, AllToAll) {
  check([&](auto& x) { return sw::all_to_all_with_grad(x, 0, 1, group); }, part(whole, 1),
        part(whole, 0), part(upstream, 0), part(upstream, 1));
  // Along one dimension values only change places, so sending y back as the gradient restores x.
  const Tensor uneven = random_tensor({3 + 2 * rank, 2}, rank);
  const Tensor moved = sw::all_to_all(uneven, 0, 0, group);
  check([&](auto& x) { return sw::all_to_all_with_grad(x, 0, 0, group); }, uneven, moved, moved,
        uneven);
}

TEST_P(Primitives, SplitThenGatherRestoresAnyLength) {
  for (const int64_t rows : {5, 1, 0}) {
    const Tensor input = whole.narrow(0, 0, rows);
    const Tensor gradient = upstream.narrow(0, 0, rows);
    check([&](auto& x) { return sw::gather_from(sw::split_to(x, 0, group), 0, group); }, input,
          input, gradient, gradient);
  }
}

TEST_P(Primitives, AnEmptyShardGetsAnEmptyGradient) {
  std::vector<int64_t> rows = {2, 0, 1, 0};
  rows.resize(size);
  const auto partition = sw::Partition::from_sizes(rows);
  const Tensor joined = random_tensor({partition.total(), 4}, 5);
  const Tensor gradient = random_tensor({partition.total(), 4}, 6);
  const Tensor mine = joined.split(rows)[rank];
  const Tensor my_gradient = gradient.split(rows)[rank];
  check([&](auto& x) { return sw::gather_from(x, 0, group); }, mine, joined, gradient, my_gradient);
  check([&](auto& x) { return sw::split_to(x, 0, group, partition); }, joined, mine, my_gradient,
        gradient);
  check([&](auto& x) { return sw::all_gather_with_grad(x, 0, group, partition); }, mine, joined,
        gradient, my_gradient * size);
}

TEST_P(Primitives, AveragedGatherGradientIsTheOneProcessGradient) {
  const Tensor weight = values({1}).requires_grad_();
  sw::all_gather_with_grad(weight * (rank + 1), 0, group).sum().square().backward();
  const int total = size * (size + 1) / 2;  // two ranks: 3, and the gradient is 18
  EXPECT_CLOSE(sw::all_reduce(weight.grad(), group, sw::ReduceOp::Mean),
               values({2 * total * total}));
}

TEST_P(Primitives, SecondDerivatives) {
  const auto second = [&](const sw::Group& over) {
    const Tensor x = whole.clone().requires_grad_();
    const Tensor rows = sw::all_to_all_with_grad(sw::split_to(x, 1, over).sin(), 0, 1, over);
    const Tensor statistic = sw::all_reduce_with_grad(rows.square().sum(), over) / 50;
    const Tensor scaled = rows * statistic * sw::copy_to(x[0], over);
    const Tensor mixed = sw::all_gather_with_grad(scaled, 0, over).tanh() / over.size();
    const Tensor columns = sw::reduce_scatter_with_grad(mixed, 1, over);
    const Tensor loss = (sw::gather_from(columns, 1, over) * upstream).square().sum() +
                        sw::reduce_from(columns.pow(3).sum(), over);
    const Tensor first = torch::autograd::grad({loss}, {x}, {}, true, true)[0];
    return torch::stack({first, torch::autograd::grad({first.square().sum()}, {x})[0]});
  };
  EXPECT_CLOSE(second(group), second(sw::Group()));
}

}  // namespace
