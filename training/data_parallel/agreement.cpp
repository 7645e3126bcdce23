#include "training/data_parallel/agreement.h"

#include <ATen/Functions.h>

#include "parallel/collectives/reduce.h"
#include "shardwise/errors.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {
namespace {

/// The numbers before the gradients' kinds. The greatest of negated numbers gives the least.
enum Field { kFailures, kNegatedFailures, kRounds, kNegatedRounds, kModelChanged, kFirstKind };

void all_reduce_max_(const at::Tensor& x, const Group& data, const std::function<void()>& poll) {
  if (!poll) return void(all_reduce_(x, data, ReduceOp::Max));
  const auto work = start_all_reduce_(x, data, ReduceOp::Max);
  while (!work->ends_within(kPollInterval)) poll();
  work->wait();
}

}  // namespace

Agreement agree_on_step(const StepState& mine, const Group& data,
                        const std::function<void()>& poll) {
  const CallScope caller("which parameters have gradients");
  // A rank that comes here straight after its pass threw is still in the same step as the others.
  const int64_t failed_passes = failed_backward_passes();
  const int64_t failures =
      data.communicator().unsettled(failed_passes - (latest_backward_pass_failed() ? 1 : 0));
  std::vector<int64_t> numbers = {failures, -failures, mine.bucket_rounds, -mine.bucket_rounds,
                                  mine.model_changed ? 1 : 0};
  for (const GradientKind kind : mine.kinds) numbers.push_back(static_cast<int64_t>(kind));
  const at::Tensor reduced = at::tensor(numbers);
  all_reduce_max_(reduced, data, poll);

  const auto* all = reduced.const_data_ptr<int64_t>();
  if (all[kFailures] != -all[kNegatedFailures]) {
    const at::Tensor each = all_gather(at::tensor({failures}), 0, data);
    const auto* counts = each.const_data_ptr<int64_t>();
    throw MismatchError("gradients were not averaged: " +
                        data.communicator().fail_out_of_step({counts, counts + each.numel()}));
  }
  data.communicator().settle(failed_passes);
  Agreement agreed{{{}, all[kRounds], all[kModelChanged] != 0},
                   all[kRounds] != -all[kNegatedRounds]};
  for (size_t i = kFirstKind; i < numbers.size(); ++i) {
    agreed.greatest.kinds.push_back(static_cast<GradientKind>(all[i]));
  }
  return agreed;
}

}  // namespace shardwise::detail
