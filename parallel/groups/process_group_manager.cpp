#include "shardwise/parallel/process_group_manager.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <cstdlib>
#include <map>

#include "config/grid.h"
#include "config/validation.h"
#include "launch/device.h"
#include "launch/libtorch_version.h"
#include "launch/rendezvous.h"
#include "launch/store.h"
#include "parallel/groups/communicator_factory.h"
#include "parallel/groups/zero_setup.h"
#include "shardwise/cpu_kernels.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise {

using detail::concat;
using detail::Grid;

struct ProcessGroupManager::State {
  explicit State(Layout layout) : layout(std::move(layout)) { detail::check_libtorch_version(); }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    if (job && std::uncaught_exceptions() > exceptions_at_start) {
      job->detector->fail(detail::threw_exception(job->rank));
    } else {
      zero_setup->warn_if_missing();
    }
  }

  void start_alone(const Grid& grid) {
    for (const auto& name : grid.names())
      add(name, detail::Communicator::single_rank(name, 0, device));
    find_pipeline(0);
  }

  void find_pipeline(int rank) {
    pipeline = layout.pipeline ? groups.at("pipeline")
                               : Group(detail::Communicator::single_rank("pipeline", rank, device));
  }

  void start(const detail::Launch& launch, const c10::intrusive_ptr<c10d::Store>& store,
             bool rank_0_serves) {
    const auto gpus = detail::Gpus::detect();
    std::string kernels;
    std::optional<Grid> grid;
    detail::RankInfo info{launch.rank, launch.size, layout.timeout_seconds, {}};
    info.watch_exits = launch.launcher_reports_exits;
    try {
      grid.emplace(layout, launch.size);
      kernels = kernels_of(launch.rank);
      // Consecutive world ranks get different GPUs too, if the launcher names no local rank.
      device = detail::choose_device(layout, launch.local_rank.value_or(launch.rank), gpus);
      info.settings = concat(describe(layout, *grid), "device: ", device.type(), "\n");
    } catch (const ConfigError& error) {
      if (launch.size == 1) throw;
      info.problem = error.what();  // sent to all ranks, or they would wait for this one
    }
    if (device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
      if (!layout.share_gpus) info.claim = detail::gpu_identity(device);
      info.claim_conflict = concat(
          "rank ", launch.rank, " would share ", device, " with another rank (its host shows ",
          gpus.count, " GPUs); start one rank a GPU, or write `share_gpus: true` or `device: cpu`");
    }
    if (launch.size == 1) return start_alone(*grid);

    // This also starts OpenMP, which needs a page of /dev/shm and aborts if we have filled it.
    const int threads = at::get_num_threads();
    detail::Rendezvous rendezvous(store, info);
    job = rendezvous.job();
    job->size = launch.size;
    job->master_address = launch.master_address;
    detail::watch_backward_passes(launch.rank);
    if (rank_0_serves) job->store_lease = detail::lease_store(*job, launch.size);
    connect(*grid, rendezvous, detail::uses_nccl(layout, device, gpus));
    if (device.is_cpu()) {
      compare_threads(threads, rendezvous);
      compare_kernels(kernels, rendezvous);
    }
    rendezvous.finish();
    if (groups.at("data").size() > 1) zero_setup = std::make_shared<detail::ZeroSetup>(layout.zero);
    detail::settle_backward_passes(detail::failed_backward_passes());  // all ranks start afresh
    const bool needs_store = std::any_of(groups.begin(), groups.end(), [](const auto& entry) {
      return entry.second.size() > 1 && entry.second.backend() != "shm";
    });
    if (!needs_store) job->store_lease.reset();
  }

  void compare_threads(int threads, detail::Rendezvous& rendezvous) const {
    if (job->rank == 0) return rendezvous.publish("threads", concat(threads));
    const std::string first = rendezvous.fetch("threads", 0);
    if (first == concat(threads)) return;
    TORCH_WARN_ONCE("rank ", job->rank, " has ", threads, " threads and rank 0 has ", first,
                    ". Some sums round by thread count, so replicas may drift; give all ranks one "
                    "OMP_NUM_THREADS.");
  }

  /// All ranks get the error, though only one host may have its cause.
  static std::string kernels_of(int rank) {
    try {
      return cpu_kernels();
    } catch (const ConfigError& error) {
      throw ConfigError(concat("on rank ", rank, ", ", error.what()));
    }
  }

  void compare_kernels(const std::string& kernels, detail::Rendezvous& rendezvous) const {
    if (job->rank == 0) return rendezvous.publish("kernels", kernels);
    const std::string first = rendezvous.fetch("kernels", 0);
    if (first == kernels) return;
    TORCH_WARN_ONCE("rank ", job->rank, " has the CPU kernels `", kernels, "` and rank 0 has `",
                    first,
                    "`. They round differently, so replicas may drift; give all ranks one "
                    "SHARDWISE_KERNELS, such as avx2.");
  }

  void connect(const Grid& grid, detail::Rendezvous& rendezvous, bool use_nccl) {
    // Axes come first, starting with tensor: if /dev/shm is short, the first groups get the most.
    std::vector<std::string> names;
    for (const auto& axis : grid.axes()) names.push_back(axis.name);
    for (const auto& name : grid.names()) {
      if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
    }
    const auto members_of = [&](const std::string& name) {
      std::vector<int> ranks = grid.members(name, job->rank);
      const auto rank = std::lower_bound(ranks.begin(), ranks.end(), job->rank) - ranks.begin();
      std::string key = concat("group/", name, "/", ranks.front());
      return detail::Members{job, std::move(key), std::move(ranks), static_cast<int>(rank)};
    };

    const auto factory = std::make_shared<detail::CommunicatorFactory>(
        layout, members_of("world"), grid.axes().back().stride, device, use_nccl);
    for (const auto& name : names) {
      const detail::Members members = members_of(name);
      const std::string shown = Grid::shown(name);
      if (members.size() == 1) {
        add(name, detail::Communicator::single_rank(shown, job->rank, device));
        continue;
      }
      job->calls->add_group(shown, members.ranks);
      const auto region =
          factory->can_share_memory(members) ? rendezvous.share_region(members) : std::nullopt;
      add(name, factory->connect(shown, members, region));
    }
    for (const auto& axis : grid.axes()) {
      if (axis.size > 1) axes.push_back(groups.at(axis.name));
    }
    groups.erase(Grid::kRest);
    find_pipeline(job->rank);
  }

  void add(const std::string& name, std::shared_ptr<detail::Communicator> communicator) {
    groups.emplace(name, Group(std::move(communicator)));
  }

  Layout layout;
  c10::Device device = c10::kCPU;
  std::shared_ptr<detail::Job> job;  // null for one rank
  std::map<std::string, Group> groups;
  Group pipeline;
  std::vector<Group> axes;
  std::shared_ptr<detail::ZeroSetup> zero_setup = std::make_shared<detail::ZeroSetup>(0);
  int exceptions_at_start = std::uncaught_exceptions();
};

