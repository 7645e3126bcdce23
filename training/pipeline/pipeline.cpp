#include "shardwise/training/pipeline.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "layers/model/data_parallel_hook.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/collectives.h"
#include "training/pipeline/step_checks.h"
#include "training/pipeline/step_runner.h"
#include "training/pipeline/tied_gradients.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;
using Outputs = std::vector<std::vector<Tensor>>;

/// Other ranks are in the middle of the step, and could not be told to give it up in any other way.
template <typename Step>
auto end_job_on_error(const Stage& stage, const Step& step) {
  const auto fail = [&](const std::string& cause) {
    const Members& world = stage.groups.world().communicator().members();
    if (!world.job) return;
    world.job->detector->fail(
        concat("rank ", world.rank, " threw in stage ", stage.index(), " of a pipeline: ", cause));
  };
  try {
    const CallScope caller("Pipeline");
    return step();
  } catch (const std::exception& error) {
    fail(first_line(error));
    throw;
  } catch (...) {
    fail("an exception of an unknown type");
    throw;
  }
}

/// `count` is 0 for a forward pass.
Outputs run_step(const Stage& stage, const std::vector<MicroBatch>& batches, int64_t count) {
  const bool trains = count > 0;
  const at::AutoGradMode grad_mode(trains);
  check_batches(batches);
  const auto tensors = model_tensors(stage.model);
  if (trains && std::ranges::any_of(tensors, has_data_parallel)) {
    throw ConfigError(
        "Pipeline: the model has a DistributedDataParallel, which would average in every "
        "micro-batch; remove it, and call sync_gradients after forward_backward");
  }
  const TensorWatch watch(tensors, stage);
  const uint64_t key = agree_on_pipeline_step(stage, tensors, batches, count,
                                              at::empty({}, at::kLong).random_().item<int64_t>());
  if (trains) drop_repeated_gradients(tensors);
  const ScheduleKind kind =
      trains ? schedule_named(stage.groups.layout().pipeline_schedule) : ScheduleKind::ForwardOnly;
  // The data ranks' gradients should be summed, but `sync_gradients` averages them.
  const double loss_grad = trains ? stage.groups.data().size() / static_cast<double>(count) : 0;
  Outputs outputs = run_schedule(stage, kind, batches, key, loss_grad);
  watch.check();
  if (trains) sum_tied_gradients(tensors, stage.groups.pipeline());
  return outputs;
}

/// The mean of the last stage's `sums`, on all stages. It is at least float32.
Tensor shared_mean(const Stage& stage, const Outputs& sums, StepCount step) {
  const c10::NoGradGuard no_grad;
  Tensor loss;
  if (stage.is_last()) {
    Tensor total = at::zeros({}, sums[0][0].options().dtype(at::kDouble));
    for (const auto& sum : sums) total.add_(sum[0].reshape({}));
    loss = mean(total, step, stage.groups.data()).to(at::toOpMathType(sums[0][0].scalar_type()));
  }
  const Group& pipeline = stage.groups.pipeline();
  if (pipeline.size() == 1) return loss;
  const Tensor value_and_dtype =
      stage.is_last()
          ? at::tensor({loss.item<double>(), static_cast<double>(loss.scalar_type())}, at::kDouble)
          : at::empty({2}, at::kDouble);
  broadcast_(value_and_dtype, pipeline.size() - 1, pipeline);
  const auto dtype = static_cast<at::ScalarType>(value_and_dtype[1].item<int>());
  return value_and_dtype[0].to(stage.groups.device(), dtype, false, /*copy=*/true);
}

}  // namespace
}  // namespace detail

struct Pipeline::State : detail::Stage {
  using Stage::Stage;
};

Pipeline::Pipeline(ModuleRef model, std::vector<PipelineLayer> layers,
                   const ProcessGroupManager& groups)
    : state_(std::make_shared<State>(model, std::move(layers), groups)) {}

at::Tensor Pipeline::forward_backward(const std::vector<MicroBatch>& batches,
                                      StepCount step) const {
  return detail::end_job_on_error(*state_, [&] {
    if (step.count < 1) throw Error("Pipeline: the step's count must be 1 or more");
    return detail::shared_mean(*state_, detail::run_step(*state_, batches, step.count), step);
  });
}

detail::Outputs Pipeline::forward(const std::vector<MicroBatch>& batches) const {
  return detail::end_job_on_error(*state_, [&] { return detail::run_step(*state_, batches, 0); });
}

const std::vector<int64_t>& Pipeline::layers_by_stage() const { return state_->counts; }

}  // namespace shardwise
