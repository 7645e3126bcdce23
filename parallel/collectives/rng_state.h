#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// A copy of the state of `device`'s default generator, as bytes on the CPU.
at::Tensor generator_state(c10::Device device);
void set_generator_state(c10::Device device, const at::Tensor& state);

/// A snapshot of the RNG state of the default generators of the CPU and of `devices`.
class RngState {
 public:
  explicit RngState(const std::vector<c10::Device>& devices);

  /// A new snapshot of the same generators.
  RngState again() const;
  /// Replaces the snapshot by that of the group's first rank.
  void broadcast(const Group& group) const;
  void restore() const;
  /// Seeds the generators themselves, and leaves the snapshot as it is.
  void seed_generators(uint64_t seed) const;

 private:
  std::vector<std::pair<c10::Device, at::Tensor>> states_;
};

}  // namespace shardwise::detail
