#include "transport/call_report.h"

#include <algorithm>
#include <map>

#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr size_t kMaxReportedRanks = 16;

std::string calls_key(int rank) { return concat("calls/", rank); }

std::map<int, std::string> fetch_posted(const Job& job, const std::vector<int>& ranks) {
  if (ranks.empty()) return {};
  const auto fetch = [ranks, shared = job.store] {
    const auto store = shared->clone();
    std::map<int, std::string> posted;
    for (const int rank : ranks) {
      if (store->check({calls_key(rank)})) posted[rank] = store->get_to_str(calls_key(rank));
    }
    return posted;
  };
  return ask_store(fetch).value_or(std::map<int, std::string>());
}

}  // namespace

void post_calls(c10d::Store& store, const CallLog& log) {
  for (const int rank : log.readable()) {
    if (const std::string calls = log.read(rank); !calls.empty()) store.set(calls_key(rank), calls);
  }
}

std::string report_calls(const Members& members, std::span<const int> absent) {
  const Job& job = *members.job;
  const std::vector<int> local_ranks = job.calls->readable();
  std::map<int, std::string> calls;
  std::vector<int> remote_ranks;
  for (const auto ranks :
       {absent, std::span(&job.rank, 1), std::span(members.ranks), std::span(local_ranks)}) {
    for (const int rank : ranks) {
      if (calls.size() == kMaxReportedRanks || calls.contains(rank)) continue;
      calls[rank] = job.calls->read(rank);
      if (calls[rank].empty()) remote_ranks.push_back(rank);
    }
  }
  const auto posted = fetch_posted(job, remote_ranks);
  for (const int rank : remote_ranks) {
    calls[rank] = posted.contains(rank)
                      ? posted.at(rank) + "    (as of its host's last long wait)\n"
                      : "    unknown: it is on another host, which has reported nothing\n";
  }
  std::string report = "The last calls, oldest first:\n" + list_by_rank(calls, ":\n");
  report.pop_back();
  return report;
}

}  // namespace shardwise::detail
