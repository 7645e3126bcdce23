// LibTorch has a precision for each operation, and two older flags. Reading a flag throws if it
// disagrees with those precisions, so both kinds are changed together.

#include "training/verify/full_precision.h"

namespace shardwise::detail {
namespace {

using at::Float32Precision;

/// `unset` if the program has already made the flag disagree.
template <typename Value, typename Read>
Value read_flag(Value unset, const Read& read) try {
  return read();
} catch (const c10::Error&) {
  return unset;
}

}  // namespace

FullPrecision::FullPrecision() {
  at::Context& context = at::globalContext();
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::CONV, at::Float32Op::RNN, at::Float32Op::MATMUL}) {
      const Float32Precision precision = context.float32Precision(backend, op);
      if (precision == Float32Precision::TF32 || precision == Float32Precision::BF16) {
        lowered_.emplace_back(backend, op, precision);
      }
    }
  }
  using Level = at::Float32MatmulPrecision;
  cudnn_flag_ = read_flag(false, [&] { return context.allowTF32CuDNN(); });
  const Level level = read_flag(Level::HIGHEST, [&] { return context.float32MatmulPrecision(); });
  if (level != Level::HIGHEST) matmul_flag_ = level == Level::HIGH ? "high" : "medium";
  if (cudnn_flag_) context.setAllowTF32CuDNN(false);
  if (matmul_flag_ != nullptr) context.setFloat32MatmulPrecision("highest");
  for (const auto& [backend, op, precision] : lowered_) {
    context.setFloat32Precision(backend, op, Float32Precision::IEEE);
  }
}

FullPrecision::~FullPrecision() {
  at::Context& context = at::globalContext();
  if (cudnn_flag_) context.setAllowTF32CuDNN(true);
  if (matmul_flag_ != nullptr) {
    context.setFloat32MatmulPrecision(matmul_flag_);
    // That lowers oneDNN's products too, which the program may not have done.
    context.setFloat32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL,
                                Float32Precision::IEEE);
  }
  for (const auto& [backend, op, precision] : lowered_) {
    context.setFloat32Precision(backend, op, precision);
  }
}

}  // namespace shardwise::detail
