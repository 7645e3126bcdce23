#include "transport/c10d/gloo_connection.h"

#include <ATen/Functions.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <thread>

#include "transport/c10d/c10d_transport.h"
#include "transport/c10d/gloo_backend.h"
#include "transport/call_report.h"
#include "transport/liveness/blocking_worker.h"
#include "transport/liveness/fork_safety.h"
#include "transport/network.h"
#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Gloo's own timeout is about ten years, so that only our deadlines end a wait. Gloo sets it on
/// each of its sockets, and has no other way to list them.
constexpr std::chrono::seconds kGlooTimeout{314'159'265};

/// When a waiting rank writes its recent calls to the store, for use in a timeout's message.
Deadline report_delay(const FailureDetector& detector) {
  return Deadline(std::min(1.0, detector.timeout_seconds() / 4));
}

/// The state that the worker's tasks use. An abandoned task keeps it alive after the connection.
struct GlooState {
  c10::intrusive_ptr<c10d::Store> job_store;
  c10::intrusive_ptr<c10d::Store> store;  // the group's own keys, on the same connection
  c10::intrusive_ptr<c10d::Backend> backend;
  std::shared_ptr<void> closed_in_children;
  std::atomic<int> awaited = -1;  // the member that `fingerprints_match` is waiting for
};

/// Whether all ranks passed the same fingerprint. This is a dissemination barrier of
/// ceil(log2(size)) rounds: in round k, each rank sends the minimum and maximum fingerprint that it
/// has seen to the rank 2^k ahead.
bool fingerprints_match(GlooState& state, Fingerprint fingerprint) {
  c10d::Backend& backend = *state.backend;
  const int rank = backend.getRank();
  const int size = backend.getSize();
  std::vector sent = {at::full({2}, static_cast<int64_t>(fingerprint), at::kLong)};
  std::vector received = {at::empty({2}, at::kLong)};
  auto* range = sent[0].data_ptr<int64_t>();
  const auto* theirs = received[0].data_ptr<int64_t>();
  for (int distance = 1; distance < size; distance *= 2) {
    const int from = (rank - distance + size) % size;
    const int to = (rank + distance) % size;
    state.awaited = from;
    const auto receiving = backend.recv(received, from, distance);
    state.awaited = to;
    backend.send(sent, to, distance)->wait();
    state.awaited = from;
    receiving->wait();
    range[0] = std::min(range[0], theirs[0]);
    range[1] = std::max(range[1], theirs[1]);
  }
  state.awaited = -1;
  return range[0] == range[1];
}

/// Waits for all members, and returns the store under the group's key prefix. Until Gloo has
/// connected, a failure on another host is visible only in the store, so a group that is not
/// `local` polls for one.
c10::intrusive_ptr<c10d::Store> wait_for_members(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const Members& members,
                                                 const FailureDetector& detector,
                                                 const CallLog& calls, bool local) {
  std::optional report_at = report_delay(detector);
  const Deadline deadline(detector.timeout_seconds() + GracePeriod::seconds());
  auto keys = c10::make_intrusive<c10d::PrefixStore>(members.key + "/gloo", store);
  StoreBarrier barrier(*keys, "barrier", members.size());
  barrier.claim_slot(members.rank);
  barrier.arrive();
  if (local && barrier.await_all(deadline)) return keys;
  for (std::chrono::milliseconds pause(5); !barrier.is_complete();
       pause = std::min(2 * pause, 5 * kPollInterval)) {
    if (deadline.passed()) {
      std::vector<int> absent = barrier.absent_ranks();
      for (int& member : absent) member = members.ranks[member];
      throw detector.timeout(absent);
    }
    if (report_at && report_at->passed()) {
      post_calls(*store, calls);
      report_at.reset();
    }
    if (store->check({kFailureKey}) && !barrier.is_complete()) {
      throw PeerFailure(failed_first(store->get_to_str(kFailureKey)));
    }
    std::this_thread::sleep_for(pause);
  }
  return keys;
}

class WatchedGloo final : public GlooConnection {
 public:
  explicit WatchedGloo(Members members)
      : members_(std::move(members)), detector_(*members_.job->detector) {}

  std::string name() const override { return "gloo"; }
  bool has_reduce_scatter() const override { return false; }

  c10::intrusive_ptr<c10d::Backend> backend() const override { return state_->backend; }
  Clock::duration waited() const override { return waited_; }

  void checked_barrier(Fingerprint fingerprint) override {
    run_collective([state = state_, fingerprint] {
      if (!fingerprints_match(*state, fingerprint)) throw CallMismatch();
    });
  }

  void run(Start start) override {
    run_collective(
        [state = state_, start = std::move(start), inference = c10::InferenceMode::is_enabled()] {
          const c10::InferenceMode mode(inference);
          start(*state->backend)->wait();
        });
  }

 private:
  void connect() {
    const Job& job = *members_.job;
    const bool local = job.registry && job.registry->share_loopback(members_.ranks);
    worker_.emplace();
    run_blocking(
        members_.ranks, kStoreGraceSeconds,
        [state = state_, members = Members{nullptr, members_.key, members_.ranks, members_.rank},
         store = job.store, detector = job.detector, calls = job.calls, local,
         seconds = GracePeriod::seconds()] {
          const GracePeriod grace(seconds);
          state->job_store = store->clone();
          state->store = wait_for_members(state->job_store, members, *detector, *calls, local);
        });

    members_arrived_ = true;
    run_blocking(members_.ranks, kStoreGraceSeconds,
                 [state = state_, rank = members_.rank, size = members_.size(),
                  master = local ? "127.0.0.1" : job.master_address] {
                   state->backend =
                       connect_gloo(state->store, rank, size, own_address(master), kGlooTimeout);
                   state->closed_in_children = close_in_children([](int descriptor) {
                     return is_socket_with_timeout(descriptor, kGlooTimeout);
                   });
                 });
  }

