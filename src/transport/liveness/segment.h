#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

namespace shardwise::detail {

struct Unmapper {
  size_t bytes;
  void operator()(std::byte* address) const;
};
using Mapping = std::unique_ptr<std::byte, Unmapper>;

/// A file in /dev/shm that a job's ranks on one host share. It is unlinked after start-up.
///
/// Rank r holds an `fcntl` lock on byte r. The kernel releases it however the process ends, so the
/// locks show which ranks are alive, and a file without locks is abandoned.
class Segment {
 public:
  /// 128 random bits as text: a name for `attach` that no other job has or can guess.
  static std::string random_name();
  /// Opens the segment, creating it if need be, and takes this rank's lock. Null on failure.
  static std::unique_ptr<Segment> attach(const std::string& name, int rank);
  /// Removes the segments of jobs that were killed during start-up.
  static void remove_abandoned();

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  void remove_name();
  bool is_locked_by(int rank) const;

  /// The free space in the file system, or nothing if it has no size limit.
  std::optional<size_t> free_bytes() const;
  /// Allocates the pages now, so that a full /dev/shm gives `false` here and not a SIGBUS later.
  bool reserve(size_t offset, size_t bytes) const;
  void release(size_t offset, size_t bytes) const;
  /// Null on failure.
  Mapping map(size_t offset, size_t bytes) const;

 private:
  Segment(int descriptor, int lock_descriptor, std::string path);

  int descriptor_;
  /// The file is opened a second time for the lock. A mapping keeps its open file and that file's
  /// locks alive, and a forked child inherits mappings.
  int lock_descriptor_;
  std::shared_ptr<void> closed_in_children_;
  std::string path_;
};

/// `bytes` rounded up to whole pages.
size_t whole_pages(size_t bytes);

}  // namespace shardwise::detail
