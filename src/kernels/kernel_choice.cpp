#include "kernels/kernel_choice.h"

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Up to this many rows, the time goes into reading the weight, which the libraries do slowly.
constexpr int64_t kMaxFewRows = 16;
/// Above this many rows, packing the weight pays, unless the processor multiplies the dtype as it
/// is.
constexpr int64_t kMaxUnpackedRows = 10;
/// Below this many multiplications, any code takes only microseconds.
constexpr double kMinMultiplications = 1 << 15;
/// oneDNN generates code for each new shape, which only a product of this size repays.
constexpr double kMinOneDnnMultiplications = 1 << 22;

}  // namespace

KernelChoice::KernelChoice(std::string_view request, std::span<const VectorKernels> sets,
                           Processor processor, bool has_onednn)
    : processor_(processor), has_onednn_(has_onednn) {
  const std::string wanted = keyword(request);
  is_forced_ = !wanted.empty() && wanted != "auto";
  std::vector<std::string> names = {"auto", "aten"};
  for (const VectorKernels& set : sets) {
    if (kernels_ == nullptr && (!is_forced_ || wanted == set.name)) kernels_ = &set;
    names.emplace_back(set.name);
  }
  if (!is_forced_ || kernels_ != nullptr || wanted == "aten") return;
  throw ConfigError(concat("SHARDWISE_KERNELS is `", request, "`, which ",
                           sets.empty() ? "a build without Highway does not have"
                                        : "is unknown, or a set that this processor cannot run",
                           "; give one of ", join(names)));
}

MatmulRoute KernelChoice::route_of_large(Element element) const {
  const MatmulRoute own = kernels_ != nullptr ? MatmulRoute::Packed : MatmulRoute::Aten;
  if (is_forced_) return own;
  if (element == Element::Float) {
    // Measured there, our kernel beats both MKL and oneDNN over a training step.
    if (processor_.is_zen3_or_4 && kernels_ != nullptr) return own;
    // ATen calls MKL, which leaves AVX-512 unused on AMD's processors.
    const bool mkl_is_slow = processor_.is_amd && processor_.has_avx512;
    return mkl_is_slow && has_onednn_ ? MatmulRoute::OneDnn : MatmulRoute::Aten;
  }
  // With these instructions ATen calls oneDNN. Without them it emulates them, or runs plain loops.
  const bool has_instructions =
      element == Element::BFloat16 ? processor_.multiplies_bfloat16 : processor_.multiplies_float16;
  return has_instructions && has_onednn_ ? MatmulRoute::Aten : own;
}

MatmulRoute KernelChoice::route(const MatmulProblem& problem) const {
  const double multiplications = static_cast<double>(problem.m) * static_cast<double>(problem.n) *
                                 static_cast<double>(problem.k);
  // No operator of LibTorch's mixes dtypes on the CPU, not even for float32 sums of 16-bit ones.
  const bool needs_own = is_forced_ || problem.c.element != problem.a.element ||
                         problem.b.element != problem.a.element;
  if (!needs_own && multiplications < kMinMultiplications) return MatmulRoute::Aten;
  if (kernels_ != nullptr) {
    const bool is_forward = problem.a.column_stride == 1 && problem.b.row_stride == 1;
    const bool is_native = problem.a.element == Element::BFloat16 && kernels_->multiplies_pairs;
    if (is_forward && problem.m <= (is_native ? kMaxFewRows : kMaxUnpackedRows)) {
      return MatmulRoute::FewRows;
    }
    if (needs_own || (is_forward && problem.m <= kMaxFewRows)) return MatmulRoute::Packed;
  } else if (needs_own) {
    return MatmulRoute::Aten;
  }
  const MatmulRoute large = route_of_large(problem.a.element);
  const bool is_small = multiplications < kMinOneDnnMultiplications;
  return large == MatmulRoute::OneDnn && is_small ? MatmulRoute::Aten : large;
}

std::string KernelChoice::describe() const {
  std::string own = kernels_ != nullptr ? kernels_->name : "aten";
  if (is_forced_) return own;
  const auto name = [&](Element element) -> std::string {
    const MatmulRoute route = route_of_large(element);
    return route == MatmulRoute::Aten ? "aten" : route == MatmulRoute::OneDnn ? "onednn" : own;
  };
  return concat(own, " (many rows: float32 ", name(Element::Float), ", bfloat16 ",
                name(Element::BFloat16), ", float16 ", name(Element::Half), ")");
}

}  // namespace shardwise::detail