ProcessGroupManager::ProcessGroupManager(const Layout& layout)
    : state_(detail::make_process_owned<State>(layout)) {
  const auto found = detail::detect_launch([](const char* name) { return std::getenv(name); });
  const detail::Launch launch = found.value_or(detail::Launch{});
  c10::intrusive_ptr<c10d::Store> store;
  if (launch.size > 1) {
    if (!(layout.timeout_seconds > 0)) detail::validate(layout);
    store = detail::open_store(launch, layout.timeout_seconds);
  }
  state_->start(launch, store, !launch.launcher_serves_store);
  if (!found) {
    TORCH_WARN_ONCE("no launcher was found, so Shardwise runs on one rank; start more with ",
                    "`shardwise run -n N -- PROGRAM`, torchrun, srun or mpirun");
  }
}

ProcessGroupManager::ProcessGroupManager(const Layout& layout,
                                         const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                         int size)
    : state_(detail::make_process_owned<State>(layout)) {
  detail::check_given_store("ProcessGroupManager", store.get(), rank, size);
  if (!(layout.timeout_seconds > 0)) detail::validate(layout);
  detail::Launch launch;
  launch.rank = rank;
  launch.size = size;
  launch.master_address = detail::address_of(store);
  state_->start(launch, size > 1 ? store->clone() : store, false);
}

ProcessGroupManager ProcessGroupManager::alone(const Layout& layout, c10::Device device) {
  Layout one = layout;
  one.data = one.model = one.tensor = 1;
  for (auto& axis : one.axes) axis.second = 1;
  if (one.pipeline) one.pipeline = 1;
  one.pipeline_layers.clear();
  ProcessGroupManager manager;
  manager.state_ = std::make_shared<State>(one);
  manager.state_->device = device;
  manager.state_->start_alone(Grid(one, 1));
  return manager;
}

const Group& ProcessGroupManager::group(ParallelMode mode) const {
  return group(detail::kModeNames.at(static_cast<size_t>(mode)));
}

const Group& ProcessGroupManager::group(const std::string& name) const {
  const auto found = state_->groups.find(name);
  if (found != state_->groups.end()) return found->second;
  if (name == "pipeline") return pipeline();
  std::vector<std::string> names;
  for (const auto& entry : state_->groups) names.push_back(entry.first);
  throw ConfigError(concat("there is no group '", name, "'; use one of ", detail::join(names),
                           ", or add it to the layout's `axes` or `groups`"));
}

const Group& ProcessGroupManager::pipeline() const { return state_->pipeline; }

const std::vector<Group>& ProcessGroupManager::axes() const { return state_->axes; }

c10::Device ProcessGroupManager::device() const { return state_->device; }

const Layout& ProcessGroupManager::layout() const { return state_->layout; }

const std::shared_ptr<detail::ZeroSetup>& ProcessGroupManager::zero_setup() const {
  return state_->zero_setup;
}

void ProcessGroupManager::abort() const {
  if (const auto& job = state_->job)
    job->detector->fail(concat("rank ", job->rank, " called abort()"));
}

}  // namespace shardwise
