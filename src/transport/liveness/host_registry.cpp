#include "transport/liveness/host_registry.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "util/text.h"

namespace shardwise::detail {
namespace {

uint64_t network_namespace() {
  struct stat status{};
  return stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

enum class HostRegistry::RankState : uint32_t { Absent, Running, Left };
enum class HostRegistry::FailureState : uint32_t { None, Writing, Posted };

// New pages are zero, which is the starting value of every member.
struct alignas(64) HostRegistry::Header {
  std::atomic<uint64_t> allocated;
  std::atomic<int32_t> first_rank_plus_one;
  std::atomic<FailureState> failure_state;
  std::array<char, 6000> cause;
};

struct HostRegistry::RankEntry {
  std::atomic<RankState> state;
  uint64_t network;
  std::atomic<uint64_t> page;   // its offset, or 0
  std::atomic<uint64_t> words;  // the offset of the first in a list of `WordPage`, or 0
};

struct HostRegistry::WordPage {
  uint64_t next;
  uint64_t key;
  std::atomic<uint64_t> word;
};

std::string left_early(int rank) {
  return concat("rank ", rank, " left early; every rank of a group must make the same calls");
}

size_t HostRegistry::bytes_for(int world_size) {
  return whole_pages(sizeof(Header) + sizeof(RankEntry) * world_size);
}

HostRegistry::Header& HostRegistry::header() const {
  return *reinterpret_cast<Header*>(mapping_.get());
}

HostRegistry::RankEntry& HostRegistry::entry(int rank) const {
  return reinterpret_cast<RankEntry*>(mapping_.get() + sizeof(Header))[rank];
}

std::shared_ptr<HostRegistry> HostRegistry::attach(const std::string& name, int rank,
                                                   int world_size) {
  auto segment = Segment::attach(name, rank);
  if (!segment || !segment->reserve(0, bytes_for(world_size))) return nullptr;
  Mapping mapping = segment->map(0, bytes_for(world_size));
  if (!mapping) return nullptr;
  return std::make_shared<HostRegistry>(std::move(segment), std::move(mapping), rank, world_size);
}

HostRegistry::HostRegistry(std::unique_ptr<Segment> segment, Mapping mapping, int rank,
                           int world_size)
    : segment_(std::move(segment)),
      mapping_(std::move(mapping)),
      rank_(rank),
      world_size_(world_size) {
  int32_t none = 0;
  header().first_rank_plus_one.compare_exchange_strong(none, rank_ + 1);
  entry(rank_).network = network_namespace();
  entry(rank_).state = RankState::Running;
}

HostRegistry::~HostRegistry() { entry(rank_).state = RankState::Left; }

int HostRegistry::host_number() const { return header().first_rank_plus_one - 1; }

bool HostRegistry::has(int rank) const { return entry(rank).state != RankState::Absent; }

bool HostRegistry::has_all(std::span<const int> ranks) const {
  return std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return has(rank); });
}

bool HostRegistry::share_loopback(std::span<const int> ranks) const {
  return std::all_of(ranks.begin(), ranks.end(), [&](int rank) {
    return has(rank) && entry(rank).network == entry(rank_).network;
  });
}

bool HostRegistry::has_died(int rank) const {
  // Check the lock before the state: a rank that leaves cleanly sets `Left` before it unlocks, so
  // it is never mistaken for a dead one.
  return rank != rank_ && has(rank) && !segment_->is_locked_by(rank) &&
         entry(rank).state != RankState::Left;
}

std::optional<std::string> HostRegistry::exit_reason(int rank) const {
  if (has_died(rank)) return concat("rank ", rank, " died or exited; its own output may say why");
  if (entry(rank).state == RankState::Left) return left_early(rank);
  return std::nullopt;
}

void HostRegistry::post_failure(const std::string& cause) {
  FailureState expected = FailureState::None;
  if (!header().failure_state.compare_exchange_strong(expected, FailureState::Writing)) return;
  cause.copy(header().cause.data(), header().cause.size() - 1);
  header().failure_state = FailureState::Posted;
}

std::optional<std::string> HostRegistry::failure() const {
  if (header().failure_state != FailureState::Posted) return std::nullopt;
  return header().cause.data();
}

std::vector<int> HostRegistry::ranks() const {
  std::vector<int> present;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (has(rank)) present.push_back(rank);
  }
  return present;
}

Mapping HostRegistry::open_own_page() {
  entry(rank_).page = allocate(whole_pages(1)).value_or(0);
  return page_of(rank_);
}

Mapping HostRegistry::page_of(int rank) const {
  const uint64_t offset = entry(rank).page;
  return offset == 0 ? Mapping() : segment_->map(offset, whole_pages(1));
}

std::shared_ptr<std::atomic<uint64_t>> HostRegistry::shared_word(int rank, uint64_t key) {
  const auto page_at = [&](uint64_t offset) {
    return std::reinterpret_pointer_cast<WordPage>(
        std::shared_ptr<std::byte>(segment_->map(offset, whole_pages(1))));
  };
  std::atomic<uint64_t>& list = entry(rank).words;
  while (true) {
    uint64_t first = list;
    for (uint64_t offset = first; offset != 0;) {
      const auto page = page_at(offset);
      if (!page) return nullptr;
      if (page->key == key) return {page, &page->word};
      offset = page->next;
    }
    const auto offset = allocate(whole_pages(1));
    const auto page = offset ? page_at(*offset) : nullptr;
    if (!page) return nullptr;
    page->next = first;
    page->key = key;
    if (!list.compare_exchange_strong(first, *offset)) segment_->release(*offset, whole_pages(1));
  }
}

std::optional<size_t> HostRegistry::allocate(size_t bytes) {
  const size_t offset = bytes_for(world_size_) + header().allocated.fetch_add(bytes);
  if (!segment_->reserve(offset, bytes)) return std::nullopt;
  return offset;
}

}  // namespace shardwise::detail
