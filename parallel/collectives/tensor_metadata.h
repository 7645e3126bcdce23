#pragma once

#include <ATen/EmptyTensor.h>

#include <array>

#include "parallel/groups/communicator.h"

namespace shardwise::detail {

/// What a rank must know of another's tensor to make room for it. It travels as bytes.
struct TensorMetadata {
  static constexpr int64_t kMaxDims = 64;

  /// Throws `InvalidArgument` for a tensor that cannot be sent.
  static TensorMetadata of(const at::Tensor& x);

  at::IntArrayRef sizes() const { return {shape.data(), static_cast<size_t>(dims)}; }
  /// Its dtype, on the CPU or on this rank's own GPU.
  at::TensorOptions options(const CallContext& call) const {
    return at::dtype(dtype).device(on_cpu ? at::kCPU : call.communicator.device());
  }

  at::ScalarType dtype;
  at::MemoryFormat format;
  bool on_cpu;
  int64_t dims;
  std::array<int64_t, kMaxDims> shape;
};

/// The bytes of `value` as a tensor, for a transport to send or fill.
template <typename Value>
at::Tensor bytes_of_value(const Value& value) {
  at::Tensor bytes = at::detail::empty_cpu({sizeof(Value)}, at::kByte);
  *static_cast<Value*>(bytes.data_ptr()) = value;
  return bytes;
}

}  // namespace shardwise::detail
