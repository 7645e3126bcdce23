#include "launch/store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <map>
#include <mutex>

#include "launch/store_server.h"
#include "shardwise/errors.h"
#include "transport/liveness/blocking_worker.h"
#include "transport/liveness/fork_safety.h"
#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// How long a process that serves the store waits at exit for the other ranks to release it.
constexpr double kLingerSeconds = 30;
constexpr double kLingerAfterFailureSeconds = 1;
/// How long a rank waits for the store before it says so.
constexpr double kQuietSeconds = 20;

std::string lease_key(int rank) { return concat("released/", rank); }

std::string name_server(const Launch& launch) {
  return concat(launch.launcher_serves_store ? "the launcher" : "rank 0", " at ",
                launch.master_address, ":", launch.master_port);
}

/// Waits until the store's port is open. c10d's client would wait too, but prints a stack trace for
/// each attempt.
void await_server(const Launch& launch, double timeout_seconds) {
  const Deadline deadline(timeout_seconds);
  std::optional warn_at = Deadline(std::min(kQuietSeconds, timeout_seconds / 2));
  std::chrono::milliseconds pause(5);
  while (const auto problem = try_connecting(launch.master_address, launch.master_port)) {
    if (deadline.passed()) throw PeerFailure(concat(*problem, ", for ", timeout_seconds, " s"));
    if (warn_at && warn_at->passed()) {
      TORCH_WARN("rank ", launch.rank, " is still waiting for ", name_server(launch), " (",
                 *problem, ")");
      warn_at.reset();
    }
    std::this_thread::sleep_for(std::min(pause, deadline.left()));
    pause = std::min(pause * 3 / 2, 10 * kPollInterval);
  }
}

/// The stores that this process serves, and the jobs that rely on them.
class StoreServers {
 public:
  static StoreServers& instance() {
    static std::mutex mutex;
    static std::shared_ptr<StoreServers> servers;
    const std::lock_guard lock(mutex);
    if (!servers || servers->owner_.is_inherited()) servers = make_process_owned<StoreServers>();
    return *servers;
  }

  void serve(const std::string& address, uint16_t port) {
    const std::lock_guard lock(mutex_);
    if (servers_.contains(port)) return;
    servers_.try_emplace(port, address, listen_on(address, port));
    closed_in_children_.push_back(
        close_in_children([port](int descriptor) { return is_socket_on_port(descriptor, port); }));
  }

  void keep_alive_for(const Job& job, int world_size) {
    const std::lock_guard lock(mutex_);
    std::erase_if(clients_,
                  [](const Clients& earlier) { return earlier.store->check(earlier.keys); });
    Clients clients{job.store, {}, job.detector->first_failure()};
    for (int rank = 1; rank < world_size; ++rank) clients.keys.push_back(lease_key(rank));
    clients_.push_back(std::move(clients));
  }

  ~StoreServers() {
    const Deadline limit(kLingerSeconds);
    const Deadline short_limit(kLingerAfterFailureSeconds);
    try {
      for (const Clients& clients : clients_) {
        while (!clients.store->check(clients.keys) &&
               !(clients.failure->has_happened ? short_limit : limit).passed()) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
      }
    } catch (const std::exception&) {
      return;  // the store is broken, so there is no reason to keep it up
    }
  }

 private:
  struct Clients {
    c10::intrusive_ptr<c10d::Store> store;
    std::vector<std::string> keys;
    std::shared_ptr<const FirstFailure> failure;
  };

  OwningProcess owner_;
  std::mutex mutex_;
  std::map<uint16_t, StoreServer> servers_;
  std::vector<std::shared_ptr<void>> closed_in_children_;
  std::vector<Clients> clients_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, double timeout_seconds) {
  if (launch.rank == 0 && !launch.launcher_serves_store) {
    StoreServers::instance().serve(launch.master_address, launch.master_port);
  }
  c10d::TCPStoreOptions options;
  options.port = launch.master_port;
  options.waitWorkers = false;
  options.timeout = Deadline(std::min(timeout_seconds + kStoreGraceSeconds, 1e6)).left();
  const auto store = std::make_shared<c10::intrusive_ptr<c10d::Store>>();
  const Deadline deadline(timeout_seconds + 1);  // `await_server` knows the cause, so it goes first
  try {
    BlockingWorker().run(
        [store, options, launch, timeout_seconds] {
          await_server(launch, timeout_seconds);
          *store = c10::make_intrusive<c10d::TCPStore>(launch.master_address, options);
        },
        [&] {
          if (deadline.passed()) throw PeerFailure(concat("no answer in ", timeout_seconds, " s"));
        });
  } catch (const std::exception& error) {
    throw PeerError(concat("start-up (rank ", launch.rank, "): cannot reach ", name_server(launch),
                           " (", first_line(error),
                           "); check that it runs, and MASTER_ADDR and MASTER_PORT"));
  }
  return c10::make_intrusive<c10d::PrefixStore>(launch.job_id, *store);
}

std::shared_ptr<void> lease_store(const Job& job, int world_size) {
  if (job.rank == 0) {
    StoreServers::instance().keep_alive_for(job, world_size);
    return nullptr;
  }
  return {nullptr, [store = job.store, rank = job.rank](void*) {
            try {
              store->set(lease_key(rank), "");  // needs no answer, so it cannot block
            } catch (const std::exception&) {
              return;  // rank 0 has already exited
            }
          }};
}

}  // namespace shardwise::detail
