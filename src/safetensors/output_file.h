#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace shardwise::detail {

/// Throws `CheckpointError`: "cannot ACTION PATH: " and what `errno` says.
[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path);

/// Creates and writes a file, which must not exist yet. Every failure throws `CheckpointError`.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(uint64_t offset, std::string_view bytes) const;
  /// Syncs the file to disk and closes it.
  void finish();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace shardwise::detail
