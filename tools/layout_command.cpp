#include "layout_command.h"

#include <nlohmann/json.hpp>

#include <iomanip>

#include "config/grid.h"
#include "schedule_drawing.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::tools {
namespace {

using detail::Grid;

void print_grid(const Grid& grid, std::ostream& out) {
  std::vector<Grid::Axis> axes(grid.axes().rbegin(), grid.axes().rend());
  std::erase_if(axes,
                [](const Grid::Axis& axis) { return axis.name == Grid::kRest && axis.size == 1; });
  std::vector<std::string> factors;
  for (Grid::Axis& axis : axes) {
    axis.name = Grid::shown(axis.name);
    factors.push_back(detail::concat(axis.name, " ", axis.size));
  }
  out << grid.world_size() << (grid.world_size() == 1 ? " rank = " : " ranks = ")
      << detail::join(factors, " x ") << "\n\nrank";
  const auto column = [](const Grid::Axis& axis) {
    return std::setw(std::max(6, static_cast<int>(axis.name.size()) + 2));
  };
  for (const Grid::Axis& axis : axes) out << column(axis) << axis.name;
  for (int rank = 0; rank < grid.world_size(); ++rank) {
    out << '\n' << std::setw(4) << rank;
    for (const Grid::Axis& axis : axes) out << column(axis) << rank / axis.stride % axis.size;
  }
  out << "\n\n";
  for (const auto& name : grid.names()) {
    out << name << ":";
    for (const auto& ranks : grid.all_groups(name)) out << " {" << detail::join(ranks, ",") << "}";
    out << '\n';
  }
}

void print_zero_stage(int64_t stage, int copies, std::ostream& out) {
  if (stage == 0) return;
  out << "\nzero " << stage << ": ";
  if (copies == 1) {
    out << "there is one data rank, so it splits nothing\n";
    return;
  }
  out << (stage == 1 ? "optimizer state is" : "weights, gradients and optimizer state are")
      << " split over " << copies << " data ranks\n";
}

void print_stages(const Layout& layout, const Grid& grid, std::ostream& out) {
  std::vector<std::vector<int>> ranks(grid.stages());
  for (const auto& pipeline : grid.all_groups("pipeline")) {
    for (size_t stage = 0; stage < ranks.size(); ++stage) ranks[stage].push_back(pipeline[stage]);
  }
  out << '\n';
  int64_t first = 0;
  for (size_t stage = 0; stage < ranks.size(); ++stage) {
    out << "stage " << stage << ": " << detail::name_ranks(ranks[stage]);
    if (!layout.pipeline_layers.empty()) {
      const int64_t count = layout.pipeline_layers[stage];
      out << (count == 1 ? "; layer " : detail::concat("; layers ", first, " to "))
          << first + count - 1;
      first += count;
    }
    out << '\n';
  }
  if (layout.pipeline_layers.empty()) out << "The layers are balanced by their costs.\n";
}

}  // namespace

void print_layout(const LayoutOptions& options, std::ostream& out) {
  const Layout layout = Layout::from_file(options.file);
  const Grid grid(layout, options.ranks);
  if (options.micro_batches && grid.stages() == 1) {
    throw ConfigError("--micro-batches draws a pipeline's schedule, but this layout has one stage");
  }
  if (!options.json) {
    print_grid(grid, out);
    print_zero_stage(layout.zero, grid.axes().back().size, out);
    if (!layout.pipeline && std::ranges::count(grid.names(), "pipeline") > 0) {
      out << "\nThis `pipeline` is only a name. For stages, give `pipeline` as a key of its own.\n";
    }
    if (grid.stages() == 1) return;
    print_stages(layout, grid, out);
    return draw_schedule(layout, grid.stages(), options.micro_batches.value_or(8), out);
  }
  nlohmann::ordered_json groups;
  for (const auto& name : grid.names()) groups[name] = grid.all_groups(name);
  out << groups.dump() << '\n';
}

}  // namespace shardwise::tools
