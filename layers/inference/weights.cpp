// The steps that read a Linear's or an Embedding's weight.

#include <ATen/Functions.h>

#include "layers/inference/step.h"
#include "layers/linear/cpu_matmul.h"
#include "layers/linear/matmul.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/layers/inference.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::inference {
namespace {

using at::Tensor;

/// Whether two matrices of one dtype lie in the same stretch of memory.
bool overlap(const Tensor& a, const Tensor& b) {
  const auto starts_before_end = [](const Tensor& one, const Tensor& other) {
    return one.storage_offset() <= other.storage_offset() + (other.size(0) - 1) * other.stride(0) +
                                       (other.size(1) - 1) * other.stride(1);
  };
  return a.is_alias_of(b) && a.numel() > 0 && b.numel() > 0 && starts_before_end(a, b) &&
         starts_before_end(b, a);
}

/// What rows are multiplied by. The last two may be undefined.
struct Factors {
  const Tensor& weight;
  const Tensor& scales;
  const Tensor& bias;
};

/// Does nothing, and returns false, if a library has the faster code for this product.
bool multiply_with_kernels(const Tensor& out, const Tensor& x, const Factors& factors) {
  const Tensor& weight = factors.weight;
  const Tensor& scales = factors.scales;
  const Tensor& bias = factors.bias;
  const bool has_codes = scales.defined() && scales.scalar_type() == at::kFloat &&
                         scales.numel() == weight.size(0) && weight.scalar_type() == at::kChar;
  if (!(has_codes || (detail::has_kernel_dtype(weight) && !scales.defined())) ||
      !detail::is_plain_cpu_tensor(weight) || !weight.is_contiguous() ||
      !detail::is_absent_or_array(bias) || !detail::is_absent_or_array(scales))
    return false;
  const auto view = [](const Tensor& values, int64_t stride) {
    return detail::MatrixView{detail::kernel_bytes(values),
                              detail::element_of(values.scalar_type()), stride, 1};
  };
  const detail::MatmulProblem problem{
      .m = x.size(0),
      .n = weight.size(0),
      .k = weight.size(1),
      .a = view(x, x.stride(0)),
      .b = view(weight, weight.size(1)).transposed(),
      .c = view(out, out.size(1)),
      .bias = bias.defined() ? view(bias, 0) : detail::MatrixView(),
      .scales = has_codes ? scales.const_data_ptr<float>() : nullptr};
  const detail::MatmulRoute route = detail::chosen_kernels().route(problem);
  if (route != detail::MatmulRoute::FewRows && route != detail::MatmulRoute::Packed) return false;
  detail::run_matmul_kernel(problem, route);
  return true;
}

void multiply_with_libraries(const Tensor& out, const Tensor& x, const Factors& factors) {
  const auto& [weight, scales, bias] = factors;
  if (weight.dtype() == x.dtype()) return detail::forward_matmul_out(out, x, weight, bias);
  // A GPU rounds the rows to a 16-bit weight's dtype, which is far faster than widening the weight.
  const bool rounds = !x.is_cpu() && weight.element_size() == 2 && x.scalar_type() == at::kFloat;
  detail::forward_matmul_out(out, rounds ? x.to(weight.scalar_type()) : x,
                             rounds ? weight : weight.to(x.scalar_type()), {});
  if (scales.defined()) out.mul_(scales);
  if (bias.defined()) out.add_(bias);
}

void add_adapters(const Tensor& out, const Tensor& x, const LinearBase& layer) {
  const Tensor low_rank = x.mm(layer.lora_a.detach().to(x.dtype()).t());
  const Tensor lora_b = layer.lora_b.detach().to(x.dtype());
  int64_t column = 0;
  for (const LoraBlock& block : layer.lora_blocks()) {
    out.narrow(1, block.first_row, block.rows)
        .addmm_(low_rank.narrow(1, column, block.rank),
                lora_b.narrow(0, block.first_row, block.rows).narrow(1, 0, block.rank).t(), 1,
                block.scale());
    column += block.rank;
  }
}

// The copies of a model decode different numbers of tokens, so a step cannot gather for itself.
constexpr const char* kGatherFirst =
    "the weight is split over `data`; keep an sw::GatheredWeights of the model while you decode";

void multiply_rows(const Tensor& out, const Tensor& x, const detail::InferenceStep& step,
                   const Factors& factors) {
  const Tensor& weight = factors.weight;
  step.require(x.size(1) == weight.size(1) && out.size(1) == weight.size(0) && out.is_contiguous(),
               "this rank's weight of ", weight.sizes(), " does not turn ", x.sizes(), " into ",
               out.sizes(), ", or `out` is not contiguous");
  step.require(!overlap(out, x), "`out` overlaps `x`; give it memory of its own");
  if (step.kernels() == nullptr || !multiply_with_kernels(out, x, factors)) {
    multiply_with_libraries(out, x, factors);
  }
}

}  // namespace

