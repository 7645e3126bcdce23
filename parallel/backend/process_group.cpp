#include "parallel/backend/process_group.h"

#include <ATen/Parallel.h>

#include <fstream>
#include <numeric>

#include "launch/rendezvous.h"
#include "shardwise/errors.h"
#include "transport/hosts/host_transport.h"

namespace shardwise::detail {
namespace {

void check_setup(const BackendSetup& setup) {
  check_given_store("make_c10d_backend", setup.store.get(), setup.rank, setup.size);
  if (setup.timeout.count() <= 0) {
    throw ConfigError(concat("a process group's timeout is ", setup.timeout.count(),
                             " ms; give one of 1 ms or more"));
  }
}

/// Whether this rank runs under the same kernel as the first, as containers on one machine do.
bool is_on_first_machine(Rendezvous& rendezvous, const Members& members) {
  std::string machine;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> machine;
  if (members.rank == 0) rendezvous.publish("machine", machine);
  return !machine.empty() && rendezvous.fetch("machine", members.ranks.front()) == machine;
}

void warn_of_fallback(Rendezvous& rendezvous, const Members& members,
                      const std::optional<Region>& region) {
  const Job& job = *members.job;
  const int first = members.ranks.front();
  const bool is_apart =
      !job.hosts.empty() && is_on_first_machine(rendezvous, members) && !job.is_here(first);
  if (lacks_shared_memory(members, region)) {
    TORCH_WARN_ONCE("Shardwise uses Gloo on rank ", job.rank,
                    ", which is slower, because /dev/shm ",
                    "is full or missing; make room there (in Docker, with --shm-size)");
  } else if (is_apart) {
    TORCH_WARN_ONCE(
        "ranks ", first, " and ", job.rank, " are on one machine but do not share a ",
        "/dev/shm, so Shardwise uses Gloo between them, which is slower; give them one ",
        "(in Docker, with --ipc)");
  }
}

void connect_now(GroupConnections& group) {
  group.communicator->run("start-up", 0, [&](CallContext& call) {
    group.gloo->run([](c10d::Backend& gloo) { return gloo.barrier(); });
    call.host().checked_barrier(call.fingerprint());
  });
}

}  // namespace

std::shared_ptr<GroupConnections> connect_process_group(const BackendSetup& setup) {
  check_setup(setup);
  std::vector<int> ranks = setup.world_ranks;
  const std::string name = ranks.empty() ? "world" : name_ranks(ranks);
  if (ranks.empty()) {
    ranks.resize(setup.size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  auto group = make_process_owned<GroupConnections>();
  if (setup.size == 1) {
    group->communicator = Communicator::single_rank(name, ranks[0], c10::kCPU);
    return group;
  }

  at::get_num_threads();  // this starts OpenMP, which needs a page of /dev/shm before we fill it
  Rendezvous rendezvous(setup.store->clone(),
                        {.rank = setup.rank,
                         .size = setup.size,
                         .timeout_seconds = in_seconds(setup.timeout),
                         .settings = setup.world_ranks.empty() ? concat(setup.size, " ranks")
                                                               : "the ranks " + join(ranks),
                         .world_ranks = ranks});
  rendezvous.job()->master_address = address_of(setup.store);
  const Members members{rendezvous.job(), "group", ranks, setup.rank, /*is_independent=*/true};
  const std::optional<Region> region = rendezvous.share_region(members);
  warn_of_fallback(rendezvous, members, region);
  rendezvous.finish();

  group->communicator = std::make_shared<Communicator>(
      Communicator::Options{.name = name,
                            .members = members,
                            .reduce_in_float32 = true,
                            .host = make_host_transport(members, region, true)});
  group->gloo = make_gloo_connection({members.job, "inner", ranks, setup.rank});
  connect_now(*group);
  return group;
}

}  // namespace shardwise::detail
