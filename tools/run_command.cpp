#include "run_command.h"

#include <fcntl.h>
#include <unistd.h>

#include "config/validation.h"
#include "cores.h"
#include "launch/environment.h"
#include "launch/store_server.h"
#include "shardwise/errors.h"
#include "supervisor.h"
#include "transport/network.h"
#include "util/text.h"

namespace shardwise::tools {
namespace {

using detail::concat;

void check_options(const RunOptions& options) {
  if (options.command.empty())
    throw ConfigError("give a program: shardwise run -n N -- PROGRAM ARGS");
  if (options.command[0].starts_with('-')) {
    throw ConfigError("unknown option `" + options.command[0] + "`; see shardwise run --help");
  }
  if (options.host() >= options.host_count()) {
    throw ConfigError(concat("--node-rank is ", options.host(), " but --nodes is ",
                             options.host_count(), "; number the hosts from 0"));
  }
  if (options.host_count() > 1 && options.master_address.empty()) {
    throw ConfigError(
        "several hosts need --master-addr, the address of the one with --node-rank 0");
  }
  if (options.host_count() > 1 && !options.node_rank) {
    throw ConfigError("several hosts need --node-rank, this one's number from 0");
  }
  if (!options.nodes && !options.master_address.empty() &&
      !detail::is_loopback(options.master_address)) {
    throw ConfigError("--master-addr is for several hosts; give --nodes too, even if it is 1");
  }
  if (int64_t{options.host_count()} * options.ranks > detail::kMaxRanks) {
    throw ConfigError(concat("a job has at most ", detail::kMaxRanks, " ranks"));
  }
}

/// This process's environment, with torchrun's variables set for the job. They replace any that an
/// outer launcher set.
Environment job_environment(const RunOptions& options, bool we_serve, int threads) {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const size_t equals = text.find('=');
    if (equals == std::string::npos || text.starts_with("TORCHELASTIC_")) continue;
    variables[text.substr(0, equals)] = text.substr(equals + 1);
  }
  variables["WORLD_SIZE"] = variables["ROLE_WORLD_SIZE"] =
      concat(options.host_count() * options.ranks);
  variables["LOCAL_WORLD_SIZE"] = concat(options.ranks);
  variables["GROUP_RANK"] = concat(options.host());
  variables["GROUP_WORLD_SIZE"] = concat(options.host_count());
  variables["ROLE_NAME"] = "default";
  variables["MASTER_ADDR"] = options.master_address;
  variables["MASTER_PORT"] = concat(options.master_port);
  variables["TORCHELASTIC_RUN_ID"] = "none";
  variables["TORCHELASTIC_RESTART_COUNT"] = variables["TORCHELASTIC_MAX_RESTARTS"] = "0";
  variables["TORCHELASTIC_USE_AGENT_STORE"] = we_serve ? "True" : "False";
  variables["SHARDWISE_REPORTS_EXITS"] = we_serve ? "1" : "0";
  // LibTorch reads both, so a user's choice of either one decides.
  if (!variables.contains("OMP_NUM_THREADS") && !variables.contains("MKL_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] = concat(threads);
  }
  return variables;
}

/// Opens /dev/null on any of descriptors 0 to 2 that is closed. Otherwise a socket or pipe of ours
/// would get that number, and receive the output.
void fill_standard_descriptors() {
  int spare = -1;
  do {
    spare = open("/dev/null", O_RDWR);
  } while (spare >= 0 && spare <= STDERR_FILENO);
  close(spare);
}

/// A write to a terminal that nobody reads blocks, even after `poll` has found some room. The
/// terminal is opened anew, because a flag on the inherited descriptor would also affect the shell.
void unblock_terminal(int descriptor) {
  const char* name = ttyname(descriptor);
  if (name == nullptr) return;
  const int reopened = open(name, O_WRONLY | O_NONBLOCK | O_NOCTTY);
  if (reopened < 0) return;
  dup2(reopened, descriptor);
  close(reopened);
}

}  // namespace

int run_job(RunOptions options) {
  check_options(options);
  fill_standard_descriptors();
  unblock_terminal(STDOUT_FILENO);
  unblock_terminal(STDERR_FILENO);
  // On one host we hold the port from the start, so launches never race for one. On several, the
  // port is agreed beforehand and rank 0 serves the store, since it knows when all are done.
  const bool we_serve = options.host_count() == 1;
  std::optional<detail::Listener> listener;
  if (we_serve) {
    options.master_address = "127.0.0.1";
    listener = detail::listen_on(options.master_address, options.master_port);
    options.master_port = listener->port;
  } else if (options.master_port == 0) {
    options.master_port = detail::kDefaultPort;
  }

  const auto shares = share_cores(usable_cores(), cpu_quota(), options.ranks);
  Environment variables = job_environment(options, we_serve, shares[0].threads);
  Supervisor supervisor(options.shutdown_seconds);
  for (int local = 0; local < options.ranks; ++local) {
    const int rank = options.host() * options.ranks + local;
    variables["RANK"] = variables["ROLE_RANK"] = concat(rank);
    variables["LOCAL_RANK"] = concat(local);
    supervisor.start({rank, options.command, variables,
                      options.bind ? shares[local].cpus : std::vector<int>{}, options.label});
  }
  if (!we_serve) return supervisor.wait([](int) {});
  // The server starts a thread, so it must start after all ranks have been forked.
  const detail::StoreServer server(options.master_address, *listener);
  const auto launch = detail::detect_launch([&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  });
  bool reported = false;
  return supervisor.wait([&](int rank) {
    if (!std::exchange(reported, true)) server.report_exit(launch->job_id, rank);
  });
}

}  // namespace shardwise::tools