void embed(const Tensor& out, at::IntArrayRef ids, const EmbeddingImpl& table) {
  const detail::InferenceStep step("embed", {&out});
  step.require(out.sizes().equals({std::ssize(ids), table.options.embedding_dim()}), "`out` is ",
               out.sizes(), ", for ", ids.size(), " ids of width ", table.options.embedding_dim());
  step.require(!table.sharded_weight().data_shard(), kGatherFirst);
  step.require(!table.options.max_norm(), "`max_norm` is not supported");
  const Group& group = table.group();
  const int64_t first = table.partition().offset(group.rank());
  std::vector<int64_t> places, rows;  // of the ids that this rank holds
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    step.require(ids[i] >= 0 && ids[i] < table.options.num_embeddings(), "the id ", ids[i],
                 " is not in a table of ", table.options.num_embeddings(), " rows");
    if (ids[i] < first || ids[i] >= first + table.weight.size(0)) continue;
    places.push_back(i);
    rows.push_back(ids[i] - first);
  }
  inference::zero(out);
  if (!rows.empty()) {
    const Tensor index = at::tensor(rows).to(out.device());
    const Tensor found = table.weight.index_select(0, index).to(out.scalar_type());
    if (table.weight_scale.defined())
      found.mul_(table.weight_scale.index_select(0, index).unsqueeze(1));
    out.index_copy_(0, at::tensor(places).to(out.device()), found);
  }
  const detail::CallScope caller("inference::embed");
  if (group.size() > 1) all_reduce_(out, group);
}

void linear(const Tensor& out, const Tensor& x, const LinearBase& layer) {
  const detail::InferenceStep step("linear", {&out, &x});
  step.require(!layer.sharded_weight().data_shard(), kGatherFirst);
  const Group& group = layer.group();
  const bool sums = layer.sharded_weight().split().dim == 1 && group.size() > 1;
  const Tensor bias = sums && group.rank() > 0 ? Tensor() : layer.bias;
  multiply_rows(out, x, step, {layer.weight, layer.weight_scale, bias});
  if (layer.lora_a.defined()) add_adapters(out, x, layer);
  if (!sums) return;
  const detail::CallScope caller("inference::linear");
  all_reduce_(out, group);
}

void linear(const Tensor& out, const Tensor& x, const ExpertLinearImpl& layer, int64_t expert) {
  const detail::InferenceStep step("linear", {&out, &x});
  step.require(!layer.sharded_weight().data_shard(), kGatherFirst);
  step.require(expert >= 0 && expert < layer.local_pieces(), "there is no expert ", expert,
               " among this rank's ", layer.local_pieces());
  const int64_t rows = layer.options.out_features();
  const auto own = [&](const Tensor& all) {
    return all.defined() ? all.detach().narrow(0, expert * rows, rows) : all;
  };
  multiply_rows(out, x, step, {own(layer.weight), own(layer.weight_scale), own(layer.bias)});
}

}  // namespace shardwise::inference
