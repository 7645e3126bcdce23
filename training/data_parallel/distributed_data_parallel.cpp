// Every rank all-reduces its buckets in the same order. A bucket starts as soon as it and all
// earlier ones are ready, and the rest start when backward ends. Only then do the ranks compare
// which gradients exist, so a parameter that some rank never used causes no wait during backward.
// Until then, each `grad` keeps its local value. A gradient that the buckets did not average
// correctly (a sparse one, or one that changed after it was sent) is averaged from those local
// values afterwards. Without overlap no bucket starts early, so all are averaged that way.
//
// On the host the buckets have a group of their own, so they need not be in order with the model's
// calls. A pass that throws still sends all its buckets, so that the ranks' buckets stay paired.
// The ranks compare on `data` itself, so a rank that has gone on to its next forward pass is
// noticed at once.
//
// NCCL needs all calls in one order, across groups too. Ranks that use different parameters would
// start a bucket at different points among the model's calls. So there a bucket starts early only
// with `same_graph`, and is an ordinary call on `data`, where a wrong order is a mismatch.

#include "shardwise/training/distributed_data_parallel.h"

#include <torch/csrc/autograd/variable.h>

#include <mutex>

#include "layers/gradient_dtype.h"
#include "layers/gradient_sum.h"
#include "layers/model/data_parallel_hook.h"
#include "layers/model/model_copies.h"
#include "parallel/collectives/duplicate_group.h"
#include "parallel/collectives/reduce.h"
#include "parallel/groups/zero_setup.h"
#include "shardwise/errors.h"
#include "training/data_parallel/agreement.h"
#include "training/data_parallel/model_watch.h"
#include "training/data_parallel/sync_gradients.h"

namespace shardwise {

using detail::GradientKind;

struct DistributedDataParallel::Reducer : std::enable_shared_from_this<Reducer> {
  /// Runs after a gradient has been added to its parameter. It stays with the tensor, so it
  /// survives `to()` and freezing.
  struct Hook : detail::DataParallelHook {
    Hook(Reducer& reducer, size_t index) : reducer(reducer), index(index) {}
    void operator()(const at::Tensor&) override { reducer.on_gradient(index); }
    Reducer& reducer;
    size_t index;
  };

  /// The state of one backward pass. The autograd engine owns it, and frees it if the pass throws.
  struct BackwardPass {
    std::vector<bool> ready;
    std::vector<bool> sent;
    std::vector<bool> late;
    std::vector<std::shared_ptr<detail::Work>> started;  // one for each of the first buckets
    size_t members_ready = 0;  // how many of the next bucket's first members are ready
  };

  /// What the plan depends on, for each parameter: wanted, dtype, device and size.
  using PlanKey = std::vector<std::tuple<bool, at::ScalarType, c10::Device, int64_t>>;

  void on_gradient(size_t index) {
    const std::lock_guard lock(mutex);
    if (no_sync_guards > 0) return;
    std::shared_ptr<BackwardPass> pass = current.lock();
    if (!pass) pass = begin_pass();
    pass->ready[index] = true;
    pass->late[index] = pass->sent[index];
    while (pass->started.size() < buckets.size()) {
      const auto& members = buckets[pass->started.size()].members();
      while (pass->members_ready < members.size() && pass->ready[members[pass->members_ready]]) {
        ++pass->members_ready;
      }
      if (pass->members_ready < members.size()) break;
      start_next(*pass);
    }
  }

  std::shared_ptr<BackwardPass> begin_pass() {
    auto pass = std::make_shared<BackwardPass>(begin_round());
    current = pass;
    watch.inspect_pass();
    detail::at_end_of_backward([self = shared_from_this(), pass] { self->finish(*pass); },
                               [self = shared_from_this(), pass] { self->abandon(*pass); });
    return pass;
  }

  BackwardPass begin_round() {
    // After a pass that threw, its buckets may still be in flight: take new ones.
    replan(/*force=*/unfinished);
    unfinished = true;
    if (has_own_group) ++rounds;
    const std::vector<bool> none(parameters.size());
    return {none, none, none, {}};
  }

