#include "transport/shm/shm_buffers.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>

namespace shardwise::detail {
namespace {

// A wait spins for a few microseconds, then calls `sched_yield` in a loop, then sleeps on a futex.
// Yielding is nearly as fast as spinning on a free core, and lets a peer run on a shared one.
constexpr int kSpins = 128;
constexpr std::chrono::microseconds kYieldTime{500};

static_assert(std::atomic<uint32_t>::is_always_lock_free, "counters are shared between processes");

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void sleep_while_equal(std::atomic<uint32_t>& word, uint32_t value, Clock::duration limit) {
  const timespec timeout{0, std::chrono::nanoseconds(limit).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
}

void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

/// One rank's synchronization state, aligned to 128 bytes to avoid false sharing, since processors
/// fetch cache lines in pairs.
struct ShmBuffers::RankFlags {
  struct RoundHeader {
    Fingerprint fingerprint;
    uint64_t extent;
  };
  alignas(128) std::atomic<uint32_t> round;
  std::array<RoundHeader, 2> headers;
  alignas(128) std::atomic<uint32_t> sleepers;  // peers asleep on `round`
  std::atomic<uint32_t> left;
  std::atomic<uint32_t> departures;  // how many ranks have left; only rank 0's is used
};

size_t ShmBuffers::bytes_for(int size, size_t capacity) {
  return whole_pages(sizeof(RankFlags) * size) + whole_pages(2 * capacity * size);
}

ShmBuffers::ShmBuffers(std::byte* memory, size_t capacity, int rank, std::vector<int> ranks,
                       const FailureDetector& detector)
    : flags_(memory),
      buffers_(memory + whole_pages(sizeof(RankFlags) * ranks.size())),
      capacity_(capacity),
      rank_(rank),
      ranks_(std::move(ranks)),
      detector_(detector) {}

ShmBuffers::RankFlags& ShmBuffers::flags(int rank) const {
  return reinterpret_cast<RankFlags*>(flags_)[rank];
}

bool ShmBuffers::has_arrived(int rank) const {
  return flags(rank).round.load(std::memory_order_acquire) != round_ - 1;
}

uint64_t ShmBuffers::exchange(Fingerprint fingerprint, uint64_t extent) {
  RankFlags& mine = flags(rank_);
  ++round_;
  mine.headers[round_ % 2] = {fingerprint, extent};
  // This store and the load after it are sequentially consistent, as are a sleeper's increment of
  // `sleepers` and its reload of `round`. One side sees the other, so no wake-up is lost.
  mine.round.store(round_);
  if (mine.sleepers.load() > 0) wake_all(mine.round);

  bool agreed = true;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    if (!spin_for(peer)) wait_for(peer);
    const RankFlags::RoundHeader& header = flags(peer).headers[round_ % 2];
    agreed &= header.fingerprint == fingerprint;
    extent = std::max(extent, header.extent);
  }
  if (!agreed) throw CallMismatch();
  return extent;
}

bool ShmBuffers::spin_for(int rank) const {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (has_arrived(rank)) return true;
    cpu_relax();
  }
  return false;
}

void ShmBuffers::wait_for(int rank) {
  const auto start = Clock::now();
  while (!has_arrived(rank) && Clock::now() < start + kYieldTime) sched_yield();
  if (!has_arrived(rank)) sleep_until_all_arrive();
  waited_ += Clock::now() - start;
}

void ShmBuffers::sleep_until_all_arrive() const {
  Watchdog watchdog(detector_);
  auto next_poll = Clock::now() + kPollInterval;
  while (true) {
    std::vector<int> absent;  // world ranks
    int awaited = -1;
    int departed = -1;
    for (int peer = size() - 1; peer >= 0; --peer) {
      const bool left = flags(peer).left.load() != 0;  // read first: it may arrive, then leave
      if (has_arrived(peer)) continue;
      absent.insert(absent.begin(), ranks_[peer]);
      awaited = peer;
      if (left) departed = ranks_[peer];
    }
    if (absent.empty()) return;

    const auto now = Clock::now();
    if (now >= next_poll) {
      watchdog.check(absent);
      if (departed >= 0)
        throw PeerFailure(detector_.find_failure(absent).value_or(left_early(departed)));
      if (watchdog.deadline().passed()) throw detector_.timeout(absent);
      next_poll = now + kPollInterval;
    }
    RankFlags& theirs = flags(awaited);
    theirs.sleepers.fetch_add(1);
    if (theirs.round.load() == round_ - 1) {
      sleep_while_equal(theirs.round, round_ - 1, next_poll - now);
    }
    theirs.sleepers.fetch_sub(1);
  }
}

bool ShmBuffers::leave() {
  flags(rank_).left = 1;
  return flags(0).departures.fetch_add(1) + 1 == ranks_.size();
}

}  // namespace shardwise::detail
