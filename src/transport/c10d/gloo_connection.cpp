#include "transport/c10d/gloo_connection.h"

#include <ATen/Functions.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <thread>

#include "transport/c10d/gloo_backend.h"
#include "transport/call_report.h"
#include "transport/liveness/blocking_worker.h"
#include "transport/network.h"
#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// After this long, a waiting rank tells the store where it is, in case the wait times out.
Deadline lateness(const Health& health) {
  return Deadline(std::min(1.0, health.timeout_seconds() / 4));
}

/// What errands use. It outlives the link if one is abandoned.
struct Connection {
  c10::intrusive_ptr<c10d::Store> job_store;
  c10::intrusive_ptr<c10d::Store> store;  // the group's own keys, on the same connection
  c10::intrusive_ptr<c10d::Backend> backend;
  std::atomic<int> awaited = -1;  // the member that a meeting is waiting on
};

/// Whether all ranks gave the same digest, in ceil(log2(size)) rounds. In each round a rank passes
/// on the least and greatest digest it has heard of, twice as far as in the round before.
bool all_agree(Connection& connection, Digest digest) {
  c10d::Backend& backend = *connection.backend;
  const int rank = backend.getRank();
  const int size = backend.getSize();
  std::vector known = {at::full({2}, static_cast<int64_t>(digest), at::kLong)};
  std::vector heard = {at::empty({2}, at::kLong)};
  auto* range = known[0].data_ptr<int64_t>();
  const auto* theirs = heard[0].data_ptr<int64_t>();
  for (int distance = 1; distance < size; distance *= 2) {
    const int from = (rank - distance + size) % size;
    const int to = (rank + distance) % size;
    connection.awaited = from;
    const auto receiving = backend.recv(heard, from, distance);
    connection.awaited = to;
    backend.send(known, to, distance)->wait();
    connection.awaited = from;
    receiving->wait();
    range[0] = std::min(range[0], theirs[0]);
    range[1] = std::max(range[1], theirs[1]);
  }
  connection.awaited = -1;
  return range[0] == range[1];
}

/// Waits for all members, and returns the group's own keys. Until Gloo has connected, a failure on
/// another host shows only in the store, so a group that is not `local` keeps looking there.
c10::intrusive_ptr<c10d::Store> call_roll(const c10::intrusive_ptr<c10d::Store>& store,
                                          const Members& members, const Health& health,
                                          const CallLog& calls, bool local) {
  std::optional late = lateness(health);
  const Deadline deadline(health.timeout_seconds());
  auto keys = c10::make_intrusive<c10d::PrefixStore>(members.key + "/gloo", store);
  RollCall roll(*keys, "roll", members.size());
  roll.take_seat(members.rank);
  roll.answer();
  if (local && roll.await_all(deadline)) return keys;
  for (std::chrono::milliseconds pause(5); !roll.is_complete();
       pause = std::min(2 * pause, 5 * kPollInterval)) {
    if (deadline.passed()) {
      std::vector<int> absent = roll.absentees();
      for (int& member : absent) member = members.ranks[member];
      throw health.timeout(absent);
    }
    if (late && late->passed()) {
      post_calls(*store, calls);
      late.reset();
    }
    if (store->check({kFailureKey}) && !roll.is_complete()) {
      throw Stall(failed_first(store->get_to_str(kFailureKey)));
    }
    std::this_thread::sleep_for(pause);
  }
  return keys;
}

class GlooLink final : public Link {
 public:
  explicit GlooLink(Members members)
      : members_(std::move(members)), health_(*members_.job->health) {}

  std::string name() const override { return "gloo"; }
  bool has_reduce_scatter() const override { return false; }

  Clock::duration waited() const override { return waited_; }

  void meet(Digest digest) override {
    perform([connection = connection_, digest] {
      if (!all_agree(*connection, digest)) throw Disagreement();
    });
  }

  void run(Start start) override {
    perform([connection = connection_, start = std::move(start),
             inference = c10::InferenceMode::is_enabled()] {
      const c10::InferenceMode mode(inference);
      start(*connection->backend)->wait();
    });
  }