  /// Plans the buckets again if parameters were frozen, unfrozen, cast, moved or found
  /// to be sparse.
  void replan(bool force) {
    PlanKey now;
    std::vector<bool> wanted;
    // Each device has a thread in backward, and only one thread's calls have a fixed order.
    const bool is_ordered =
        has_own_group || std::ranges::all_of(parameters, [&](const auto& entry) {
          return !entry.tensor.requires_grad() ||
                 entry.tensor.device() == group.communicator().device();
        });
    for (size_t i = 0; i < parameters.size(); ++i) {
      const at::Tensor& tensor = parameters[i].tensor;
      wanted.push_back(overlaps && is_ordered && tensor.requires_grad() && !sparse[i] &&
                       !parameters[i].is_fully_sharded);
      now.emplace_back(wanted.back(), detail::gradient_dtype(tensor), tensor.device(),
                       tensor.numel());
    }
    if (!force && now == planned_for) return;
    buckets = detail::Bucket::plan(parameters, wanted, bucket_bytes);
    planned_for = std::move(now);
  }

  void start_next(BackwardPass& pass) {
    detail::Bucket& bucket = buckets[pass.started.size()];
    const detail::CallScope caller(has_own_group ? "DistributedDataParallel"
                                                 : "DistributedDataParallel with same_graph");
    const detail::CallScope contents(bucket.label());
    pass.started.push_back(
        detail::start_all_reduce_(bucket.pack(parameters), group, ReduceOp::Mean));
    if (!has_own_group) {
      try {
        pass.started.back()->throw_if_failed();
      } catch (const MismatchError& error) {
        const std::string text = std::string(error.what()) +
                                 " If the ranks use different parameters, turn off `same_graph`.";
        fail_job(text);
        throw MismatchError(text);
      }
    }
    for (const size_t index : bucket.members()) pass.sent[index] = true;
    pass.members_ready = 0;
  }

  void fail_job(const std::string& cause) const {
    group.communicator().members().job->detector->fail(cause);
  }

  void start_rest(BackwardPass& pass) {
    while (pass.started.size() < buckets.size()) start_next(pass);
  }

  void abandon(BackwardPass& pass) noexcept {
    if (!has_own_group) return;
    const std::lock_guard lock(mutex);
    try {
      start_rest(pass);
    } catch (const std::exception& error) {
      fail_job(detail::first_line(error));
    }
  }

  /// Compares this pass with the other ranks', and waits for the buckets.
  detail::Agreement agree(const BackwardPass& pass, const detail::StepState& mine) {
    const auto throw_bucket_errors = [&] {
      for (const auto& work : pass.started) work->throw_if_failed();
    };
    detail::Agreement agreed = [&] {
      const detail::CallScope caller("DistributedDataParallel");
      return buckets.empty() ? detail::agree_on_step(mine, data)
                             : detail::agree_on_step(mine, data, throw_bucket_errors);
    }();
    auto started = pass.started;
    // A pass that threw before its first gradient sent no buckets, while another rank's may have.
    for (int64_t round = mine.bucket_rounds; round < agreed.greatest.bucket_rounds; ++round) {
      BackwardPass extra = begin_round();
      start_rest(extra);
      started.insert(started.end(), extra.started.begin(), extra.started.end());
    }
    rounds = 0;
    for (const auto& work : started) work->wait();
    return agreed;
  }

  void finish(BackwardPass& pass) {
    const std::lock_guard lock(mutex);
    current.reset();
    zero_setup->warn_if_missing();
    start_rest(pass);
    const std::string change = watch.find_change(pass.ready);
    detail::StepState mine{{}, std::exchange(rounds, 0), !change.empty()};
    for (size_t i = 0; i < parameters.size(); ++i) {
      const GradientKind kind = detail::kind_to_average(parameters[i]);
      const bool is_late = pass.late[i] || (kind == GradientKind::Dense && !pass.sent[i]);
      mine.kinds.push_back(is_late ? GradientKind::Late : kind);
    }
    auto [greatest, rounds_differ] = agree(pass, mine);
    if (greatest.model_changed) {
      throw ConfigError("DistributedDataParallel: " +
                        (change.empty() ? "another rank's model has changed" : change) +
                        " since this object was made, so the copies of the model would drift "
                        "apart; destroy it and make a new one");
    }

    const detail::CallScope caller("DistributedDataParallel");
    std::vector<GradientKind>& agreed = greatest.kinds;
    if (rounds_differ) {  // then the buckets of different passes were added up
      std::ranges::replace(agreed, GradientKind::Dense, GradientKind::Late);
    } else {
      for (const detail::Bucket& bucket : buckets) bucket.unpack(parameters, agreed);
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (agreed[i] != GradientKind::None) sparse[i] = agreed[i] == GradientKind::Sparse;
      if (agreed[i] == GradientKind::Dense) agreed[i] = GradientKind::None;
      if (agreed[i] == GradientKind::Late) agreed[i] = GradientKind::Dense;
    }
    detail::reduce_gradients(parameters, agreed, group);
    unfinished = false;
  }

