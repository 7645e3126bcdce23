#pragma once

#include <torch/torch.h>

#include <filesystem>
#include <vector>

/// Text as bytes, from which training windows are drawn.
class Corpus {
 public:
  /// Reads files whole, and from folders their .md, .txt, .h and .cpp files.
  Corpus(const std::vector<std::filesystem::path>& paths, int64_t window);

  int64_t size() const { return bytes_.numel(); }
  /// `[count, window]` bytes as int64. A step has the same windows in every process.
  torch::Tensor batch(int64_t step, int64_t count) const;

 private:
  torch::Tensor bytes_;
  int64_t window_;
};
