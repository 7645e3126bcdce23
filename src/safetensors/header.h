#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The JSON at the head of a safetensors file. Damage is a `CheckpointError` without a path.
namespace shardwise::detail {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

struct StoredTensor {
  std::string dtype;  // as the format names it, such as "BF16"
  std::vector<int64_t> shape;
  uint64_t begin;  // from the start of the data
  uint64_t end;
};

/// Checks all that the format demands: the tensors must fill `data_bytes` without gap or overlap.
std::map<std::string, StoredTensor> parse_header(std::string_view json, uint64_t data_bytes);

/// All of a file that comes before its data: the length, and the JSON, padded to 8 bytes.
std::string format_header(const std::map<std::string, StoredTensor>& tensors);

}  // namespace shardwise::detail
