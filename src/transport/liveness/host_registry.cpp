#include "transport/liveness/host_registry.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "util/text.h"

namespace shardwise::detail {
namespace {

enum class Presence : uint32_t { Absent, Running, Left };
enum class Notice : uint32_t { None, Writing, Posted };

uint64_t network_namespace() {
  struct stat status{};
  return stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

// New pages are zero, which is the starting value of every member.
struct alignas(64) Board::Head {
  std::atomic<uint64_t> allocated;
  std::atomic<Notice> notice;
  std::array<char, 6000> cause;
};

struct Board::Row {
  std::atomic<Presence> presence;
  uint64_t network;
  std::atomic<uint64_t> page;  // its offset, or 0
};

std::string left_early(int rank) {
  return concat("rank ", rank, " left early; every rank of a group must make the same calls");
}

size_t Board::bytes_for(int world_size) {
  return whole_pages(sizeof(Head) + sizeof(Row) * world_size);
}

Board::Head& Board::head() const { return *reinterpret_cast<Head*>(mapping_.get()); }

Board::Row& Board::row(int rank) const {
  return reinterpret_cast<Row*>(mapping_.get() + sizeof(Head))[rank];
}

std::shared_ptr<Board> Board::attach(const std::string& name, int rank, int world_size) {
  auto segment = Segment::attach(name, rank);
  if (!segment || !segment->reserve(0, bytes_for(world_size))) return nullptr;
  Mapping mapping = segment->map(0, bytes_for(world_size));
  if (!mapping) return nullptr;
  return std::make_shared<Board>(std::move(segment), std::move(mapping), rank, world_size);
}

Board::Board(std::unique_ptr<Segment> segment, Mapping mapping, int rank, int world_size)
    : segment_(std::move(segment)),
      mapping_(std::move(mapping)),
      rank_(rank),
      world_size_(world_size) {
  row(rank_).network = network_namespace();
  row(rank_).presence = Presence::Running;
}

Board::~Board() { row(rank_).presence = Presence::Left; }

bool Board::has(int rank) const { return row(rank).presence != Presence::Absent; }

bool Board::has_all(std::span<const int> ranks) const {
  return std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return has(rank); });
}

bool Board::share_loopback(std::span<const int> ranks) const {
  return std::all_of(ranks.begin(), ranks.end(), [&](int rank) {
    return has(rank) && row(rank).network == row(rank_).network;
  });
}

std::optional<std::string> Board::departure(int rank) const {
  if (rank == rank_ || !has(rank)) return std::nullopt;
  // In this order: a rank that leaves says so before its lock goes.
  const bool alive = segment_->is_locked_by(rank);
  if (row(rank).presence == Presence::Left) return left_early(rank);
  if (alive) return std::nullopt;
  return concat("rank ", rank, " died or exited; its own output may say why");
}

void Board::post_failure(const std::string& cause) {
  Notice expected = Notice::None;
  if (!head().notice.compare_exchange_strong(expected, Notice::Writing)) return;
  cause.copy(head().cause.data(), head().cause.size() - 1);
  head().notice = Notice::Posted;
}

std::optional<std::string> Board::failure() const {
  if (head().notice != Notice::Posted) return std::nullopt;
  return head().cause.data();
}

std::vector<int> Board::ranks() const {
  std::vector<int> present;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (has(rank)) present.push_back(rank);
  }
  return present;
}

Mapping Board::open_own_page() {
  row(rank_).page = allocate(whole_pages(1)).value_or(0);
  return page_of(rank_);
}

Mapping Board::page_of(int rank) const {
  const uint64_t offset = row(rank).page;
  return offset == 0 ? Mapping() : segment_->map(offset, whole_pages(1));
}

std::optional<size_t> Board::allocate(size_t bytes) {
  const size_t offset = bytes_for(world_size_) + head().allocated.fetch_add(bytes);
  if (!segment_->reserve(offset, bytes)) return std::nullopt;
  return offset;
}

}  // namespace shardwise::detail
