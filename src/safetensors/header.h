#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "safetensors/checksum.h"

// Parses and formats the JSON header of a safetensors file. An invalid header throws a
// `CheckpointError`, to which the caller adds the file's path.
namespace shardwise::detail {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

struct StoredTensor {
  std::string dtype;  // as the format names it, such as "BF16"
  std::vector<int64_t> shape;
  uint64_t begin;  // from the start of the data
  uint64_t end;
  std::optional<Checksum> checksum = {};  // other programs and earlier releases write none
};

/// Also validates the header: the tensors must fill `data_bytes` without gap or overlap.
std::map<std::string, StoredTensor> parse_header(std::string_view json, uint64_t data_bytes);

/// The bytes that precede a file's data: the header's length, then the JSON padded to 8 bytes.
std::string format_header(const std::map<std::string, StoredTensor>& tensors);

}  // namespace shardwise::detail
