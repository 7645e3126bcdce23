#include "training/checkpoint/all_ranks.h"

#include <thread>

#include "layers/model/model_tensors.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

int stride_of(const Group& axis) { return axis.ranks()[1] - axis.ranks()[0]; }

std::shared_ptr<Work> start_meeting(const Group& group) {
  return group.communicator().start("barrier", at::empty({0}), [](CallContext& call) {
    call.host().checked_barrier(call.fingerprint());
    return Work::Tensors();
  });
}

}  // namespace

// If a program saves on one rank alone, the others are in a barrier on the world, or in the next
// step on some axis. Meeting them in all these places makes that a mismatch, and not a timeout.
void barrier_on_all_axes(const ProcessGroupManager& groups) {
  constexpr int kLargestCheapWorld = 64;
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::microseconds(200)); };
  std::vector<std::shared_ptr<Work>> meetings;
  if (groups.world().size() <= kLargestCheapWorld) {
    // The world has a head start, since a mismatch there alone leaves all groups in step.
    const auto first = meetings.emplace_back(start_meeting(groups.world()));
    for (const Deadline head_start(2); !first->is_ready() && !head_start.passed();) pause();
    if (first->is_ready()) first->wait();
  }
  for (const Group& axis : groups.axes()) meetings.push_back(start_meeting(axis));
  try {
    for (; !meetings.empty(); pause()) {
      std::erase_if(meetings, [](const auto& meeting) {
        return meeting->is_ready() && meeting->wait().empty();
      });
    }
  } catch (const MismatchError& error) {
    groups.world().communicator().members().job->detector->fail(
        error.what());  // no one will come to the rest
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
