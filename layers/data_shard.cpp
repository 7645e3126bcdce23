#include "layers/data_shard.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "layers/needs_grad.h"
#include "parallel/collectives/all_to_all.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::detail {

using at::Tensor;

namespace {

/// It changes when the tensor is written to, cast or moved.
std::pair<int64_t, const void*> weight_stamp(const Tensor& x) {
  return {x.is_inference() ? 0 : x._version(), x.storage().unsafeGetStorageImpl()};
}

/// Turns the sum that an all-gather's backward gives into the mean.
struct DivideGradient : torch::autograd::Function<DivideGradient> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, int64_t ranks) {
    context->saved_data["ranks"] = ranks;
    return x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0] / context->saved_data["ranks"].toInt(), Tensor()};
  }
};

}  // namespace

// A sweep is a run of gathers of one kind of pass, in which no weight comes twice. Only neighbours
// in a sweep are linked, so the last layer never starts a gather that a step would make stale.
struct GatherOrder {
  struct Prefetch {
    std::weak_ptr<DataShard> owner;
    Tensor shard;  // which keeps its storage's address from being reused
    std::pair<int64_t, const void*> stamp;
    Pending<> whole;
  };

  int64_t sweep = 0;
  DataShard::Pass pass = DataShard::kForward;
  std::weak_ptr<DataShard> last;
  std::optional<Prefetch> prefetch;
};

std::shared_ptr<GatherOrder> new_gather_order() { return std::make_shared<GatherOrder>(); }

DataShard::DataShard(Split split, std::string label, bool keeps_whole,
                     std::shared_ptr<GatherOrder> order)
    : split_(std::move(split)),
      label_(std::move(label)),
      keeps_whole_(keeps_whole),
      order_(std::move(order)),
      weight_(Tensor().getIntrusivePtr()) {}

std::shared_ptr<DataShard> DataShard::for_clone() const {
  return std::make_shared<DataShard>(split_, "a clone of " + label_, keeps_whole_, order_);
}

Tensor DataShard::gather(const Tensor& shard) const {
  const CallScope caller(label_);
  if (!needs_grad(shard)) return all_gather(shard.detach(), 0, split_.group, split_.partition);
  return all_gather_with_grad(DivideGradient::apply(shard, int64_t{split_.group.size()}), 0,
                              split_.group, split_.partition);
}

Tensor DataShard::gather_for_forward(const Tensor& shard) {
  weight_ = decltype(weight_)(shard.getIntrusivePtr());
  const bool is_in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  return gather_in_order(shard, is_in_backward ? kRecompute : kForward);
}

Tensor DataShard::gather_for_backward(const Tensor& shard) {
  return gather_in_order(shard, kBackward);
}

Tensor DataShard::kept_or_gathered(const Tensor& kept, const Tensor& shard, at::ScalarType dtype) {
  if (kept.defined() && !needs_grad(shard)) return kept;
  const Tensor whole = gather_for_backward(shard);
  return whole.is_floating_point() ? whole.to(dtype) : whole;  // as autocast did
}

Tensor DataShard::gather_in_order(const Tensor& shard, Pass pass) {
  if (!split_.group.communicator().overlaps() || needs_grad(shard)) return gather(shard);
  GatherOrder& order = *order_;
  const auto last = std::exchange(order.last, weak_from_this()).lock();
  const bool starts_sweep = std::exchange(order.pass, pass) != pass || sweep_ == order.sweep;
  if (starts_sweep) ++order.sweep;
  if (last && !starts_sweep) last->next_.at(pass) = weak_from_this();
  sweep_ = order.sweep;

  const auto started = std::exchange(order.prefetch, std::nullopt);
  const bool is_ours = started && started->owner.lock().get() == this &&
                       started->stamp == weight_stamp(shard.detach());
  Tensor whole = is_ours ? started->whole.wait() : gather(shard);
  if (const auto next = next_.at(pass).lock(); next && next->sweep_ != order.sweep)
    next->prefetch();
  return whole;
}

void DataShard::prefetch() {
  const Tensor weight(weight_.lock());
  if (!weight.defined()) return;
  const CallScope caller("the prefetch of " + label_);
  const Tensor shard = weight.detach();
  order_->prefetch = {weak_from_this(), shard, weight_stamp(shard),
                      all_gather_async(shard, 0, split_.group, split_.partition)};
}

Future DataShard::reduce_scatter(const Tensor& gradient) const {
  const CallScope caller(label_);
  const Group& data = split_.group;
  if (needs_grad(gradient)) {
    return ready(reduce_scatter_with_grad(gradient, 0, data, split_.partition) / data.size());
  }
  if (data.communicator().overlaps()) {
    return when_done(reduce_scatter_async(gradient, 0, data, ReduceOp::Mean, split_.partition));
  }
  return ready(shardwise::reduce_scatter(gradient, 0, data, ReduceOp::Mean, split_.partition));
}

Tensor DataShard::fetch_rows(const Tensor& ids,
                             const std::function<Tensor(const Tensor&)>& look_up) const {
  const CallScope caller(label_);
  const Group& data = split_.group;
  const auto [wanted, places] =
      at::_unique(ids.to(at::kLong), /*sorted=*/true, /*return_inverse=*/true);
  const Tensor on_host = wanted.cpu();
  const int64_t* first = on_host.const_data_ptr<int64_t>();
  const int64_t* const end = first + on_host.numel();
  std::vector<int64_t> counts;  // of the ids whose rows each rank holds
  int64_t rows = 0;
  for (const int64_t size : split_.partition.sizes()) {
    const int64_t* const next = std::lower_bound(first, end, rows += size);
    counts.push_back(next - first);
    first = next;
  }
  const AllToAllPlan plan = plan_uneven_all_to_all(wanted, 0, Partition::from_sizes(counts), data);
  const Tensor asked = all_to_all_with_grad(wanted, plan, data) - first_row();
  return at::embedding(all_to_all_with_grad(look_up(asked), plan.reversed(), data), places);
}

}  // namespace shardwise::detail
