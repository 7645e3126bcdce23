#include "shardwise/layers/linear.h"

#include <c10/util/accumulate.h>
#include <torch/nn/init.h>

#include <cmath>
#include <numeric>

#include "layers/split.h"
#include "parallel/arguments.h"
#include "parallel/channel.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise {
namespace {

using at::Tensor;
using detail::concat;

/// About how many values of a whole weight are drawn at a time.
constexpr int64_t kBlockValues = 1 << 18;

template <typename Options>
std::string label_of(const char* kind, const Options& options) {
  std::string label = concat(kind, "(", options.in_features(), ", ", options.out_features(), ")");
  if (options.in_features() < 1 || options.out_features() < 1) {
    throw ConfigError(label + ": give sizes of 1 or more");
  }
  return label;
}

/// The length of one piece of a dimension. Without `pieces`, it is the shortest that has the
/// segments' proportions.
int64_t piece_size_of(int64_t length, std::optional<int64_t> pieces,
                      const std::vector<int64_t>& segments, const std::string& label) {
  int64_t divisor = 0;
  for (const int64_t segment : segments) {
    if (segment < 1) throw ConfigError(label + ": give segments of 1 or more");
    divisor = std::gcd(divisor, segment);
  }
  const int64_t shortest = segments.empty() ? 1 : c10::sum_integers(segments) / divisor;
  const std::string fused = "the segments [" + detail::join(segments) + "]";
  if (length % shortest != 0) {
    throw ConfigError(concat(label, ": ", length, " does not divide into ", fused,
                             "; give proportions whose sum divides it"));
  }
  if (!pieces) return shortest;
  if (*pieces < 1 || length / shortest % *pieces != 0) {
    throw ConfigError(concat(label, ": ", length, segments.empty() ? "" : " in " + fused,
                             " does not divide into ", *pieces, " pieces; give a divisor of ",
                             length / shortest));
  }
  return length / *pieces;
}

/// Draws a `[rows, columns]` tensor block by block, and copies this rank's part into `local`. On
/// the CPU generator, uniform values drawn in blocks equal those of one whole draw.
template <typename Draw>
void draw_part(const Tensor& local, int64_t rows, int64_t columns, const Split& split, Draw draw) {
  const int64_t block_rows = std::max<int64_t>(1, kBlockValues / columns);
  const auto runs = detail::runs_of(split, split.group.rank());
  const Tensor buffer = at::empty({std::min(block_rows, rows), columns}, local.dtype());
  for (int64_t first = 0; first < rows; first += block_rows) {
    const Tensor block = buffer.narrow(0, 0, std::min(block_rows, rows - first));
    draw(block);
    for (const detail::Run& run : runs) {
      if (split.dim == 1) {
        local.narrow(0, first, block.size(0)).copy_(block.narrow(1, run.whole, run.length));
        continue;
      }
      const int64_t start = std::max(first, run.whole);
      const int64_t length = std::min(first + block.size(0), run.whole + run.length) - start;
      if (length <= 0) continue;
      local.narrow(0, run.local + start - run.whole, length)
          .copy_(block.narrow(0, start - first, length));
    }
  }
}

}  // namespace

LinearBase::Form::Form(const ColumnParallelLinearOptions& options, const Group& group)
    : in_features(options.in_features()),
      out_features(options.out_features()),
      has_bias(options.bias()),
      label(label_of("ColumnParallelLinear", options)),
      piece_size(piece_size_of(out_features, options.pieces(), options.segments(), label)),
      split{0, Partition::even(out_features, group.size(), out_features / piece_size), group,
            options.segments()},
      whole_ends(options.gather_output()),
      sequence_dim(options.sequence_dim()) {}

LinearBase::Form::Form(const RowParallelLinearOptions& options, const Group& group)
    : in_features(options.in_features()),
      out_features(options.out_features()),
      has_bias(options.bias()),
      label(label_of("RowParallelLinear", options)),
      piece_size(piece_size_of(in_features, options.pieces(), {}, label)),
      split{1, Partition::even(in_features, group.size(), in_features / piece_size), group},
      whole_ends(!options.input_is_parallel()),
      sequence_dim(options.sequence_dim()) {}

void LinearBase::build(torch::nn::Module& module, Form form) {
  form_ = std::move(form);
  std::vector<int64_t> shape = {form_.out_features, form_.in_features};
  shape[form_.split.dim] = partition().size(group().rank());
  weight = module.register_parameter("weight", at::empty(shape));
  bias = module.register_parameter("bias", form_.has_bias ? at::empty({shape[0]}) : Tensor(),
                                   /*requires_grad=*/form_.has_bias);
  reset_parameters();
}

