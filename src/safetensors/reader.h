#pragma once

#include <filesystem>
#include <memory>

#include "safetensors/header.h"
#include "safetensors/manifest.h"

namespace shardwise::detail {

class InputFile;

/// Throws `CheckpointError` if the index is damaged, or of a newer format.
Manifest read_manifest(const std::filesystem::path& index);

/// Reads tensors from one safetensors file, or from several that an index lists. It uses `pread`,
/// because with `mmap` a truncated file or an I/O error would raise SIGBUS. Every failure throws
/// a `CheckpointError` instead.
class SafetensorsReader {
 public:
  /// `path` is a file, an index, or a folder with model.safetensors or its index.
  explicit SafetensorsReader(const std::filesystem::path& path);

  /// Opens the tensors that `files` lists, with paths relative to `folder`.
  SafetensorsReader(std::filesystem::path folder, const FileMap& files);

  const std::filesystem::path& folder() const { return folder_; }
  /// Empty unless it was opened through an index.
  const Manifest& manifest() const { return manifest_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  /// Reads `bytes` of the tensor `name`, from its byte `offset` on. If that is all of it, its
  /// checksum is compared at once. A slice is added to `slices_read()`.
  void read(const std::string& name, uint64_t offset, uint64_t bytes, void* to) const;

  /// What has been read of one tensor in slices.
  struct Slices {
    uint64_t bytes = 0;
    Checksum checksum = {};
  };
  /// One entry for each tensor that has a checksum, in the order of `tensors()`.
  std::vector<Slices> slices_read() const;
  /// `totals` is the sum of all ranks' `slices_read()`. Throws if they have read a tensor once, or
  /// several times over, and it is damaged.
  void check_slices(const std::vector<Slices>& totals) const;

 private:
  void open_files(const FileMap& files);
  void check(const std::string& name, const Slices& read) const;

  std::filesystem::path folder_;
  Manifest manifest_;

  std::map<std::string, StoredTensor> tensors_;  // with offsets from the start of their file
  std::map<std::string, std::shared_ptr<const InputFile>> files_;  // by tensor
  mutable std::map<std::string, Slices> slices_;
  mutable std::vector<char> staging_;
};

}  // namespace shardwise::detail