 private:
  void connect() {
    const Job& job = *members_.job;
    const bool local = job.board && job.board->share_loopback(members_.ranks);
    courier_.emplace();
    attend(members_.ranks, kStoreGraceSeconds,
           [connection = connection_,
            members = Members{nullptr, members_.key, members_.ranks, members_.rank},
            store = job.store, health = job.health, calls = job.calls, local] {
             connection->job_store = store->clone();
             connection->store = call_roll(connection->job_store, members, *health, *calls, local);
           });
    // Our own deadline comes first, so that it can name the absent ranks.
    const auto limit = Deadline(health_.timeout_seconds() + 4 * kStoreGraceSeconds).left();
    roll_called_ = true;
    attend(members_.ranks, kStoreGraceSeconds,
           [connection = connection_, rank = members_.rank, size = members_.size(), limit,
            master = local ? "127.0.0.1" : job.master_address] {
             connection->backend =
                 connect_gloo(connection->store, rank, size, own_address(master), limit);
           });
  }

  void perform(std::function<void()> errand) {
    const auto timed =
        c10::make_scope_exit([&, start = Clock::now()] { waited_ += Clock::now() - start; });
    if (!courier_) connect();
    ++errands_;
    // Nobody is awaited by name: a rank may finish its part and go, and Gloo sees the rest.
    attend({}, 0, std::move(errand));
  }

  /// Runs a blocking errand, for at most `grace` seconds past the timeout.
  void attend(std::span<const int> awaited, double grace, std::function<void()> errand) {
    Watch watch(health_);
    const Deadline deadline(health_.timeout_seconds() + grace);
    const Deadline late = lateness(health_);
    bool signed_in = false;
    try {
      courier_->run(std::move(errand), [&] {
        watch.check(awaited);
        if (errands_ > 0 && !signed_in && late.passed()) signed_in = sign_in();
        if (deadline.passed()) throw health_.timeout(find_absent());
      });
    } catch (const Stall&) {
      throw;
    } catch (const Disagreement&) {
      throw;
    } catch (const std::exception& error) {
      throw Stall(explain(error));
    }
  }

  std::string waiting_key(int rank) const { return concat("waiting/", rank); }

  /// Notes in the store which errand this rank is stuck in. `set` does not wait for an answer.
  bool sign_in() {
    try {
      connection_->store->set(waiting_key(members_.rank), std::to_string(errands_));
      post_calls(*connection_->job_store, *members_.job->calls);
    } catch (const std::exception&) {
      return false;  // without the store, a timeout names nobody
    }
    return true;
  }

  /// The members that never signed in to this errand, as far as the store can tell.
  std::vector<int> find_absent() const {
    // A store that does not answer is most likely served by a rank 0 that is stopped.
    std::vector<int> server(members_.job->store_lease.use_count() > 0 ? 1 : 0, 0);
    if (errands_ == 0) return roll_called_ ? std::vector<int>{} : server;
    std::vector<std::pair<int, std::string>> keys;
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (rank != members_.rank) keys.emplace_back(members_.ranks[rank], waiting_key(rank));
    }
    const auto absent = std::make_shared<std::vector<int>>();
    const Deadline patience(1);
    try {
      Courier().run(
          [absent, keys, store = connection_->store, errand = std::to_string(errands_)] {
            for (const auto& [rank, key] : keys) {
              if (!store->check({key}) || store->get_to_str(key) != errand) absent->push_back(rank);
            }
          },
          [&] {
            if (patience.passed()) throw Stall("the store does not answer");
          });
    } catch (const std::exception&) {
      return server;
    }
    return *absent;
  }

  /// Gloo knows only of a closed socket. The board may know whose, and why.
  std::string explain(const std::exception& error) const {
    for (int look = 0; look < 3; ++look) {
      std::this_thread::sleep_for(kPollInterval);
      if (const auto trouble = health_.trouble(members_.ranks)) return *trouble;
    }
    const int awaited = connection_->awaited;
    if (awaited >= 0) {
      return concat("lost the connection to rank ", members_.ranks[awaited],
                    ", which died, failed or left early (", first_line(error), ")");
    }
    return concat(connection_->backend ? "lost the connection to a rank that died or left early ("
                                       : "cannot connect; if the store's host (rank 0 or the "
                                         "launcher) still runs, check GLOO_SOCKET_IFNAME (",
                  first_line(error), ")");
  }

  Members members_;
  Health& health_;
  std::shared_ptr<Connection> connection_ = std::make_shared<Connection>();
  std::optional<Courier> courier_;
  Clock::duration waited_ = {};
  bool roll_called_ = false;
  uint64_t errands_ = 0;  // since connecting; the same on all members
};

}  // namespace

std::unique_ptr<Link> make_gloo_link(const Members& members) {
  return std::make_unique<GlooLink>(members);
}

}  // namespace shardwise::detail