void LinearBase::reset_parameters() {
  const torch::NoGradGuard no_grad;
  // A block has the whole layer's fan-in, so the stock rule gives it the stock bounds.
  draw_part(weight, form_.out_features, form_.in_features, form_.split,
            [](const Tensor& block) { torch::nn::init::kaiming_uniform_(block, std::sqrt(5)); });
  if (!bias.defined()) return;
  const double bound = 1 / std::sqrt(form_.in_features);
  const Tensor whole = at::empty({form_.out_features}, bias.dtype()).uniform_(-bound, bound);
  bias.copy_(is_column() ? local_part(whole, {form_.split}) : whole);
}

int64_t LinearBase::local_pieces() const {
  return partition().size(group().rank()) / form_.piece_size;
}

std::map<std::string, Placement> LinearBase::placements() const {
  std::map<std::string, Placement> all = {{"weight", {form_.split}}};
  if (bias.defined() && is_column()) all["bias"] = {form_.split};
  return all;
}

void LinearBase::check_input(const Tensor& input) const {
  const int64_t width = is_column() || form_.whole_ends ? form_.in_features : weight.size(1);
  try {
    detail::check_tensor(input);
    detail::require(input.dim() > 0 && input.size(-1) == width, "the input has the shape ",
                    input.sizes(), ", but its last dimension must be ", width,
                    width == form_.in_features
                        ? ""
                        : ", this rank's part; give the column layer before it the same pieces, "
                          "or set input_is_parallel(false) for a whole input");
    if (!form_.sequence_dim) return;
    detail::require(detail::wrap_dim(*form_.sequence_dim, input.sizes()) != input.dim() - 1,
                    "sequence_dim ", *form_.sequence_dim, " is the feature dimension of the shape ",
                    input.sizes(), "; give an earlier one");
  } catch (const detail::Refusal& refusal) {
    group().channel().refuse("forward", refusal.what());
  }
}

Tensor LinearBase::compute(const Tensor& input) const {
  const detail::Caller caller(form_.label);
  check_input(input);
  if (group().size() == 1) return at::linear(input, weight, bias);
  return is_column() ? compute_column(input) : compute_row(input);
}

Tensor LinearBase::compute_column(const Tensor& input) const {
  const Tensor whole = form_.sequence_dim
                           ? all_gather_with_grad(input, *form_.sequence_dim, group())
                           : copy_to(input, group());
  Tensor part = at::linear(whole, weight, bias);
  if (!form_.whole_ends) return part;
  return detail::unfuse(gather_from(part, -1, group(), partition()), -1, form_.split);
}

Tensor LinearBase::compute_row(const Tensor& input) const {
  const Tensor part = form_.whole_ends ? split_to(input, -1, group(), partition()) : input;
  const Tensor partial = at::linear(part, weight);
  Tensor sum = form_.sequence_dim ? reduce_scatter_with_grad(partial, *form_.sequence_dim, group())
                                  : reduce_from(partial, group());
  if (!bias.defined()) return sum;
  // On sequence shards each rank sees only its own tokens' share of the bias gradient.
  return sum.add_(form_.sequence_dim ? copy_to(bias, group()) : bias);
}

void LinearBase::print(std::ostream& stream) const {
  stream << std::boolalpha << "shardwise::" << (is_column() ? "Column" : "Row")
         << "ParallelLinear(in_features=" << form_.in_features
         << ", out_features=" << form_.out_features << ", bias=" << form_.has_bias
         << ", group=" << group().name() << ", partition=" << partition();
  if (!form_.split.segments.empty())
    stream << ", segments=" << at::IntArrayRef(form_.split.segments);
  if (form_.whole_ends)
    stream << (is_column() ? ", gather_output=true" : ", input_is_parallel=false");
  if (form_.sequence_dim) stream << ", sequence_dim=" << *form_.sequence_dim;
  stream << ")";
}

ColumnParallelLinearImpl::ColumnParallelLinearImpl(ColumnParallelLinearOptions options,
                                                   const Group& group)
    : LinearBase({options, group}), options(std::move(options)) {
  ColumnParallelLinearImpl::reset();
}

RowParallelLinearImpl::RowParallelLinearImpl(const RowParallelLinearOptions& options,
                                             const Group& group)
    : LinearBase({options, group}), options(options) {
  RowParallelLinearImpl::reset();
}

}  // namespace shardwise
