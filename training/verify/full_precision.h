#pragma once

#include <ATen/Context.h>

#include <tuple>
#include <vector>

namespace shardwise::detail {

/// While it lives, float32 products and convolutions are computed in float32 throughout the
/// process. cuDNN's default is TF32, which rounds to 5e-4, and a program may allow more.
class FullPrecision {
 public:
  FullPrecision();
  FullPrecision(const FullPrecision&) = delete;
  FullPrecision& operator=(const FullPrecision&) = delete;
  ~FullPrecision();

 private:
  std::vector<std::tuple<at::Float32Backend, at::Float32Op, at::Float32Precision>> lowered_;
  bool cudnn_flag_ = false;
  const char* matmul_flag_ = nullptr;
};

}  // namespace shardwise::detail
