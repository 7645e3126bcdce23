#include <c10/util/accumulate.h>

#include <array>
#include <iomanip>

#include "layers/model/model_tensors.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/model_state.h"
#include "util/text.h"

namespace shardwise {

std::string summary(ModuleRef model, const ProcessGroupManager& groups) {
  using detail::concat;
  using Row = std::array<std::string, 5>;
  std::vector<Row> rows = {{"name", "whole", "local", "placement", "bytes"}};
  int64_t local_bytes = 0;
  int64_t whole_bytes = 0;
  for (const auto& entry : detail::model_tensors(model)) {
    const auto whole = entry.whole_shape();
    const std::string stages =
        entry.stages ? concat(", on stage ", detail::join(entry.stages->holders, " and ")) : "";
    const int64_t bytes = entry.tensor.numel() * entry.tensor.element_size();
    local_bytes += bytes;
    whole_bytes += c10::multiply_integers(whole) * entry.tensor.element_size();
    rows.push_back({detail::join(entry.names, " = "), concat(at::IntArrayRef(whole)),
                    entry.is_here() ? concat(entry.tensor.sizes()) : "-",
                    detail::describe(entry.placement) + stages, concat(bytes)});
  }

  std::array<int, 5> widths{};
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  std::ostringstream table;
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      table << std::left << std::setw(widths[i] + 2) << row[i];
    }
    table << std::right << std::setw(widths.back()) << row.back() << '\n';
  }
  table << "rank " << groups.world().rank() << " holds " << local_bytes << " of " << whole_bytes
        << " bytes\n";
  return table.str();
}

}  // namespace shardwise
