#include "training/checkpoint/all_ranks.h"

#include "layers/model_tensors.h"
#include "parallel/call.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

int stride_of(const Group& axis) { return axis.ranks()[1] - axis.ranks()[0]; }

}  // namespace

// A program that saves on one rank alone most often has the others in a barrier on the world.
// Meeting them there makes that a mismatch at once, and not a timeout.
void open_with_all_ranks(const ProcessGroupManager& groups) {
  constexpr int kLargestCheapWorld = 64;
  if (groups.world().size() <= kLargestCheapWorld) barrier(groups.world());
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
    problem = concat(Caller::current(), " (rank ", groups.world().rank(), "): ", problem);
  problem = first_finding(problem, groups);
  if (!problem.empty()) throw CheckpointError(problem);
}

at::Tensor gather_from_all_ranks(const at::Tensor& x, const ProcessGroupManager& groups) {
  at::Tensor all = x.unsqueeze(0);
  for (const Group& axis : groups.axes()) all = all_gather(all, 0, axis);
  return all;
}

int coordinate_of(int rank, const Group& axis) { return rank / stride_of(axis) % axis.size(); }

int first_along(int rank, const Group& axis) {
  return rank - coordinate_of(rank, axis) * stride_of(axis);
}

}  // namespace shardwise::detail
