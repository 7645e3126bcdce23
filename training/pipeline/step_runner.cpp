#include "training/pipeline/step_runner.h"

#include <ATen/Functions.h>
#include <c10/util/ScopeExit.h>

#include "parallel/groups/trace_span.h"
#include "training/pipeline/channel.h"
#include "training/pipeline/stage_pass.h"
#include "training/pipeline/step_checks.h"

namespace shardwise::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

class StepRunner {
 public:
  StepRunner(const Stage& stage, ScheduleKind kind, const std::vector<MicroBatch>& batches,
             uint64_t key, double loss_grad)
      : stage_(stage),
        kind_(kind),
        batches_(batches),
        loss_grad_(loss_grad),
        random_{RngState({stage.groups.device()}), key} {}

  std::vector<Tensors> run() {
    const auto restore = c10::make_scope_exit([&] { random_.generators.restore(); });
    const int count = static_cast<int>(batches_.size());
    connect(count);
    const Schedule schedule = make_schedule(kind_, stage_.groups.pipeline().size(), count);
    for (const Action& action : schedule[stage_.index()]) perform(action);
    const TraceSpan span("wait_to_send", stage_.index(), count - 1);
    if (activations_out_) activations_out_->finish();
    if (gradients_out_) gradients_out_->finish();
    return std::move(results_);
  }

 private:
  bool trains() const { return kind_ != ScheduleKind::ForwardOnly; }

  void connect(int count) {
    const Group& pipeline = stage_.groups.pipeline();
    const int previous = stage_.index() - 1;
    const int next = stage_.index() + 1;
    if (!stage_.is_first()) activations_in_.emplace(pipeline, previous, "activations", count);
    if (!stage_.is_last()) activations_out_.emplace(pipeline, next, "activations");
    if (!trains()) return;
    if (!stage_.is_first()) gradients_out_.emplace(pipeline, previous, "gradients");
    if (!stage_.is_last()) gradients_in_.emplace(pipeline, next, "gradients", count);
  }

  void perform(Action action) {
    const int index = action.micro_batch;
    switch (action.kind) {
      case Action::Forward:
        return forward(index);
      case Action::Backward:
        return backward(index);
      case Action::WeightGradient:
        return weight_gradients(index);
      case Action::SendActivations:
        return send(activations_out_.value(), index);
      case Action::SendGradients:
        return send(gradients_out_.value(), index);
      case Action::ReceiveActivations:
        return start_receive(activations_in_.value(), "wait_for_activations", index);
      case Action::ReceiveGradients:
        return start_receive(gradients_in_.value(), "wait_for_gradients", index);
    }
  }

  void forward(int index) {
    Tensors inputs = take(activations_in_, "wait_for_activations", index);
    const TraceSpan span("forward", stage_.index(), index);
    StagePass& pass =
        passes_.try_emplace(index, index, kind_ == ScheduleKind::ZeroBubble).first->second;
    Tensors outputs = pass.forward(stage_, std::move(inputs), batches_[index], random_);
    if (!trains()) passes_.erase(index);
    if (stage_.is_last() && trains()) check_loss(outputs, index);
    (stage_.is_last() ? results_.emplace_back() : to_send_) = std::move(outputs);
  }

  void backward(int index) {
    const Tensors gradients = stage_.is_last()
                                  ? Tensors{at::full_like(results_[index][0], loss_grad_)}
                                  : take(gradients_in_, "wait_for_gradients", index);
    const TraceSpan span("backward", stage_.index(), index);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    to_send_ = passes_.at(index).backward(gradients);
  }

  void weight_gradients(int index) {
    auto finished = passes_.extract(index);
    WeightGradQueue& queue = finished.mapped().weight_grads();
    if (!queue.has_work()) return;
    const TraceSpan span("weight_gradients", stage_.index(), index);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    queue.run();
  }

  void send(Sender& sender, int index) {
    const TraceSpan span("wait_to_send", stage_.index(), index);
    sender.send(std::exchange(to_send_, {}));
  }

  void start_receive(Receiver& receiver, std::string_view wait, int index) const {
    if (receiver.has_started(index)) return;
    const TraceSpan span(wait, stage_.index(), index);
    receiver.start_through(index);
  }

  Tensors take(std::optional<Receiver>& receiver, std::string_view wait, int index) const {
    if (!receiver) return {};
    const TraceSpan span(wait, stage_.index(), index);
    return receiver->take();
  }

  const Stage& stage_;
  ScheduleKind kind_;
  const std::vector<MicroBatch>& batches_;
  double loss_grad_;
  StepRandomness random_;
  std::optional<Receiver> activations_in_, gradients_in_;
  std::optional<Sender> activations_out_, gradients_out_;
  std::map<int, StagePass> passes_;  // by micro-batch
  Tensors to_send_;                  // from the latest pass
  std::vector<Tensors> results_;
};

}  // namespace

std::vector<Tensors> run_schedule(const Stage& stage, ScheduleKind kind,
                                  const std::vector<MicroBatch>& batches, uint64_t key,
                                  double loss_grad) {
  return StepRunner(stage, kind, batches, key, loss_grad).run();
}

}  // namespace shardwise::detail
