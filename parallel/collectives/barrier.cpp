#include "parallel/collectives/barrier.h"

#include <ATen/Functions.h>

#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace detail {
namespace {

Work::Tensors run_barrier(CallContext& call) {
  call.host().checked_barrier(call.fingerprint());
  return {};
}

}  // namespace

std::shared_ptr<Work> start_barrier(const Group& group) {
  return group.communicator().start("barrier", at::empty({0}), run_barrier);
}

}  // namespace detail

void barrier(const Group& group) { group.communicator().run("barrier", 0, detail::run_barrier); }

}  // namespace shardwise