  void run_collective(std::function<void()> task) {
    const auto timed =
        c10::make_scope_exit([&, start = Clock::now()] { waited_ += Clock::now() - start; });
    if (!worker_) connect();
    ++task_count_;
    // No rank is watched for an exit: one may validly finish its part and exit first, and Gloo
    // itself detects a lost connection.
    run_blocking({}, 0, std::move(task));
  }

  /// Runs `task` on the worker. Throws if a rank in `awaited` exits, or `grace` seconds after the
  /// timeout has passed.
  void run_blocking(std::span<const int> awaited, double grace, std::function<void()> task) {
    Watchdog watchdog(detector_);
    const Deadline deadline(detector_.timeout_seconds() + std::max(grace, GracePeriod::seconds()));
    const Deadline report_at = report_delay(detector_);
    bool reported = false;
    Deadline ask_at(1);
    try {
      worker_->run(std::move(task), [&] {
        watchdog.check(awaited);
        if (task_count_ > 0 && !reported && report_at.passed()) reported = report_waiting();
        if (deadline.passed()) throw detector_.timeout(find_absent());
        // A rank of another host may have failed and yet live on, with its sockets open.
        if (!ask_at.passed()) return;
        if (const auto failure = posted_failure()) throw PeerFailure(failed_first(*failure));
        ask_at = Deadline(1);
      });
    } catch (const PeerFailure&) {
      throw;
    } catch (const CallMismatch&) {
      throw;
    } catch (const std::exception& error) {
      throw PeerFailure(explain_error(error));
    }
  }

  std::string waiting_key(int rank) const { return concat("waiting/", rank); }

  /// Records in the store which task this rank is waiting in. `set` does not block on a reply.
  bool report_waiting() {
    try {
      state_->store->set(waiting_key(members_.rank), std::to_string(task_count_));
      post_calls(*state_->job_store, *members_.job->calls);
    } catch (const std::exception&) {
      return false;  // without the store, a timeout cannot name the missing ranks
    }
    return true;
  }

  /// The world ranks of the members that have not recorded the current task in the store.
  std::vector<int> find_absent() const {
    // A store that does not answer is most likely served by a rank 0 that is stopped.
    std::vector<int> server(members_.job->store_lease.use_count() > 0 ? 1 : 0, 0);
    if (task_count_ == 0) return members_arrived_ ? std::vector<int>{} : server;
    std::vector<std::pair<int, std::string>> keys;
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (rank != members_.rank) keys.emplace_back(members_.ranks[rank], waiting_key(rank));
    }
    const auto find = [keys, store = state_->store, task = std::to_string(task_count_)] {
      std::vector<int> absent;
      for (const auto& [rank, key] : keys) {
        if (!store->check({key}) || store->get_to_str(key) != task) absent.push_back(rank);
      }
      return absent;
    };
    return ask_store(find).value_or(server);
  }

  /// The cause that a rank of another host has written to the store.
  std::optional<std::string> posted_failure() {
    if (task_count_ == 0 || members_.job->hosts.empty() || !store_answers_) return std::nullopt;
    const auto cause = ask_store([store = state_->job_store] {
      return store->check({kFailureKey}) ? store->get_to_str(kFailureKey) : "";
    });
    store_answers_ = cause.has_value();
    return cause == "" ? std::nullopt : cause;
  }

  /// Gloo reports only that a socket closed. The host registry may know which rank failed and why.
  std::string explain_error(const std::exception& error) {
    for (int attempt = 0; attempt < 3; ++attempt) {
      std::this_thread::sleep_for(kPollInterval);
      if (const auto failure = detector_.find_failure(members_.ranks)) return *failure;
    }
    if (const auto failure = posted_failure()) return failed_first(*failure);
    const int awaited = state_->awaited;
    if (awaited >= 0) {
      return concat("lost the connection to rank ", members_.ranks[awaited],
                    ", which died, failed or left early (", first_line(error), ")");
    }
    return concat(state_->backend ? "lost the connection to a rank that died or left early ("
                                  : "cannot connect; if the store's host (rank 0 or the "
                                    "launcher) still runs, check GLOO_SOCKET_IFNAME (",
                  first_line(error), ")");
  }

  Members members_;
  FailureDetector& detector_;
  std::shared_ptr<GlooState> state_ = std::make_shared<GlooState>();
  std::optional<BlockingWorker> worker_;
  Clock::duration waited_ = {};
  bool members_arrived_ = false;
  bool store_answers_ = true;
  uint64_t task_count_ = 0;  // since connecting; the same on all members
};

}  // namespace

std::unique_ptr<GlooConnection> make_gloo_connection(const Members& members) {
  return std::make_unique<WatchedGloo>(members);
}

std::unique_ptr<Transport> make_gloo_transport(const Members& members, bool reduce_in_float32) {
  return make_c10d_transport(make_gloo_connection(members), members.rank, members.size(),
                             reduce_in_float32);
}

}  // namespace shardwise::detail
