#include "memory_check.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "memory_estimate.h"

namespace lm {
namespace {

/// The estimate is meant to be within this share of the truth.
constexpr double kEstimateError = 0.15;
/// On the CPU: the code and buffers that training first touches, and the gaps between tensors.
constexpr double kRuntimeBytes = 60e6;
constexpr double kGapShare = 0.02;

/// A figure in kB from a file of /proc, in bytes.
double proc_bytes(const char* file, const std::string& key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(key + ":")) return 1024 * std::stod(line.substr(key.size() + 1));
  }
  throw std::runtime_error(c10::str(file, " has no ", key));
}

double over_ranks(double value, sw::ReduceOp op, const sw::ProcessGroupManager& groups) {
  const Tensor all = at::scalar_tensor(value, at::kDouble);
  for (const sw::Group& axis : groups.axes()) sw::all_reduce_(all, axis, op);
  return all.item<double>();
}

/// This rank's share of its host's or its GPU's memory, with the `resident` bytes that it has.
double available_bytes(double resident, const sw::ProcessGroupManager& groups) {
  const c10::Device device = groups.device();
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string place = c10::str(host.data(), " ", device);
  const auto sharers = static_cast<double>(std::ranges::count_if(
      sw::all_gather_object(place, groups.world()),
      [&](const c10::IValue& other) { return other.toStringRef() == place; }));
  if (device.is_cuda()) {
    return static_cast<double>(
               at::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).first) /
           sharers;
  }
  const double on_host = proc_bytes("/proc/meminfo", "MemAvailable") / sharers + resident;
  double container = 0;  // the file says "max" if there is no limit
  return std::ifstream("/sys/fs/cgroup/memory.max") >> container
             ? std::min(on_host, container / sharers)
             : on_host;
}

std::string gigabytes(double bytes) { return c10::str(std::round(bytes / 1e7) / 100, " GB"); }

RunShape shape_of(const sw::models::Config& config, const TrainingPlan& plan,
                  const Settings& settings, const sw::ProcessGroupManager& groups) {
  constexpr int64_t kMaxStepsRead = 100'000;
  int64_t length = 0;
  int64_t rows = 0;
  for (int64_t step = 0; step < std::min(plan.steps(), kMaxStepsRead); ++step) {
    const auto all = plan.rows_of(step);
    length = std::max(length, plan.training().length(all.front()));
    rows = std::max(rows, std::ssize(all));
  }
  int64_t adapters = 0;
  if (const auto file = settings.folder / "adapter_model.safetensors"; exists(file)) {
    adapters = static_cast<int64_t>(file_size(file) / sizeof(float));
  } else if (settings.has_lora()) {
    adapters = count_adapter_values(config, sw::models::adapter_plan(config, settings.lora));
  }
  const std::string& context = settings.options.context_group;
  RunShape run{config,
               settings.options,
               groups.tensor().size(),
               groups.data().size(),
               groups.layout().zero,
               adapters,
               std::min(rows, settings.rows_a_pass()),
               length,
               settings.rows_a_pass() < settings.batch,
               plan.steps() > 1,
               rows,
               sw::models::blocks_by_stage(config, groups),
               runs_as_pipeline(settings, groups),
               groups.layout().pipeline_schedule == "zero_bubble",
               context.empty() ? 1 : groups.group(context).size(),
               groups.group(settings.options.expert_group).size()};
  run.options.int8 = run.options.int8 || config.is_int8;
  return run;
}

using Change = std::pair<std::string, std::function<void(RunShape&)>>;

/// Those that leave the result alone come first.
std::vector<Change> changes_that_save_memory(const RunShape& now) {
  std::vector<Change> all;
  if (!now.options.recompute)
    all.emplace_back("--recompute", [](RunShape& run) { run.options.recompute = true; });
  if (now.rows > now.data_ranks) {
    all.emplace_back(c10::str("--micro-batch ", now.data_ranks), [](RunShape& run) {
      run.rows = run.data_ranks;
      run.accumulates = true;
    });
  }
  for (int64_t stage = now.zero + 1; now.data_ranks > 1 && stage <= 3; ++stage) {
    all.emplace_back(c10::str("`zero: ", stage, "` in the --layout"),
                     [stage](RunShape& run) { run.zero = stage; });
  }
  if (now.is_pipeline && now.is_zero_bubble) {
    all.emplace_back("`pipeline_schedule: 1f1b` in the --layout",
                     [](RunShape& run) { run.is_zero_bubble = false; });
  }
  if (now.tensor_ranks > 1 && !now.options.sequence_parallel) {
    all.emplace_back("--sequence-parallel",
                     [](RunShape& run) { run.options.sequence_parallel = true; });
  }
  if (now.options.dtype == at::kFloat) {
    all.emplace_back("--dtype bfloat16", [](RunShape& run) { run.options.dtype = at::kBFloat16; });
  }
  const int64_t adapters =
      now.adapter_values > 0
          ? now.adapter_values
          : count_adapter_values(now.config, sw::models::adapter_plan(now.config, {.rank = 16}));
  const std::string lora = now.adapter_values > 0 ? "" : "--lora 16 ";
  if (!lora.empty())
    all.emplace_back("--lora 16", [adapters](RunShape& run) { run.adapter_values = adapters; });
  if (!now.options.int8) {
    all.emplace_back(lora + "--int8", [adapters](RunShape& run) {
      run.adapter_values = adapters;
      run.options.int8 = true;
    });
  }
  return all;
}

