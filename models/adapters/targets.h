#pragma once

#include "shardwise/layers/lora.h"
#include "shardwise/models/config.h"

namespace shardwise::models::detail {

/// A Linear of transformers' model, and the rows that it is of one of ours.
struct AdapterTarget {
  std::string theirs;  // the modules' paths
  std::string ours;
  std::optional<int64_t> depth;    // none for the head
  std::optional<int64_t> segment;  // none if it is the whole of our layer
  int64_t in_features;
  std::vector<int64_t> segment_starts;  // in our whole layer's rows, and then their number

  int64_t first_row() const { return segment_starts.at(segment.value_or(0)); }
  int64_t rows() const {
    return (segment ? segment_starts.at(*segment + 1) : segment_starts.back()) - first_row();
  }
  /// Whether an entry of PEFT's `target_modules` or `exclude_modules` means it.
  bool has_name(const std::string& name) const {
    return theirs == name || theirs.ends_with("." + name);
  }
  LoraEntry entry(int64_t rank, std::optional<double> alpha) const {
    return {ours, rank, alpha, segment, /*per_segment=*/false};
  }
  /// The name of its A or B in PEFT's file.
  std::string tensor_name(const char* factor) const {
    return "base_model.model." + theirs + "." + factor + ".weight";
  }
};

/// Every one of them, block by block, and then the head.
std::vector<AdapterTarget> adapter_targets(const Config& config);

}  // namespace shardwise::models::detail
