#include "transport/liveness/call_log.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "util/text.h"

namespace shardwise::detail {

enum class CallLog::Progress : uint32_t { Unfinished, Done, Failed };

/// A string that is truncated to fit. A reader that races with the writer may see wrong characters,
/// but never reads out of bounds.
template <size_t kCapacity>
struct CallLog::FixedString {
  void set(std::string_view text) { length = text.copy(chars.data(), kCapacity); }
  std::string get() const { return {chars.data(), std::min<size_t>(length, kCapacity)}; }

  uint8_t length;
  std::array<char, kCapacity> chars;
};

struct CallLog::Page {
  static constexpr size_t kGroupLength = 39;

  struct Entry {
    std::atomic<uint64_t> sequence;  // 0 while it is unused or being written
    std::atomic<Progress> progress;
    uint32_t failed_passes;
    uint64_t number;
    std::atomic<bool> blocks;
    std::atomic<int32_t> awaited;  // a rank that is absent from it and blocked itself, or -1
    FixedString<23> operation;
    FixedString<kGroupLength> group;
    FixedString<159> caller;

    bool is_unfinished() const { return sequence != 0 && progress == Progress::Unfinished; }
    bool is_point_to_point() const {
      return operation.get().starts_with("send") || operation.get() == "recv";
    }
  };

  Entry& entry(uint64_t sequence) { return entries[sequence % entries.size()]; }

  std::vector<const Entry*> unfinished() const {
    std::vector<const Entry*> found;
    for (const Entry& entry : entries) {
      if (entry.is_unfinished()) found.push_back(&entry);
    }
    return found;
  }

  /// The call that keeps this rank's program from going on, or null.
  const Entry* blocking() const {
    const auto found = std::ranges::find_if(
        entries, [](const Entry& entry) { return entry.is_unfinished() && entry.blocks; });
    return found == entries.end() ? nullptr : &*found;
  }

  /// Whether this rank has neither made another rank's `call`, nor is busy with one before it.
  bool is_absent_from(const Entry& call) const {
    return std::ranges::none_of(entries, [&](const Entry& entry) {
      return entry.sequence != 0 && entry.group.get() == call.group.get() &&
             (entry.number >= call.number || entry.progress == Progress::Unfinished);
    });
  }

  std::string describe() const {
    constexpr size_t kLatestShown = 3;
    std::map<uint64_t, const Entry*> in_order;
    for (const Entry& entry : entries) {
      if (const uint64_t sequence = entry.sequence) in_order[sequence] = &entry;
    }
    std::string lines = in_order.empty() ? "    no call yet\n" : "";
    size_t later = in_order.size();
    for (const auto& [sequence, entry] : in_order) {
      const Progress progress = entry->progress;
      if (later-- > kLatestShown && progress != Progress::Unfinished) continue;
      const std::string caller = entry->caller.get();
      lines += concat("    call ", entry->number, " on '", entry->group.get(),
                      "': ", entry->operation.get(), caller.empty() ? "" : " in ", caller,
                      progress == Progress::Unfinished ? " (still in it)"
                      : progress == Progress::Failed   ? " (failed)"
                                                       : "",
                      "\n");
    }
    return lines;
  }

