#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>

namespace shardwise::tools {
namespace {

namespace fs = std::filesystem;

/// The first number in a file, or `fallback`.
int read_number(const fs::path& file, int fallback) {
  int value = 0;
  return std::ifstream(file) >> value ? value : fallback;
}

std::optional<double> quota_in(const fs::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {  // cgroup v2; fails on "max"
    quota = read_number(folder / "cpu.cfs_quota_us", -1);
    period = read_number(folder / "cpu.cfs_period_us", -1);
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::vector<std::vector<int>> usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::map<std::pair<int, int>, std::vector<int>> by_core;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const fs::path topology = "/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology";
    by_core[{read_number(topology / "physical_package_id", 0),
             read_number(topology / "thread_siblings_list", cpu)}]
        .push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_core.size());
  for (auto& entry : by_core) cores.push_back(std::move(entry.second));
  return cores;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> least;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {  // "id:controllers:path"
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    const std::string controllers = "," + line.substr(first + 1, second - first - 1) + ",";
    if (controllers != ",," && controllers.find(",cpu,") == std::string::npos) continue;
    // The limits of the ancestor cgroups apply too.
    fs::path folder = root / (controllers == ",," ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (const fs::path& step : fs::path("./" + line.substr(second + 1))) {
      folder /= step;
      const auto quota = quota_in(folder);
      if (quota && (!least || *quota < *least)) least = quota;
    }
  }
  return least;
}

std::vector<Share> share_cores(const std::vector<std::vector<int>>& cores,
                               std::optional<double> quota, int ranks) {
  std::vector<std::vector<int>> units = cores;
  if (std::ssize(cores) < ranks) {  // too few physical cores, so divide the hardware threads
    units.clear();
    for (const auto& core : cores) {
      for (const int cpu : core) units.push_back({cpu});
    }
  }
  const int each = static_cast<int>(units.size()) / ranks;
  const int allowed = quota ? static_cast<int>(*quota / ranks) : each;
  std::vector<Share> shares(ranks, {{}, std::max(1, std::min(each, allowed))});
  // Do not pin under a quota: other containers share the cores, and all would pick the first ones.
  if (allowed < each) return shares;
  for (int unit = 0; unit < each * ranks; ++unit) {
    auto& cpus = shares[unit / each].cpus;
    cpus.insert(cpus.end(), units[unit].begin(), units[unit].end());
  }
  return shares;
}

}  // namespace shardwise::tools
