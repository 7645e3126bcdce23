#include "training/checkpoint/all_ranks.h"

#include "layers/model/model_tensors.h"
#include "parallel/collectives/barrier.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {

// If a program saves on one rank only, the other ranks are in a barrier on the world, or in the
// next step's first call on some axis. A barrier on each of these groups turns that into a
// mismatch, which is reported at once, and not into a timeout.
void barrier_on_all_axes(const ProcessGroupManager& groups) {
  constexpr int kLargestCheapWorld = 64;
  std::vector<std::shared_ptr<Work>> barriers;
  if (groups.world().size() <= kLargestCheapWorld) {
    // The world goes first: after a mismatch there alone, every group is still usable.
    const auto first = barriers.emplace_back(start_barrier(groups.world()));
    if (first->ends_within(std::chrono::seconds(2))) first->wait();
  }
  for (const Group& axis : groups.axes()) barriers.push_back(start_barrier(axis));
  try {
    // Any of them may be the one that fails, while the others never end.
    while (!barriers.empty()) {
      barriers.front()->ends_within(kPollInterval);
      std::erase_if(barriers,
                    [](const auto& work) { return work->is_ready() && work->wait().empty(); });
    }
  } catch (const MismatchError& error) {
    // No rank will come to the other barriers, so the job cannot go on.
    groups.world().communicator().members().job->detector->fail(error.what());
    throw PeerError(error.what());
  }
}

void on_all_ranks(const ProcessGroupManager& groups, const std::function<void()>& step) {
  std::string problem;
  try {
    step();
  } catch (const Error& error) {
    problem = error.what();
  } catch (const std::exception& error) {
    problem = first_line(error);
  }
  if (!problem.empty())
    problem = concat(CallScope::current(), " (rank ", groups.world().rank(), "): ", problem);
  problem = first_nonempty(problem, groups);
  if (!problem.empty()) throw CheckpointError(problem);
}

}  // namespace shardwise::detail