  std::array<Entry, 16> entries;
};

CallLog::CallLog(std::shared_ptr<HostRegistry> registry, int rank)
    : registry_(std::move(registry)),
      rank_(rank),
      shared_(registry_ ? registry_->open_own_page() : Mapping()),
      unshared_(shared_ ? nullptr : std::make_unique<Page>()),
      page_(shared_ ? reinterpret_cast<Page*>(shared_.get()) : unshared_.get()) {
  static_assert(sizeof(Page) <= 4096, "it must fit the smallest page");
}

CallLog::~CallLog() = default;

uint64_t CallLog::begin(std::string_view group, uint64_t number, std::string_view operation,
                        std::string_view caller, int64_t failed_passes, bool blocks) {
  // A long background call keeps its place, or this rank would seem never to have made it.
  uint64_t sequence = 0;
  for (size_t tries = 0; tries < page_->entries.size(); ++tries) {
    sequence = last_sequence_.fetch_add(1, std::memory_order_relaxed) + 1;
    if (!page_->entry(sequence).is_unfinished()) break;
  }
  Page::Entry& entry = page_->entry(sequence);
  entry.sequence.store(0, std::memory_order_relaxed);
  entry.progress.store(Progress::Unfinished, std::memory_order_relaxed);
  entry.failed_passes = static_cast<uint32_t>(failed_passes);
  entry.number = number;
  entry.blocks.store(blocks, std::memory_order_relaxed);
  entry.awaited.store(-1, std::memory_order_relaxed);
  entry.operation.set(operation);
  entry.group.set(group);
  entry.caller.set(caller);
  entry.sequence.store(sequence, std::memory_order_release);
  return sequence;
}

void CallLog::end(uint64_t sequence, bool failed) {
  Page::Entry& entry = page_->entry(sequence);
  if (entry.sequence.load(std::memory_order_relaxed) != sequence)
    return;  // later calls replaced it
  entry.progress.store(failed ? Progress::Failed : Progress::Done, std::memory_order_relaxed);
}

void CallLog::set_blocking(std::string_view group, bool blocks) {
  for (Page::Entry& entry : page_->entries) {
    if (entry.is_unfinished() && entry.group.get() == group.substr(0, Page::kGroupLength))
      entry.blocks = blocks;
  }
}

std::vector<int> CallLog::readable() const {
  return registry_ ? registry_->ranks() : std::vector{rank_};
}

std::shared_ptr<const CallLog::Page> CallLog::page_of(int rank) const {
  if (rank == rank_) return {std::shared_ptr<void>(), page_};
  const std::shared_ptr<std::byte> mapping = registry_ ? registry_->page_of(rank) : Mapping();
  return std::reinterpret_pointer_cast<const Page>(mapping);
}

std::string CallLog::read(int rank) const {
  const auto page = page_of(rank);
  return page ? page->describe() : "";
}

void CallLog::add_group(const std::string& name, std::vector<int> ranks) {
  const std::lock_guard lock(groups_mutex_);
  // Names that the log cannot tell apart are as good as unknown.
  const auto [group, is_new] = groups_.try_emplace(name.substr(0, Page::kGroupLength));
  group->second = is_new ? std::move(ranks) : std::vector<int>();
}

std::vector<int> CallLog::members_of(const std::string& group) const {
  const std::lock_guard lock(groups_mutex_);
  const auto found = groups_.find(group);
  return found == groups_.end() ? std::vector<int>() : found->second;
}

std::optional<std::string> CallLog::find_skipped_call() const {
  for (const Page::Entry* ours : page_->unfinished()) {
    if (ours->failed_passes == 0) continue;
    for (const int rank : members_of(ours->group.get())) {
      const auto page = page_of(rank);
      if (page == nullptr || !page->is_absent_from(*ours)) continue;
      for (const Page::Entry* theirs : page->unfinished()) {
        if (theirs->failed_passes >= ours->failed_passes || !page_->is_absent_from(*theirs) ||
            !std::ranges::binary_search(members_of(theirs->group.get()), rank)) {
          continue;
        }
        return concat("backward() threw on rank ", rank_, " but not on rank ", rank,
                      ", which still waits for it in ", theirs->operation.get(), " on '",
                      theirs->group.get(), "', so the job cannot go on");
      }
    }
  }
  return std::nullopt;
}

std::optional<std::string> CallLog::find_cycle() const {
  const Page::Entry* const ours = page_->blocking();
  if (ours == nullptr) return std::nullopt;
  const std::vector<int> members = members_of(ours->group.get());
  const auto blocker = std::ranges::find_if(members, [&](int rank) {
    const auto page = page_of(rank);
    return page && page->is_absent_from(*ours) && page->blocking() != nullptr;
  });
  page_->entry(ours->sequence).awaited = blocker == members.end() ? -1 : *blocker;

  std::set<int> seen;
  std::string text = "the ranks wait for each other in a cycle, so none of them can go on:";
  bool has_point_to_point = false;
  int rank = rank_;
  while (seen.insert(rank).second) {
    const auto page = page_of(rank);
    const Page::Entry* const call = page ? page->blocking() : nullptr;
    const int next = call != nullptr ? call->awaited.load() : -1;
    const auto next_page = next >= 0 ? page_of(next) : nullptr;
    if (!next_page || !next_page->is_absent_from(*call)) return std::nullopt;
    has_point_to_point |= call->is_point_to_point();
    text += concat("\n  rank ", rank, " waits for rank ", next, " in ", call->operation.get(),
                   ", call ", call->number, " on '", call->group.get(), "'");
    rank = next;
  }
  // A program may make collectives on several threads, so a cycle of only those may still end.
  if (rank != rank_ || !has_point_to_point) return std::nullopt;
  return text +
         "\nA send returns only once it is received, and a recv once it is sent. Change the order "
         "of the calls or, for a ring, use sw::shift.";
}

}  // namespace shardwise::detail
