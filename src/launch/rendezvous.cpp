#include "launch/rendezvous.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "config/validation.h"
#include "launch/store_server.h"
#include "shardwise/errors.h"
#include "transport/hosts/host_transport.h"
#include "transport/liveness/interrupt.h"
#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// The outcome of a generation is one of these letters, followed by the error message if there is
// one. Rank 0 stores it under the key "outcome".
constexpr char kSucceeded = 'G';
constexpr char kClosed = 'C';
constexpr char kBadConfig = 'W';
constexpr char kAbsent = 'A';

StorePtr generation_keys(const StorePtr& store, int64_t generation) {
  return c10::make_intrusive<c10d::PrefixStore>(concat("shardwise/", generation), store);
}

std::string did_not_arrive(std::vector<int> absent, const RankInfo& info) {
  if (info.is_process_group()) std::erase_if(absent, [&](int rank) { return rank >= info.size; });
  for (int& rank : absent) rank = info.world_rank(rank);
  return concat(
      absent.empty() ? "a rank" : name_ranks(absent), " of ", info.size, " did not arrive within ",
      info.timeout_seconds, " s; check that every rank starts and makes its ",
      info.is_process_group() ? "process groups in the same order" : "ProcessGroupManager");
}

std::string first_difference(const std::string& rank0_settings, const RankInfo& info) {
  std::istringstream theirs(rank0_settings);
  std::istringstream ours(info.settings);
  std::string their_line;
  std::string our_line;
  while (their_line == our_line && (theirs || ours)) {
    if (!std::getline(theirs, their_line)) their_line = "nothing more";
    if (!std::getline(ours, our_line)) our_line = "nothing more";
  }
  if (info.is_process_group()) {
    return concat("the ranks disagree about a process group: its first rank has ", their_line,
                  ", and rank ", info.world_rank(info.rank), " has ", our_line);
  }
  return concat("the ranks were given different layouts: rank 0 has `", their_line, "` where rank ",
                info.rank, " has `", our_line, "`; give all the same layout");
}

std::vector<std::string> finished_keys(int size, const std::vector<int>& absent = {}) {
  std::vector<std::string> keys;
  for (int rank = 1; rank < size; ++rank) {
    if (!std::binary_search(absent.begin(), absent.end(), rank)) {
      keys.push_back(concat("finished/", rank));
    }
  }
  return keys;
}

/// One rank's side of the protocol that rendezvous.h describes. It blocks on the store, so it runs
/// on a `BlockingWorker`.
class Handshake {
 public:
  Handshake(StorePtr store, RankInfo info)
      : store_(std::move(store)), info_(std::move(info)), deadline_(info_.timeout_seconds) {}

  void run() {
    if (info_.rank == 0) {
      open_generation();
    } else {
      int64_t generation = std::max<int64_t>(1, store_->add(kCounter, 0));
      while (!join_generation(generation)) ++generation;
      if (outcome[0] != kSucceeded) keys->set(concat("finished/", info_.rank), "");
    }
    if (outcome[0] == kSucceeded) read_hosts();
  }

  StorePtr keys;
  std::shared_ptr<HostRegistry> registry;
  std::string outcome;
  std::vector<int> hosts;

 private:
  static constexpr const char* kCounter = "shardwise/generation";

  int own_rank() const { return info_.world_rank(info_.rank); }
  /// One more than the highest world rank, if the group has `size` ranks.
  int world_size(int size) const {
    return info_.is_process_group() ? std::ranges::max(info_.world_ranks) + 1 : size;
  }

  /// Whether `key` was set before the deadline, and before any rank ended.
  bool await(const std::string& key) {
    if (!info_.watch_exits) return await_keys(*keys, {key}, deadline_);
    for (std::chrono::milliseconds pause(1);; pause = std::min(2 * pause, kPollInterval / 5)) {
      // Read first: a rank may complete the start-up and then end.
      const bool exited = store_->check({kExitedKey});
      if (keys->check({key})) return true;
      if (exited || deadline_.passed()) return false;
      std::this_thread::sleep_for(pause);
    }
  }

