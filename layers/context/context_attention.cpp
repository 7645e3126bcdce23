// Each rank keeps its queries. The ranks all-gather the keys and values of a few heads at a time,
// and drop them after use. Backward gathers them again, and reduce-scatters their gradients.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <numeric>

#include "layers/context/local_attention.h"
#include "layers/future.h"
#include "layers/linear/autocast.h"
#include "layers/needs_grad.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kAttentionName = "context_parallel_attention";
/// The ranks wait for each other at each gather, and a smaller one would save little memory.
constexpr int64_t kMinGatheredValues = int64_t{3} << 20;

void check_attention_arguments(const Qkv& x, const Split& tokens, const AttentionOptions& options) {
  const auto& [q, k, v] = x;
  for (const Tensor& one : {q, k, v}) {
    check_tensor(one);
    require(one.dim() == 4, "got the shape ", one.sizes(),
            "; give q, k and v as [batch, heads, this rank's tokens, width]");
    require(one.is_floating_point() && one.dtype() == q.dtype() && one.device() == q.device(),
            "give q, k and v one floating dtype and one device");
  }
  require(k.size(0) == q.size(0) && k.size(2) == q.size(2) && k.size(3) == q.size(3) &&
              v.sizes().slice(0, 3) == k.sizes().slice(0, 3),
          "q is ", q.sizes(), ", k is ", k.sizes(), " and v is ", v.sizes(),
          "; only the heads of q and the width of v may differ from those of k");
  require(k.size(1) == 0 ? q.size(1) == 0 : q.size(1) >= k.size(1) && q.size(1) % k.size(1) == 0,
          "the ", q.size(1), " query heads are not a multiple of the ", k.size(1), " key heads");
  require(q.size(3) > 0, "the heads of q have the width 0");
  require(options.window == 0 || (options.window > 0 && options.causal), "the window is ",
          options.window, "; give 0 for none, or a length for causal attention");
  const double scale = options.scale.value_or(1);
  require(scale > 0 && std::isfinite(scale), "the scale is ", scale, "; give a number above 0");
  Split along_tokens = tokens;
  along_tokens.dim = 2;
  try {
    checked_placement({along_tokens}, q.sizes(), "q");
  } catch (const ConfigError& error) {
    throw InvalidArgument(error.what());
  }
}

/// Compares the ranks' arguments. Returns the most threads that any of them has.
int64_t agree_on_attention(const Qkv& x, const Split& tokens, const AttentionOptions& options) {
  const bool learns = needs_grad(x.q) || needs_grad(x.k) || needs_grad(x.v);
  return tokens.group.communicator().run(kAttentionName, 0, [&](CallContext& call) {
    check_attention_arguments(x, tokens, options);
    describe_shard(call, x.q, 2);
    describe_partition(call, tokens.partition);

    call.signature.contents = concat(
        x.k.size(1), " key heads", options.causal ? ", causal" : "", ", window ", options.window,
        options.scale ? concat(", scale ", *options.scale) : "", learns ? "" : ", no gradient",
        tokens.segment_partitions.empty() ? "" : ", stripes " + join(tokens.segment_partitions));
    return std::ranges::max(gather_number(call, at::get_num_threads()));
  });
}

/// How many key heads are gathered at once. The CPU's backward gives each thread whole heads.
int64_t heads_in_a_gather(const Qkv& x, int64_t length, int64_t threads) {
  const int64_t heads = x.k.size(1);
  const int64_t batch = x.k.size(0);
  const int64_t values = batch * length * (x.k.size(3) + x.v.size(3));
  if (!x.q.is_cpu() || values == 0) return std::max<int64_t>(heads, 1);
  const int64_t least = (kMinGatheredValues + values - 1) / values;
  const int64_t busy = threads / std::gcd(threads, batch);  // heads that occupy all threads alike
  return (least + busy - 1) / busy * busy;
}

Tensor with_unit_stride(const Tensor& x) {
  return x.stride(3) == 1 && !x._is_zerotensor() ? x : x.clone(at::MemoryFormat::Contiguous);
}

/// With the tokens before the heads in memory, as the projections around attention have them.
Tensor new_heads(at::IntArrayRef shape, const at::TensorOptions& options) {
  return at::empty_permuted(shape, {0, 2, 1, 3}, options);
}

struct AttentionCall : torch::CustomClassHolder {
  AttentionCall(const Qkv& own, Split split, const AttentionOptions& options, int64_t threads)
      : tokens(std::move(split)),
        local(own, tokens, options),
        step(heads_in_a_gather(own, tokens.partition.total(), threads)) {}

