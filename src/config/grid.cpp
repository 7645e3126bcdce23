#include "config/grid.h"

#include <algorithm>

#include "config/validation.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr int64_t kAuto = Layout::kAuto;

/// The key to blame when the sizes do not fit.
std::string largest_key(const Layout& layout) {
  if (layout.model > 1) return "model";
  if (layout.tensor > 1) return "tensor";
  if (layout.pipeline > 1) return "pipeline";
  return layout.data > 1 ? "data" : "axes";
}

}  // namespace

Grid::Grid(const Layout& layout, int world_size) : world_size_(world_size), unions_(layout.groups) {
  validate(layout);
  if (world_size < 1 || world_size > kMaxRanks) {
    throw ConfigError(concat("the number of ranks is ", world_size, "; use 1 to ", kMaxRanks));
  }

  std::vector<std::pair<std::string, int64_t>> inner = {{"tensor", layout.tensor.value_or(1)}};
  inner.insert(inner.end(), layout.axes.begin(), layout.axes.end());
  if (layout.pipeline) inner.emplace_back("pipeline", *layout.pipeline);
  int64_t fixed = 1;
  int64_t* auto_size = nullptr;  // the axis that gets the remaining factor of `model`
  for (auto& [name, size] : inner) {
    if (size == kAuto) {
      auto_size = &size;
    } else {
      fixed *= size;
    }
  }
  const bool model_is_auto = layout.model == kAuto || (!layout.model && auto_size != nullptr);
  const int64_t data = layout.data.value_or(model_is_auto || auto_size != nullptr ? 1 : kAuto);
  if (auto_size == nullptr && !layout.tensor) auto_size = &inner[0].second;

  int64_t model = layout.model > 0 ? *layout.model : fixed;
  const int64_t needed = model * (data == kAuto ? 1 : data);
  const bool has_auto = model_is_auto || data == kAuto;
  if (has_auto ? world_size % needed != 0 : world_size != needed) {
    reject(layout, largest_key(layout),
           concat("the layout needs ", has_auto ? "a multiple of " : "", needed, " ranks (data ",
                  data == kAuto ? "auto" : concat(data), " x model ", model, "), but there ",
                  world_size == 1 ? "is " : "are ", world_size,
                  "; start it with `shardwise run -n ", needed, "`, or change the sizes"));
  }
  if (model_is_auto) model = world_size / data;
  if (auto_size != nullptr) *auto_size = model / fixed;
  if (layout.pipeline) stages_ = static_cast<int>(inner.back().second);
  validate_stages(layout, stages_);
  inner.emplace(inner.end() - (layout.pipeline ? 1 : 0), kRest,
                auto_size != nullptr ? 1 : model / fixed);
  inner.emplace_back("data", world_size / model);

  int stride = 1;
  for (const auto& [name, size] : inner) {
    axes_.push_back({name, static_cast<int>(size), stride});
    stride *= static_cast<int>(size);
  }
  names_.assign(kModeNames.begin(), kModeNames.end());
  if (layout.pipeline) names_.emplace_back("pipeline");
  for (const auto& axis : layout.axes) names_.push_back(axis.first);
  for (const auto& group : layout.groups) names_.push_back(group.first);
}

bool Grid::spans(const std::string& group, const Axis& axis) const {
  if (group == "world") return true;
  if (group == "model") return axis.name != "data";
  const auto found = unions_.find(group);
  if (found == unions_.end()) return group == axis.name;
  return std::any_of(found->second.begin(), found->second.end(),
                     [&](const std::string& member) { return spans(member, axis); });
}

std::vector<int> Grid::members(const std::string& name, int rank) const {
  std::vector<int> ranks = {0};
  int first = rank;
  for (const Axis& axis : axes_) {
    if (!spans(name, axis)) continue;
    first -= rank / axis.stride % axis.size * axis.stride;
    const size_t faster = ranks.size();
    for (int step = 1; step < axis.size; ++step) {
      for (size_t i = 0; i < faster; ++i) ranks.push_back(ranks[i] + step * axis.stride);
    }
  }
  for (int& member : ranks) member += first;
  return ranks;
}

std::vector<std::vector<int>> Grid::all_groups(const std::string& name) const {
  std::vector<std::vector<int>> groups;
  std::vector<bool> placed(world_size_);
  for (int rank = 0; rank < world_size_; ++rank) {
    if (placed[rank]) continue;
    groups.push_back(members(name, rank));
    for (const int member : groups.back()) placed[member] = true;
  }
  return groups;
}

std::string describe(const Layout& layout, const Grid& grid) {
  std::ostringstream text;
  text << std::boolalpha << "ranks: " << grid.world_size() << '\n';
  for (const auto& axis : grid.axes()) {
    text << Grid::shown(axis.name) << ": " << axis.size << '\n';
  }
  for (auto [name, axes] : layout.groups) {
    std::sort(axes.begin(), axes.end());
    text << "group " << name << ": [" << join(axes) << "]\n";
  }
  text << "backend: " << layout.backend << "\nshare_gpus: " << layout.share_gpus
       << "\ntimeout_seconds: " << layout.timeout_seconds
       << "\nreduce_in_float32: " << layout.reduce_in_float32
       << "\ncheck_calls: " << layout.check_calls << "\noverlap: " << layout.overlap
       << "\nzero: " << layout.zero << "\npipeline_schedule: " << layout.pipeline_schedule
       << "\npipeline_layers: [" << join(layout.pipeline_layers) << "]\n";
  for (const PlanEntry& entry : layout.plan) {
    text << "plan " << entry.pattern << ": " << entry.style << " over " << entry.group;
    if (entry.pieces) text << ", pieces " << *entry.pieces;
    if (!entry.segments.empty()) text << ", segments [" << join(entry.segments) << "]";
    if (!entry.segment_pieces.empty())
      text << ", segment_pieces [" << join(entry.segment_pieces) << "]";
    if (entry.sequence_dim) text << ", sequence_dim " << *entry.sequence_dim;
    if (entry.gather_output.value_or(false)) text << ", gather_output";
    if (!entry.input_is_parallel.value_or(true)) text << ", whole input";
    text << '\n';
  }
  return text.str();
}

}  // namespace shardwise::detail
