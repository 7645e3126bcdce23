#pragma once

#include "safetensors/header.h"
#include "safetensors/output_file.h"

namespace shardwise::detail {

/// Writes one safetensors file, in any order. Every failure throws `CheckpointError`.
class SafetensorsWriter {
 public:
  /// Each of `tensors` has a checksum of zero, to which its bytes are added.
  SafetensorsWriter(const std::filesystem::path& path, std::map<std::string, StoredTensor> tensors)
      : tensors_(std::move(tensors)), data_start_(format_header(tensors_).size()), file_(path) {}

  /// Writes `bytes` of the tensor `name`, from its byte `offset` on.
  void write(const std::string& name, uint64_t offset, std::string_view bytes) {
    StoredTensor& tensor = tensors_.at(name);
    tensor.checksum->add(offset, bytes);
    file_.write(data_start_ + tensor.begin + offset, bytes);
  }

  /// Writes the header, whose length does not depend on the checksums, and syncs the file.
  void finish() {
    file_.write(0, format_header(tensors_));
    file_.finish();
  }

 private:
  std::map<std::string, StoredTensor> tensors_;
  uint64_t data_start_;
  OutputFile file_;
};

}  // namespace shardwise::detail