  /// The outcome after `await` has failed.
  std::string absence(const std::vector<int>& absent, const std::string& hint = "") const {
    if (!info_.watch_exits || !store_->check({kExitedKey}))
      return kAbsent + did_not_arrive(absent, info_) + hint;
    return concat(kAbsent, "rank ", store_->get_to_str(kExitedKey),
                  " exited without making this ProcessGroupManager; every rank must make one");
  }

  void open_generation() {
    const int64_t generation = store_->add(kCounter, 1);
    generation_keys(store_, generation - 1)->compareSet("outcome", "", std::string(1, kClosed));
    keys = generation_keys(store_, generation);
    const std::string segment = Segment::random_name();
    keys->set("open", concat(segment, " ", info_.size, "\n", info_.settings));

    StoreBarrier barrier(*keys, "barrier", info_.size);
    barrier.claim_slot(0);
    register_rank(barrier, segment, info_.size, info_.settings);
    const bool complete = await(barrier.completion_key());
    const std::vector<int> absent = complete ? std::vector<int>{} : barrier.absent_ranks();
    if (keys->check({"problem"})) {
      outcome = kBadConfig + keys->get_to_str("problem");
    } else {
      outcome = complete ? std::string(1, kSucceeded) : absence(absent);
    }
    keys->set("outcome", outcome);
    if (outcome[0] != kSucceeded) await_keys(*keys, finished_keys(info_.size, absent), Deadline(1));
  }

  /// Returns false if `generation` belongs to an earlier start-up, so that the next must be tried.
  bool join_generation(int64_t generation) {
    registry.reset();
    keys = generation_keys(store_, generation);
    if (!await("open")) {
      outcome = absence({0}, " (it may also have given up, or count fewer ranks)");
      return true;
    }
    const std::string announcement = keys->get_to_str("open");
    std::string segment;
    int size = 0;
    std::istringstream(announcement) >> segment >> size;
    StoreBarrier barrier(*keys, "barrier", size);
    if (info_.rank >= size || keys->check({"outcome"}) || !barrier.claim_slot(info_.rank))
      return false;

    register_rank(barrier, segment, size, announcement.substr(announcement.find('\n') + 1));
    outcome = await("outcome") ? keys->get_to_str("outcome") : absence(barrier.absent_ranks());
    return outcome[0] != kClosed;
  }

  void register_rank(StoreBarrier& barrier, const std::string& segment, int size,
                     const std::string& settings) {
    registry = HostRegistry::attach(segment, own_rank(), world_size(size));
    std::string problem = info_.problem;
    // Rank 0 has no settings to compare if it has a problem, and reports that itself.
    if (problem.empty() && !settings.empty() && settings != info_.settings) {
      problem = first_difference(settings, info_);
    }
    if (problem.empty() && !info_.claim.empty() && keys->add("claim/" + info_.claim, 1) > 1) {
      problem = info_.claim_conflict;
    }
    if (!problem.empty()) keys->compareSet("problem", "", problem);
    const std::string host =
        concat(own_rank(), " ", registry ? registry->host_number() : own_rank(), "\n");
    keys->append("hosts", {host.begin(), host.end()});
    barrier.arrive();
  }

  void read_hosts() {
    if (registry && std::ssize(registry->ranks()) == info_.size) return;
    hosts.resize(world_size(info_.size));
    std::istringstream lines(keys->get_to_str("hosts"));
    for (int rank = 0; lines >> rank;) lines >> hosts.at(rank);
  }

  StorePtr store_;
  RankInfo info_;
  Deadline deadline_;
};

}  // namespace

void check_given_store(const char* caller, const c10d::Store* store, int rank, int size) {
  if (rank >= 0 && rank < size && size <= kMaxRanks && (store != nullptr || size == 1)) return;
  throw ConfigError(concat(caller, ": got rank ", rank, " of ", size,
                           store != nullptr ? "" : " and no store",
                           "; give a store, and a rank from 0 to size - 1"));
}

std::string address_of(StorePtr store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get()))
    store = prefixed->getUnderlyingNonPrefixStore();
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  return tcp != nullptr ? tcp->getHost() : "";
}

