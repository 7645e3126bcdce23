#pragma once

#include <filesystem>
#include <memory>

#include "safetensors/header.h"

namespace shardwise::detail {

/// The tensors of one safetensors file, or of several under an index. It reads with `pread`: under
/// mmap, a file that shrinks or a file system that fails would be a SIGBUS. Throws
/// `CheckpointError`.
class SafetensorsReader {
 public:
  /// `path` is a file, an index, or a folder with model.safetensors or its index.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  /// Reads `bytes` of the tensor `name`, from its byte `offset` on.
  void read(const std::string& name, uint64_t offset, uint64_t bytes, void* to) const;

 private:
  class File;
  void open_index(const std::filesystem::path& path);

  std::map<std::string, StoredTensor> tensors_;  // with offsets from the start of their file
  std::map<std::string, std::shared_ptr<const File>> files_;  // by tensor
};

}  // namespace shardwise::detail
