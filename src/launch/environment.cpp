#include "launch/environment.h"

#include <algorithm>
#include <vector>

#include "config/validation.h"
#include "shardwise/errors.h"
#include "transport/network.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// The names of the environment variables that one kind of launcher sets.
struct LauncherVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::vector<const char*> job_id;
};

const LauncherVariables kTorchrun = {
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}};
const LauncherVariables kOpenMpi = {"OMPI_COMM_WORLD_RANK",
                                    "OMPI_COMM_WORLD_SIZE",
                                    "OMPI_COMM_WORLD_LOCAL_RANK",
                                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                                    {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}};
const LauncherVariables kMpich = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {}};
const LauncherVariables kSlurm = {
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", {"SLURM_JOB_ID", "SLURM_STEP_ID"}};

class Reader {
 public:
  explicit Reader(const Variables& variables) : variables_(variables) {}

  std::string text(const char* name) const {
    const char* value = variables_(name);
    return value == nullptr ? "" : value;
  }
  bool has(const char* name) const { return !text(name).empty(); }

  std::optional<int> number(const char* name, int64_t min, int64_t max) const {
    if (!has(name)) return std::nullopt;
    const auto value = parse_number<int>(text(name));
    if (!value || *value < min || *value > max) {
      throw ConfigError(concat("the variable ", name, " is `", text(name),
                               "`; set it to a whole number from ", min, " to ", max));
    }
    return value;
  }

 private:
  const Variables& variables_;
};

const LauncherVariables* find_mpi_or_slurm(const Reader& reader) {
  // A batch script has SLURM_PROCID too, even without srun; only a step has its own task count.
  const bool in_step = reader.has(kSlurm.size);
  for (const LauncherVariables* launcher : {&kOpenMpi, &kMpich}) {
    if (!reader.has(launcher->rank) && !reader.has(launcher->size)) continue;
    // `srun --mpi=pmi2` sets PMI_RANK as well, but not MPICH's own variables.
    if (launcher == &kMpich && in_step && !reader.has(kMpich.local_rank)) continue;
    return launcher;
  }
  if (!in_step && reader.has("PMI_ID") && reader.has("PMI_PORT")) {
    throw ConfigError("MPICH's port mode (PMI_PORT) gives no rank count; run without -pmi-port");
  }
  return in_step ? &kSlurm : nullptr;
}

const LauncherVariables* find_launcher(const Reader& reader) {
  if (reader.has(kTorchrun.rank)) return &kTorchrun;
  const LauncherVariables* other = find_mpi_or_slurm(reader);
  if (!reader.has(kTorchrun.size)) return other;
  // Batch scripts often export WORLD_SIZE, for programs that take the rank from their launcher.
  const bool repeats = other != nullptr && reader.text(other->size) == reader.text(kTorchrun.size);
  return repeats ? other : &kTorchrun;
}

/// The first host of a Slurm list: "n007" of "n[007-009,012],m1".
std::string first_host(const std::string& list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    const size_t close = list.find(']', i);
    if (close == std::string::npos) {
      throw ConfigError("cannot read SLURM_STEP_NODELIST `" + list + "`; set MASTER_ADDR");
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = close;
  }
  return host;
}

std::string master_address(const Reader& reader, const LauncherVariables& launcher, int size) {
  std::string given = reader.text("MASTER_ADDR");
  if (std::count(given.begin(), given.end(), ':') == 1) {  // an IPv6 address has more
    throw ConfigError("the master address `" + given + "` has a port; give that as " +
                      kPortSettings);
  }
  if (!given.empty()) return given;
  if (reader.number(launcher.local_size, 1, kMaxRanks) == size) return "127.0.0.1";
  if (&launcher == &kSlurm && reader.has("SLURM_STEP_NODELIST")) {
    const std::string hosts = reader.text("SLURM_STEP_NODELIST");
    return first_host(hosts) == hosts ? "127.0.0.1" : first_host(hosts);
  }
  throw ConfigError(concat(launcher.size, " is ", size,
                           " but MASTER_ADDR is not set; set it to the host of rank 0"));
}

/// Hashes the job id to a port below the ephemeral range, so that a job's ranks agree on it and
/// different jobs rarely collide.
uint16_t port_for(const std::string& job_id) {
  if (job_id.empty()) return kDefaultPort;
  uint32_t hash = 0;
  for (const unsigned char letter : job_id) hash = (hash * 257 + letter) % 11987;
  return 20000 + hash;
}

}  // namespace

std::optional<Launch> detect_launch(const Variables& variables) {
  const Reader reader(variables);
  const LauncherVariables* launcher = find_launcher(reader);
  if (launcher == nullptr) return std::nullopt;
  if (!reader.has(launcher->rank) || !reader.has(launcher->size)) {
    const bool has_rank = reader.has(launcher->rank);
    throw ConfigError(concat("the variable ", has_rank ? launcher->rank : launcher->size,
                             " is set but ", has_rank ? launcher->size : launcher->rank,
                             " is not; set both, or neither"));
  }

  Launch launch;
  launch.size = *reader.number(launcher->size, 1, kMaxRanks);
  launch.rank = *reader.number(launcher->rank, 0, launch.size - 1);
  launch.local_rank = reader.number(launcher->local_rank, 0, kMaxRanks);
  if (launch.size == 1) return launch;
  for (const char* name : launcher->job_id) {
    if (reader.has(name)) launch.job_id += reader.text(name) + ".";
  }
  launch.master_address = master_address(reader, *launcher, launch.size);
  launch.master_port = reader.number("MASTER_PORT", 1, 65535).value_or(port_for(launch.job_id));
  launch.launcher_serves_store =
      launcher == &kTorchrun && reader.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launch.launcher_reports_exits =
      launch.launcher_serves_store && reader.text("SHARDWISE_REPORTS_EXITS") == "1";
  return launch;
}

}  // namespace shardwise::detail
