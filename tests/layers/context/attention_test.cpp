#include "support/draws.h"

namespace {

using ContextAttention = OnEachGroup;
ON_EACH(ContextAttention);
using ContextAttentionWithPeers = OnEachGroup;
WITH_PEERS(ContextAttentionWithPeers);

/// From the definition, with the whole matrix of scores.
Tensor plain_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const sw::AttentionOptions& options) {
  const auto for_each_query_head = [&](const Tensor& x) {
    return x.unsqueeze(2).expand({-1, -1, q.size(1) / x.size(1), -1, -1}).flatten(1, 2);
  };
  Tensor scores = q.matmul(for_each_query_head(k).mT()) *
                  options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  Tensor seen = torch::ones({q.size(2), q.size(2)}, q.options().dtype(torch::kBool));
  if (options.causal) seen = seen.tril();
  if (options.window > 0) seen = seen.triu(1 - options.window);
  return scores.masked_fill(~seen, -INFINITY).softmax(3).matmul(for_each_query_head(v));
}

/// Compares the output and the three gradients, from `whole` q, k and v in float64.
void expect_stock_attention(std::vector<Tensor> whole, const sw::Split& tokens,
                            const sw::AttentionOptions& options,
                            torch::Dtype dtype = torch::kDouble, double tolerance = 1e-10) {
  std::vector<Tensor> own;
  for (Tensor& x : whole) {
    // The last dimension does not have the stride 1, which ATen's kernel needs.
    own.push_back(sw::local_part(x, {tokens}).to(dtype).mT().contiguous().mT().requires_grad_());
    x = x.to(dtype).to(torch::kDouble).detach().requires_grad_();
  }
  const Tensor expected = plain_attention(whole[0], whole[1], whole[2], options);
  const Tensor upstream = random_tensor(expected.sizes(), 9).to(dtype);
  expected.backward(upstream.to(torch::kDouble));
  const Tensor out = sw::context_parallel_attention(own[0], own[1], own[2], tokens, options);
  out.backward(sw::local_part(upstream, {tokens}).mT().contiguous().mT());
  EXPECT_EQ(out.dtype(), dtype);
  EXPECT_CLOSE(out.to(torch::kDouble), sw::local_part(expected, {tokens}), tolerance);
  for (size_t i = 0; i < own.size(); ++i) {
    EXPECT_CLOSE(own[i].grad().to(torch::kDouble), sw::local_part(whole[i].grad(), {tokens}),
                 tolerance)
        << "qkv"[i];
  }
}

TEST_P(ContextAttention, EqualsOneProcessForAnyShapesAndOptions) {
  Draws draw(size);
  for (int round = 0; round < 40; ++round) {
    const int64_t batch = draw.between(round % 8 == 7 ? 0 : 1, 2);
    const int64_t length = draw.between(0, draw.coin() ? 4 : 23);
    const int64_t keys = draw.between(1, 3), queries = keys * draw.between(1, 3);
    const int64_t width = draw.between(1, 5), value_width = round % 4 == 3 ? width + 2 : width;
    sw::AttentionOptions options{.causal = draw.between(0, 3) > 0};
    if (draw.coin()) options.scale = 0.9;
    if (options.causal && draw.coin()) options.window = draw.between(1, 12);
    const sw::Split tokens = draw.between(0, 2) > 0
                                 ? sw::context_split(length, 2, group)
                                 : sw::Split{2, draw.partition(length, size), group};
    SCOPED_TRACE(c10::str("round ", round, ": tokens ", tokens.partition, ", causal ",
                          options.causal, ", window ", options.window));
    const std::vector whole = {random_tensor({batch, queries, length, width}, 1),
                               random_tensor({batch, keys, length, width}, 2),
                               random_tensor({batch, keys, length, value_width}, 3)};
    expect_stock_attention(whole, tokens, options);
    expect_stock_attention(whole, tokens, options, torch::kFloat, 2e-5);
  }
}

TEST(ContextAttentionAtScale, FloatsAndSixteenBitsAreRightOverManyBlocks) {
  const sw::Split tokens = sw::context_split(601, 2, world());
  const std::vector whole = {random_tensor({1, 2, 601, 64}, 1), random_tensor({1, 1, 601, 64}, 2),
                             random_tensor({1, 1, 601, 64}, 3)};
  expect_stock_attention(whole, tokens, {}, torch::kFloat, 2e-5);
  expect_stock_attention(whole, tokens, {.window = 40}, torch::kFloat, 2e-5);
  expect_stock_attention(whole, tokens, {}, torch::kBFloat16, 0.06);
}

