#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/liveness/segment.h"

namespace shardwise::detail {

/// The message for a rank that destroyed its groups while another was still waiting for it.
std::string left_early(int rank);

/// A table at the start of the host's shared-memory segment. It records which ranks run on this
/// host, which have exited, and the first failure. It also allocates the groups' buffers from the
/// rest of the segment. All ranks here are world ranks.
class HostRegistry {
 public:
  /// Opens the segment `name` and registers this rank. Null if /dev/shm is missing or full.
  static std::shared_ptr<HostRegistry> attach(const std::string& name, int rank, int world_size);

  HostRegistry(std::unique_ptr<Segment> segment, Mapping mapping, int rank, int world_size);
  HostRegistry(const HostRegistry&) = delete;
  HostRegistry& operator=(const HostRegistry&) = delete;
  ~HostRegistry();

  Segment& segment() const { return *segment_; }

  /// The rank that registered first. It tells this host from the job's others.
  int host_number() const;
  /// Whether `rank` has registered, which proves that it shares this memory.
  bool has(int rank) const;
  bool has_all(std::span<const int> ranks) const;
  /// Whether all of `ranks` can also reach each other on the loopback address.
  bool share_loopback(std::span<const int> ranks) const;
  /// Whether `rank` ran on this host and has exited without destroying its groups.
  bool has_died(int rank) const;
  /// A message such as "rank 2 died", if `rank` ran on this host and has exited or left.
  std::optional<std::string> exit_reason(int rank) const;

  /// Only the first failure is kept.
  void post_failure(const std::string& cause);
  std::optional<std::string> failure() const;

  /// The ranks that have registered.
  std::vector<int> ranks() const;
  /// Reserves a page that the host's other ranks can find. Null if there is no room.
  Mapping open_own_page();
  /// Maps the page that `rank` reserved with `open_own_page`. Null if there is none on this host.
  Mapping page_of(int rank) const;

  /// A word that is shared by all who ask with the same `key` and `rank`, which is on this host. It
  /// starts as 0, and nobody waits for the others. Null if there is no room.
  std::shared_ptr<std::atomic<uint64_t>> shared_word(int rank, uint64_t key);

  /// Reserves whole pages of the segment, and returns their offset.
  std::optional<size_t> allocate(size_t bytes);

 private:
  enum class RankState : uint32_t;
  enum class FailureState : uint32_t;
  struct Header;
  struct RankEntry;
  struct WordPage;
  static size_t bytes_for(int world_size);
  Header& header() const;
  RankEntry& entry(int rank) const;

  std::unique_ptr<Segment> segment_;
  Mapping mapping_;
  int rank_;
  int world_size_;
};

}  // namespace shardwise::detail
