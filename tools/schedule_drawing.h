#pragma once

#include <ostream>

#include "shardwise/config/layout.h"

namespace shardwise::tools {

/// Draws one simulated step of the layout's schedule, with a row for each stage.
void draw_schedule(const Layout& layout, int stages, int micro_batches, std::ostream& out);

}  // namespace shardwise::tools
