#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/fingerprint.h"
#include "transport/liveness/failure_detector.h"

namespace shardwise::detail {

/// The shared-memory protocol. Ranks go through rounds in step. In a round each fills its outbox,
/// calls `exchange`, and may then read every rank's inbox until its next `exchange`.
///
/// There are two sets of buffers, used in turn, which saves a closing barrier: by the time a rank
/// writes to a set again it has finished the round between, which each peer entered only after it
/// was done reading. So a peer is never more than one round ahead or behind. Within a set, each
/// rank moves on by one buffer each time. It thus writes where it last read, to cache lines that it
/// has.
///
/// A rank's round counter is stored with release and loaded with acquire order (or stronger).
/// Nothing else orders the buffers, so the protocol holds on weakly ordered processors too.
class ShmBuffers {
 public:
  static constexpr size_t kAlignment = 64;

  /// The zeroed memory that `size` ranks need for buffers of `capacity` bytes.
  static size_t bytes_for(int size, size_t capacity);

  /// `ranks` are the members' world ranks and `rank` is an index into them. `capacity` is a
  /// multiple of `kAlignment`, and has room for that many bytes for each member.
  ShmBuffers(std::byte* memory, size_t capacity, int rank, std::vector<int> ranks,
             const FailureDetector& detector);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  size_t capacity() const { return capacity_; }

  std::byte* send_buffer() const { return buffer(rank_, round_ + 1); }
  const std::byte* receive_buffer(int rank) const { return buffer(rank, round_); }

  /// Publishes the outbox and waits for every rank's. Returns the largest `extent` of any rank.
  /// Throws `CallMismatch` if the digests differ, and `PeerFailure` if a rank will not come.
  uint64_t exchange(Fingerprint fingerprint, uint64_t extent = 0);

  /// How long this rank has waited for others, not counting spins of a few microseconds.
  Clock::duration waited() const { return waited_; }

  /// Tells peers that this rank will make no more calls. True for the last rank to do so.
  bool leave();

 private:
  struct RankFlags;
  RankFlags& flags(int rank) const;
  std::byte* buffer(int rank, uint32_t round) const {
    return buffers_ + (2 * ((rank + round / 2) % ranks_.size()) + round % 2) * capacity_;
  }
  bool has_arrived(int rank) const;
  bool spin_for(int rank) const;
  void wait_for(int rank);
  void sleep_until_all_arrive() const;

  std::byte* flags_;
  std::byte* buffers_;
  size_t capacity_;
  int rank_;
  std::vector<int> ranks_;
  const FailureDetector& detector_;
  Clock::duration waited_ = {};
  uint32_t round_ = 0;  // wraps around; only compared for equality
};

}  // namespace shardwise::detail