  Group data;
  Group group;                 // for the gradients
  bool has_own_group = false;  // or else `group` is `data`
  bool overlaps = false;
  std::shared_ptr<detail::ZeroSetup> zero_setup;
  detail::ModelWatch watch;
  int64_t bucket_bytes = 0;
  detail::Parameters parameters;  // none when there is one copy of the model
  std::vector<bool> sparse;       // as last agreed

  std::mutex mutex;  // backward has a thread for each device
  PlanKey planned_for;
  std::vector<detail::Bucket> buckets;
  std::weak_ptr<BackwardPass> current;
  bool unfinished = false;
  int64_t rounds = 0;  // of buckets, since the ranks last compared
  std::atomic<int> no_sync_guards = 0;
};

DistributedDataParallel::DistributedDataParallel(ModuleRef model, const ProcessGroupManager& groups,
                                                 int64_t bucket_bytes)
    : DistributedDataParallel(model, groups,
                              DistributedDataParallelOptions().bucket_bytes(bucket_bytes)) {}

DistributedDataParallel::DistributedDataParallel(ModuleRef model, const ProcessGroupManager& groups,
                                                 const DistributedDataParallelOptions& options)
    : reducer_(std::make_shared<Reducer>()) {
  namespace autograd = torch::autograd::impl;
  if (options.bucket_bytes() < 1)
    throw ConfigError("DistributedDataParallel: give 1 or more bucket bytes");
  detail::warn_of_unused_stages(model, groups);
  if (groups.data().size() == 1) return;
  const detail::CallScope caller("DistributedDataParallel");
  auto parameters = detail::replicated_over_data(model, groups);
  for (const auto& entry : parameters) {
    if (!autograd::get_autograd_meta(entry.tensor) ||
        !autograd::post_acc_grad_hooks(entry.tensor)) {
      continue;
    }
    throw ConfigError("`" + entry.name() +
                      "` already has a DistributedDataParallel, or another hook after gradient "
                      "accumulation; remove that, or call sync_gradients");
  }
  detail::check_same_model(parameters, groups.data());
  detail::tell_dropouts_their_copy(model, groups.data());
  for (const auto& entry : parameters) detail::average_sum_over_data(entry.tensor);

  const bool on_host = groups.data().backend() != "nccl";
  reducer_->has_own_group = on_host;
  reducer_->group =
      on_host ? detail::duplicate_group(groups.data(), "data (gradient buckets)") : groups.data();
  // On NCCL, only the comparison of calls keeps the buckets of different passes apart.
  const bool keeps_order = on_host || (options.same_graph() && groups.layout().check_calls);
  reducer_->overlaps = reducer_->group.communicator().overlaps() && keeps_order;
  reducer_->data = groups.data();
  reducer_->zero_setup = groups.zero_setup();
  reducer_->watch = {model, parameters};
  reducer_->bucket_bytes = options.bucket_bytes();
  reducer_->sparse.resize(parameters.size());
  reducer_->parameters = std::move(parameters);
  for (size_t i = 0; i < reducer_->parameters.size(); ++i) {
    autograd::set_post_acc_grad_hooks(reducer_->parameters[i].tensor,
                                      std::make_unique<Reducer::Hook>(*reducer_, i));
  }
}

DistributedDataParallel::~DistributedDataParallel() {
  if (!reducer_) return;
  for (const auto& entry : reducer_->parameters) {
    torch::autograd::impl::set_post_acc_grad_hooks(entry.tensor, nullptr);
  }
}

DistributedDataParallel::NoSync::NoSync(std::shared_ptr<Reducer> reducer)
    : reducer_(std::move(reducer)) {
  ++reducer_->no_sync_guards;
}

DistributedDataParallel::NoSync::~NoSync() {
  if (reducer_) --reducer_->no_sync_guards;
}

}  // namespace shardwise
