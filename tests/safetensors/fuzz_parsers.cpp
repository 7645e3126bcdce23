// A libFuzzer target for the JSON of safetensors files and of their index.

#include <cstdlib>

#include "safetensors/header.h"
#include "safetensors/manifest.h"
#include "shardwise/errors.h"

using namespace shardwise::detail;

namespace {

/// What was accepted must lie within the data, and be accepted again once it is written out.
void try_as_header(std::string_view json, uint64_t data_bytes) {
  std::map<std::string, StoredTensor> tensors;
  try {
    tensors = parse_header(json, data_bytes);
  } catch (const shardwise::CheckpointError&) {
    return;
  }
  for (const auto& entry : tensors) {
    if (entry.second.begin > entry.second.end || entry.second.end > data_bytes) std::abort();
  }
  if (parse_header(format_header(tensors).substr(8), data_bytes).size() != tensors.size())
    std::abort();
}

void try_as_index(std::string_view json) {
  Manifest manifest;
  try {
    manifest = parse_manifest(json);
  } catch (const shardwise::CheckpointError&) {
    return;
  }
  if (manifest.version != kFormatVersion) return;
  const std::string written = format_manifest(manifest);
  if (format_manifest(parse_manifest(written)) != written) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  const std::string_view json(reinterpret_cast<const char*>(bytes), size);
  for (const uint64_t data_bytes : {0, 24}) try_as_header(json, data_bytes);
  try_as_index(json);
  return 0;
}
