#pragma once

#include "settings.h"

namespace lm {

/// Rows for one forward pass, padded at their ends. A target of -100 is not learned.
struct Batch {
  Tensor ids;
  Tensor targets;
  int64_t count;   // of the targets that are learned
  int64_t tokens;  // without the padding
};

/// Token ids, cut into rows of at most a window.
class Dataset {
 public:
  /// Windows that overlap by one token. A shorter rest is left out.
  static Dataset from_text(const Tensor& ids, int64_t window);
  /// A file of int32 that scripts/lm/data.py wrote. Each example has its line's number, whether it
  /// may be cut into windows, its length, and its tokens. A token that is not learned is stored as
  /// its complement. `option` names the user's file in errors.
  static Dataset from_file(const std::filesystem::path& path, const std::string& option,
                           int64_t window, const sw::models::Config& config);

  int64_t size() const { return std::ssize(rows_); }
  /// The number of inputs in a row.
  int64_t length(int64_t row) const { return rows_[row].length; }
  Batch batch(at::IntArrayRef rows) const;
  /// A hash of all tokens.
  std::string fingerprint() const;

  /// Removes and returns this share of the examples: the last ones or, with a seed, random ones.
  Dataset split_off(double share, std::optional<uint64_t> seed);

 private:
  struct Row {
    int64_t first;
    int64_t length;
    int64_t example;
  };

  Tensor tokens_;
  std::vector<Row> rows_;
};

/// The numbers below `count`, in an order that depends only on `seed` and `stream`.
std::vector<int64_t> shuffled(int64_t count, uint64_t seed, uint64_t stream);

}  // namespace lm
