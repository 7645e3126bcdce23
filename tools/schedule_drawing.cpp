#include "schedule_drawing.h"

#include <iomanip>

#include "schedule/simulator.h"
#include "util/text.h"

namespace shardwise::tools {
namespace {

using detail::concat;
using detail::Timeline;

constexpr int kMaxColumns = 110;

Timeline timeline_of(const std::string& schedule, int stages, int micro_batches) {
  return simulate(make_schedule(detail::schedule_named(schedule), stages, micro_batches),
                  detail::Sends::Blocking);
}

std::string idle_percent(const Timeline& timeline) {
  return concat(std::fixed, std::setprecision(1), 100 * timeline.idle_share(), "%");
}

/// A cell of one character has no room for the micro-batch's number.
std::string row_of(const std::vector<detail::TimedAction>& actions, int duration, size_t cell) {
  std::vector<std::string> cells(duration, ".");
  for (const auto& [action, start] : actions) {
    if (action.computes()) cells[start] = concat("FBW"[action.kind], action.micro_batch);
  }
  for (std::string& text : cells) text.resize(cell, ' ');
  return std::string(detail::trim(detail::join(cells, "")));
}

}  // namespace

void draw_schedule(const Layout& layout, int stages, int micro_batches, std::ostream& out) {
  const std::string& name = layout.pipeline_schedule;
  const Timeline timeline = timeline_of(name, stages, micro_batches);
  const size_t numbered = concat(micro_batches - 1).size() + 2;
  const size_t cell = timeline.duration * numbered <= kMaxColumns ? numbered : 1;
  out << "\nschedule " << name << ", with " << micro_batches
      << (micro_batches == 1 ? " micro-batch" : " micro-batches")
      << " (F forward, B backward, W weight gradients, . idle)\n";
  for (int stage = 0; stage < stages; ++stage) {
    out << "stage " << std::left << std::setw(3) << stage
        << row_of(timeline.stages[stage], timeline.duration, cell) << '\n';
  }
  const std::string other = name == "1f1b" ? "zero_bubble" : "1f1b";
  out << "idle: " << idle_percent(timeline) << " of a step (" << other << ": "
      << idle_percent(timeline_of(other, stages, micro_batches))
      << "), simulated with equal stages, equal F, B and W, and instant sends\n";
}

}  // namespace shardwise::tools