TEST(ContextAttentionAtScale, LargeKeysAreGatheredSomeHeadsAtATimeAndAreNotKept) {
  const sw::Split tokens = sw::context_split(9, 2, world());
  const Tensor keys = random_tensor({1, 3, 9, 90'000}, 2);
  const Tensor queries = torch::cat({keys.roll(2, 3), keys.roll(3, 3)}, 1);
  expect_stock_attention({queries, keys, keys.roll(1, 3)}, tokens, {});

  const Tensor own = sw::local_part(keys, {tokens}).requires_grad_();
  const auto bytes_of = [](const auto& work) {
    const int64_t before = world().counters().bytes;
    work();
    return world().counters().bytes - before;
  };
  Tensor out;
  const int64_t gathered = world().size() > 1 ? 2 * static_cast<int64_t>(own.nbytes()) : 0;
  EXPECT_EQ(bytes_of([&] { out = sw::context_parallel_attention(own, own, own, tokens); }),
            gathered);
  const int64_t scattered = world().size() > 1 ? 2 * static_cast<int64_t>(keys.nbytes()) : 0;
  EXPECT_EQ(bytes_of([&] { out.sum().backward(); }), gathered + scattered);
}

TEST_P(ContextAttention, EqualScoresGiveRunningMeans) {
  const sw::Split tokens = sw::context_split(5, 2, group);
  const auto own = [&](const Tensor& x) { return sw::local_part(x.view({1, 1, 5, 1}), {tokens}); };
  const Tensor v = own(values({1, 2, 3, 4, 5})).requires_grad_();
  const Tensor out = sw::context_parallel_attention(v.detach() * 0, v.detach() * 0, v, tokens);
  out.sum().backward();
  EXPECT_CLOSE(out, own(values({1.0, 1.5, 2.0, 2.5, 3.0})));
  EXPECT_CLOSE(v.grad(), own(values({137, 77, 47, 27, 12}) / 60));
}

TEST_P(ContextAttention, HiddenKeysLoseToAnyRealScore) {
  const sw::Split tokens = sw::context_split(3, 2, group);
  const auto own = [&](const Tensor& x) {
    return sw::local_part(x.view({1, 1, 3, 1}).to(torch::kFloat), {tokens});
  };
  const Tensor q = own(values({0, -1000, -1000})), k = own(values({100, 100, 100}));
  EXPECT_CLOSE(sw::context_parallel_attention(q, k, own(values({6, 2, 4})), tokens, {.window = 2}),
               own(values({6, 4, 3})), 1e-6);
}

TEST_P(ContextAttention, StripesGiveEachRankTheSameWork) {
  for (int64_t length = 0; length < 70; length += 3) {
    const sw::Split tokens = sw::context_split(length, 0, group);
    const Tensor all = torch::arange(length, doubles());
    const Tensor positions = sw::local_part(all, {tokens});
    EXPECT_SAME(sw::whole_tensor(positions, {tokens}), all);
    const Tensor work = sw::all_gather((positions + 1).sum().view({1}), 0, group);
    const auto spread = (work.max() - work.min()).item<int64_t>();
    EXPECT_LE(spread, length % (2 * size) == 0 ? 0 : length) << length;
  }
  if (size != 2) return;
  const auto own = [&](const Tensor& x) {
    return sw::local_part(x, {sw::context_split(8, 0, group)});
  };
  EXPECT_SAME(own(torch::arange(8, doubles())),
              rank == 0 ? values({0, 1, 6, 7}) : values({2, 3, 4, 5}));
  EXPECT_SAME(own(values({1, 2, 3, 4, 5, 6, 7, -100})),
              rank == 0 ? values({1, 2, 7, -100}) : values({3, 4, 5, 6}));
}

TEST_P(ContextAttention, BadArgumentsAreNamed) {
  const sw::Split tokens = sw::context_split(2 * size, 1, group);
  const Tensor x = random_tensor({1, 4, 2, 3}, 1).requires_grad_();
  const auto refusal = [&](const Tensor& q, const Tensor& k, const sw::AttentionOptions& options) {
    return error_of<sw::Error>([&] { sw::context_parallel_attention(q, k, k, tokens, options); });
  };
  EXPECT_THAT(refusal(x, x.slice(1, 1), {}), Mentions("4 query heads", "3 key heads"));
  EXPECT_THAT(refusal(x[0], x[0], {}), Mentions("[batch, heads"));
  EXPECT_THAT(refusal(x, x.to(torch::kFloat), {}), Mentions("one floating dtype"));
  EXPECT_THAT(refusal(x.slice(2, 1), x.slice(2, 1), {}), Mentions("a length of 2", "has 1"));
  EXPECT_THAT(refusal(x, x, {.causal = false, .window = 2}), Mentions("window is 2"));
  EXPECT_THAT(refusal(x, x, {.scale = 0}), Mentions("scale is 0"));
  const Tensor out = sw::context_parallel_attention(x, x, x, tokens, {.window = 1});
  EXPECT_THAT(
      error_of<std::exception>([&] { torch::autograd::grad({out.sum()}, {x}, {}, true, true); }),
      Mentions("no second derivative"));
}

TEST_P(ContextAttentionWithPeers, RanksThatDisagreeGetAnError) {
  const sw::Split tokens = sw::context_split(2 * size, 2, group);
  const Tensor x = random_tensor({1, 2, 2, 3}, 1);
  const auto mismatch = [&](const Tensor& q, const sw::AttentionOptions& options) {
    return error_of<sw::MismatchError>(
        [&] { sw::context_parallel_attention(q, x, x, tokens, options); });
  };
  EXPECT_THAT(mismatch(x, {.causal = rank == 0}), Mentions("causal"));
  EXPECT_THAT(mismatch(x.clone().requires_grad_(rank == 0), {}), Mentions("no gradient"));
  EXPECT_THAT(mismatch(rank == 0 ? x[0] : x, {}), Mentions("[batch, heads"));
}

}  // namespace