/// The sets of changes that fit, and of which no part would.
std::string advice(const RunShape& now, const std::function<double(const RunShape&)>& need,
                   double available) {
  constexpr size_t kMaxListed = 5;
  const std::vector<Change> changes = changes_that_save_memory(now);
  std::vector<unsigned> fitting;
  std::string text;
  double least = need(now);
  for (unsigned set = 1; set < 1U << changes.size() && fitting.size() < kMaxListed; ++set) {
    if (std::ranges::any_of(fitting, [&](unsigned part) { return (set & part) == part; })) continue;
    RunShape run = now;
    std::vector<std::string> names;
    for (size_t i = 0; i < changes.size(); ++i) {
      if ((set >> i & 1) == 0) continue;
      changes[i].second(run);
      names.push_back(changes[i].first);
    }
    least = std::min(least, need(run));
    if (need(run) > available) continue;
    fitting.push_back(set);
    text += c10::str("\n  ", c10::Join(", ", names), ": ", gigabytes(need(run)));
  }
  if (!fitting.empty()) return "Each of these would fit:" + text;
  return "No options would fit, since the least is " + gigabytes(least) +
         ". Take a shorter --window, more hosts or a smaller model.";
}

}  // namespace

void check_memory(const sw::models::Config& config, const TrainingPlan& plan,
                  const Settings& settings, const sw::ProcessGroupManager& groups) {
  const bool on_cpu = groups.device().is_cpu();
  const double resident =
      on_cpu ? over_ranks(proc_bytes("/proc/self/status", "VmRSS"), sw::ReduceOp::Max, groups) : 0;
  const auto need = [&](const RunShape& run) {
    return estimate_memory(run).total() * (1 + kGapShare) + (on_cpu ? resident + kRuntimeBytes : 0);
  };
  const double available = settings.memory > 0 ? settings.memory
                                               : over_ranks(available_bytes(resident, groups),
                                                            sw::ReduceOp::Min, groups);
  const RunShape run = shape_of(config, plan, settings, groups);
  const MemoryEstimate parts = estimate_memory(run);
  const bool is_first = groups.world().rank() == 0;
  if (is_first) {
    std::printf("memory: each rank will need about %s, and has %s\n", gigabytes(need(run)).c_str(),
                gigabytes(available).c_str());
    std::printf(
        "  at the peak: weights %.2f, gradients %.2f, optimizer %.2f, activations %.2f, the rest "
        "%.2f\n",
        parts.weights / 1e9, parts.gradients / 1e9, parts.optimizer / 1e9, parts.activations / 1e9,
        (need(run) - parts.total()) / 1e9);
  }
  if (need(run) <= available) return;
  const bool may_fit = need(run) <= available * (1 + kEstimateError);
  if (is_first)
    std::printf("That %s. %s\n", may_fit ? "may not fit" : "does not fit",
                advice(run, need, available).c_str());
  if (may_fit) return;
  sw::barrier(groups.world());  // so that the advice is printed before any rank ends the job
  throw std::runtime_error(
      "there is too little memory; take other options, or give --memory if a rank has more");
}

void print_peak_memory(const sw::ProcessGroupManager& groups) {
  const c10::Device device = groups.device();
  const double own = device.is_cpu() ? proc_bytes("/proc/self/status", "VmHWM")
                                     : static_cast<double>(at::getDeviceAllocator(device.type())
                                                               ->getDeviceStats(device.index())
                                                               .allocated_bytes[0]
                                                               .peak);
  const double peak = over_ranks(own, sw::ReduceOp::Max, groups);
  if (groups.world().rank() == 0)
    std::printf("memory: a rank used at most %s\n", gigabytes(peak).c_str());
}

}  // namespace lm