Rendezvous::Rendezvous(const StorePtr& store, const RankInfo& info) : info_(info) {
  Segment::remove_abandoned();
  const auto handshake = std::make_shared<Handshake>(store, info);
  run_blocking([handshake] { handshake->run(); });
  const std::string text = handshake->outcome.substr(1);
  if (handshake->outcome[0] == kBadConfig) throw ConfigError(text);
  if (handshake->outcome[0] == kAbsent) {
    throw PeerError(concat("start-up (rank ", info.world_rank(info.rank), "): ", text));
  }

  if (handshake->registry) handshake->registry->segment().remove_name();
  job_ = std::make_shared<Job>();
  job_->rank = info.world_rank(info.rank);
  job_->store = handshake->keys;
  job_->registry = handshake->registry;
  job_->hosts = handshake->hosts;
  job_->detector =
      std::make_shared<FailureDetector>(info.timeout_seconds, handshake->registry,
                                        info.is_process_group() ? "timeout" : "timeout_seconds");
  job_->calls = std::make_shared<CallLog>(handshake->registry, job_->rank);
  job_->detector->set_call_log(job_->calls);
}

void Rendezvous::publish(const std::string& key, const std::string& value) {
  run_blocking([store = job_->store, key, value] { store->set(key, value); });
}

std::string Rendezvous::fetch(const std::string& key, int from) {
  const auto value = std::make_shared<std::string>();
  run_blocking(
      [store = job_->store, key, value, timeout = job_->detector->timeout(std::vector{from}),
       deadline = Deadline(info_.timeout_seconds)] {
        if (!await_keys(*store, {key}, deadline)) throw PeerFailure(timeout.what());
        *value = store->get_to_str(key);
      },
      {from});
  return *value;
}

std::optional<Region> Rendezvous::share_region(const Members& members) {
  const Members local = members.on_this_host();
  if (local.size() == 1) return std::nullopt;
  if (local.rank > 0) return parse_region(fetch(local.key, local.ranks.front()));
  const std::string region = reserve_host_region(local);
  publish(local.key, region);
  return parse_region(region);
}

void Rendezvous::finish() {
  if (info_.rank != 0) {
    publish(concat("finished/", info_.rank), "");
  } else {
    await_finished();
  }
  // Set last: no thread waits on this store connection any more, so `set` cannot block.
  job_->detector->set_on_failure([store = job_->store](const std::string& cause) {
    try {
      store->set(kFailureKey, cause);
    } catch (const std::exception&) {
      return;  // the other ranks will lose the store too, and fail on that
    }
  });
}

void Rendezvous::await_finished() {
  // This wait is best effort and lasts at most 10 s. If a rank died during start-up, the first
  // collective that needs it reports that.
  run_blocking([store = job_->store, keys = finished_keys(info_.size),
                deadline = Deadline(std::min(info_.timeout_seconds, 10.0))] {
    while (!store->check(keys) && !deadline.passed()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
}

void Rendezvous::run_blocking(std::function<void()> task, const std::vector<int>& awaited) {
  const Deadline deadline(info_.timeout_seconds + kStoreGraceSeconds);
  const auto start = Clock::now();
  std::optional<Watchdog> watchdog;
  if (!awaited.empty()) watchdog.emplace(*job_->detector);
  const auto fail = [&](const std::string& reason) {
    const std::string text = concat("start-up (rank ", info_.world_rank(info_.rank), "): ", reason);
    if (job_) job_->detector->fail(text);
    throw PeerError(text);
  };
  try {
    worker_.run(std::move(task), [&] {
      if (interrupted_since(start)) throw PeerFailure(kInterrupted);
      if (watchdog) watchdog->check(awaited);
      if (deadline.passed()) throw std::runtime_error("no answer");
    });
  } catch (const PeerFailure& failure) {
    fail(failure.what());
  } catch (const std::exception& error) {
    fail("lost the store, which rank 0 or the launcher serves (" + first_line(error) + ")");
  }
}

}  // namespace shardwise::detail
