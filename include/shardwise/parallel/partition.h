#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <vector>

#include "shardwise/parallel/group.h"

namespace shardwise {

/// How one dimension is divided: a contiguous range of indices for each rank, in rank order. The
/// ranges may be uneven or empty.
class Partition {
 public:
  /// Divides `n` indices into `pieces` equal pieces (default: `n`), and gives each rank
  /// a whole number of them. If they do not divide evenly, the first ranks get one more,
  /// as in `torch.tensor_split`.
  static Partition even(int64_t n, int64_t ranks, std::optional<int64_t> pieces = std::nullopt);
  /// One length for each rank.
  static Partition from_sizes(std::vector<int64_t> sizes);
  /// The length of each rank's `x` along `dim`. A collective call.
  static Partition of(const at::Tensor& x, int64_t dim, const Group& group);

  /// The length of `rank`'s range.
  int64_t size(int64_t rank) const;
  /// Where `rank`'s range starts.
  int64_t offset(int64_t rank) const;
  /// The length of all ranges together.
  int64_t total() const { return total_; }
  /// Every rank's length.
  const std::vector<int64_t>& sizes() const { return sizes_; }

  /// Whether every rank has the same length in both.
  bool operator==(const Partition&) const = default;

 private:
  Partition(std::vector<int64_t> sizes, int64_t total) : sizes_(std::move(sizes)), total_(total) {}
  void check_rank(int64_t rank) const;

  std::vector<int64_t> sizes_;
  int64_t total_;
};

/// Prints the lengths, as `[1, 3, 2]`.
std::ostream& operator<<(std::ostream& stream, const Partition& partition);

/// Without a partition, a call that splits a tensor splits it evenly, and a call that gathers one
/// first all-gathers the ranks' lengths.
using OptionalPartition = std::optional<Partition>;

}  // namespace shardwise
