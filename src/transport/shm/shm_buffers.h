#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/fingerprint.h"
#include "transport/liveness/failure_detector.h"

namespace shardwise::detail {

/// One group's shared-memory buffers, and the barrier that orders access to them. Ranks advance
/// through rounds in lockstep. In a round, each rank fills `send_buffer()` and calls `exchange`. It
/// may then read rank r's data from `receive_buffer(r)` until its next `exchange`.
///
/// Even and odd rounds use separate sets of buffers, which saves a second barrier per round. A rank
/// writes to a set again only after it completes the round in between, and each peer entered that
/// round only after it had finished reading the set. So no peer is ever more than one round ahead
/// or behind. Each time a set is reused, every rank moves on to its next buffer. A rank thus writes
/// to a buffer that it has just read, whose lines are already in its cache.
///
/// A rank's round counter is stored with release and loaded with acquire order (or stronger). The
/// buffers rely on no other ordering, so the protocol holds on weakly ordered processors too.
class ShmBuffers {
 public:
  static constexpr size_t kAlignment = 64;

  /// The bytes of zeroed memory that `size` ranks need for buffers of `capacity` bytes.
  static size_t bytes_for(int size, size_t capacity);

  /// `ranks` are the members' world ranks and `rank` is an index into them. `capacity` is a
  /// multiple of `kAlignment`, and at least `kAlignment` times the number of members.
  ShmBuffers(std::byte* memory, size_t capacity, int rank, std::vector<int> ranks,
             const FailureDetector& detector);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  size_t capacity() const { return capacity_; }

  std::byte* send_buffer() const { return buffer(rank_, round_ + 1); }
  const std::byte* receive_buffer(int rank) const { return buffer(rank, round_); }

  /// Publishes the send buffer and waits until every rank has published its own. Returns the
  /// largest `extent` of any rank. Throws `CallMismatch` if the fingerprints differ, and
  /// `PeerFailure` if a rank fails, exits or times out.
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