  /// Calls `work(whole, query_heads, key_heads)` for some heads at a time. `whole` has their own
  /// queries, and all their keys and values. The other two take those heads from a tensor.
  template <typename Work>
  void for_some_heads(const Qkv& own, const Work& work) const {
    const int64_t heads = own.k.size(1);
    const bool overlaps = tokens.group.communicator().overlaps();
    const auto gather = [&](int64_t first) {
      const Tensor both =
          at::cat({own.k.slice(1, first, first + step), own.v.slice(1, first, first + step)}, 3);
      return overlaps ? when_done(all_gather_async(both, 2, tokens.group, tokens.partition))
                      : ready(all_gather(both, 2, tokens.group, tokens.partition));
    };
    Future next;
    for (int64_t first = 0; first < heads; first += step) {
      const Tensor both =
          with_unit_stride(unfuse((next ? std::exchange(next, {}) : gather(first))(), 2, tokens));
      if (overlaps && first + step < heads) next = gather(first + step);
      const auto taker = [&](int64_t each) {
        return
            [=, this](const Tensor& x) { return x.slice(1, first * each, (first + step) * each); };
      };
      const auto query_heads = taker(own.q.size(1) / heads);
      const auto parts = both.split_with_sizes({own.k.size(3), own.v.size(3)}, 3);
      work(Qkv{query_heads(own.q), parts[0], parts[1]}, query_heads, taker(1));
    }
  }

  Split tokens;
  LocalAttention local;
  int64_t step;
  std::string caller = CallScope::current();
};

struct ContextAttention : torch::autograd::Function<ContextAttention> {
  static Tensor forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                        const c10::intrusive_ptr<AttentionCall>& call) {
    const Tensor out = new_heads({q.size(0), q.size(1), q.size(2), v.size(3)}, q.options());
    const Tensor logsumexp =
        at::empty(q.sizes().slice(0, 3), q.options().dtype(at::toOpMathType(q.scalar_type())));
    call->for_some_heads({q, k, v}, [&](const Qkv& whole, const auto& query_heads, const auto&) {
      call->local.forward(whole, query_heads(out), query_heads(logsumexp));
    });
    context->save_for_backward({q, k, v, out, logsumexp});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto held = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const AttentionCall&>(*held);
    const CallScope forward(call.caller);
    const CallScope backward("backward");
    const Split& tokens = call.tokens;
    if (c10::GradMode::is_enabled()) {
      tokens.group.communicator().fail_call(kAttentionName, "it has no second derivative");
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const Qkv own{saved[0], saved[1], saved[2]};
    const Tensor out_grad = with_unit_stride(gradients[0]);
    const auto options = own.q.options();
    const Qkv grads{new_heads(own.q.sizes(), options), new_heads(own.k.sizes(), options),
                    new_heads(own.v.sizes(), options)};
    const int64_t width = own.k.size(3);
    call.for_some_heads(own, [&](const Qkv& whole, const auto& query_heads, const auto& key_heads) {
      const auto wide = saved[4].options();
      const Tensor dq = at::zeros(whole.q.sizes(), wide);
      const Tensor both = at::zeros(with_length(whole.k.sizes(), 3, width + own.v.size(3)), wide);
      call.local.backward(whole, query_heads(saved[3]), query_heads(saved[4]),
                          query_heads(out_grad),
                          {dq, both.slice(3, 0, width), both.slice(3, width)});
      const Tensor mine = reduce_scatter(fuse(both, 2, tokens), 2, tokens.group, tokens.partition);
      query_heads(grads.q).copy_(dq);
      key_heads(grads.k).copy_(mine.slice(3, 0, width));
      key_heads(grads.v).copy_(mine.slice(3, width));
    });
    return {grads.q, grads.k, grads.v, Tensor()};
  }
};

}  // namespace
}  // namespace detail

at::Tensor context_parallel_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                      const Split& tokens, const AttentionOptions& options) {
  const detail::Qkv x{detail::autocast(q), detail::autocast(k), detail::autocast(v)};
  const detail::TraceSpan span(detail::kAttentionName, tokens.group.name(), detail::value_bytes(q));
  const int64_t threads = detail::agree_on_attention(x, tokens, options);
  const detail::CallScope caller(detail::kAttentionName);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool has_window = options.window > 0 && options.window < tokens.partition.total();
  if (tokens.group.size() == 1 && !has_window && q.numel() > 0 &&
      detail::attention_kernels_for(x.q) == nullptr) {
    return at::scaled_dot_product_attention(x.q, x.k, x.v, std::nullopt, 0, options.causal,
                                            options.scale, /*enable_gqa=*/k.size(1) < q.size(1));
  }
  return detail::ContextAttention::apply(
      detail::with_unit_stride(x.q), x.k, x.v,
      c10::make_intrusive<detail::AttentionCall>(x, tokens, options, threads));
}

}  // namespace shardwise
