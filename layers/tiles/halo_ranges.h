#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

// Which indices a tile needs, and who holds them. It needs no tensors. `bounds` are where each
// rank's part of a dimension starts, and then the dimension's length.
namespace shardwise::detail {

/// The widest halo, and the largest kernel size, stride, dilation and padding.
constexpr int64_t kMaxHalo = int64_t{1} << 20;

/// What lies past the ends of a dimension.
enum class Border { Constant, Periodic, Reflect, Replicate };

/// Indices of the unsharded dimension, which may reach past its ends.
struct IndexRange {
  int64_t first;
  int64_t count;
};

/// Consecutive indices of a range that one rank holds.
struct HaloPiece {
  static constexpr int kNoOwner = -1;

  int owner;
  int64_t source;  // in the owner's part
  int64_t target;  // in the range
  int64_t length;
};

/// Covers `wanted`, in order. Only with a constant border may the dimension be empty.
inline std::vector<HaloPiece> halo_pieces(const std::vector<int64_t>& bounds, IndexRange wanted,
                                          Border border) {
  const int64_t length = bounds.back();
  const auto modulo = [](int64_t index, int64_t period) {
    return (index % period + period) % period;
  };
  std::vector<HaloPiece> pieces;
  for (int64_t done = 0; done < wanted.count; done += pieces.back().length) {
    int64_t index = wanted.first + done;
    int64_t most = wanted.count - done;
    if (index < 0 || index >= length) {
      if (border == Border::Constant) {
        pieces.push_back({HaloPiece::kNoOwner, 0, done, index < 0 ? std::min(most, -index) : most});
        continue;
      }
      if (border != Border::Periodic) most = 1;  // the indices do not rise there
      if (border == Border::Periodic) index = modulo(index, length);
      if (border == Border::Replicate) index = std::clamp<int64_t>(index, 0, length - 1);
      if (border == Border::Reflect) {
        const int64_t period = std::max<int64_t>(1, 2 * (length - 1));
        index = std::min(modulo(index, period), modulo(-index, period));
      }
    }
    const auto end = std::ranges::upper_bound(bounds, index);
    pieces.push_back({static_cast<int>(end - bounds.begin()) - 1, index - end[-1], done,
                      std::min(most, *end - index)});
  }
  return pieces;
}

/// How a convolution's or a pooling's window moves along one dimension.
struct SlidingWindow {
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t before;  // the padding
  int64_t after;
  bool ceil_mode = false;

  /// The inputs from an output's first to its last.
  int64_t reach() const { return dilation * (kernel - 1) + 1; }

  /// 0 if the window does not fit.
  int64_t outputs(int64_t length) const {
    const int64_t room = length + before + after - reach() + (ceil_mode ? stride - 1 : 0);
    if (length == 0 || room < 0) return 0;
    const int64_t last = room / stride;
    // In `ceil_mode`, no window starts in the padding after the end.
    return ceil_mode && last * stride >= length + before ? last : last + 1;
  }

  /// Output o belongs to the owner of input o x stride, or of the last input if that is too far.
  std::vector<int64_t> output_bounds(std::vector<int64_t> bounds) const {
    const int64_t length = bounds.back();
    for (int64_t& bound : bounds) {
      bound = std::min(outputs(length), bound < length ? (bound + stride - 1) / stride : INT64_MAX);
    }
    return bounds;
  }

  /// What the outputs from `first` up to `end` read.
  IndexRange inputs(int64_t first, int64_t end) const {
    return {first * stride - before, first < end ? (end - first - 1) * stride + reach() : 0};
  }
};

}  // namespace shardwise::detail
