#include "shardwise/training/verify.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include "layers/model/model_tensors.h"
#include "parallel/collectives/barrier.h"
#include "parallel/collectives/rng_state.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/layers/model_state.h"
#include "shardwise/parallel/collectives.h"
#include "training/data_parallel/sync_gradients.h"
#include "training/verify/batch_check.h"
#include "training/verify/diagnosis.h"
#include "training/verify/full_precision.h"
#include "training/verify/value_distance.h"
#include "util/text.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

double tolerance_for(const std::vector<ModelTensor>& parameters, const Tensor& loss) {
  int64_t bytes = loss.element_size();
  for (const ModelTensor& entry : parameters) {
    if (!entry.tensor.requires_grad()) continue;
    bytes =
        std::min<int64_t>(bytes, at::elementSize(c10::toRealValueType(entry.tensor.scalar_type())));
  }
  return bytes >= 8 ? 1e-8 : bytes == 4 ? 1e-3 : 0.05;
}

/// The first tensor that the two models do not both have, in one whole shape; or nothing.
std::string find_shape_mismatch(const std::vector<ModelTensor>& split,
                                const std::vector<ModelTensor>& twin) {
  for (size_t i = 0; i < std::max(split.size(), twin.size()); ++i) {
    const std::string& name = (i < split.size() ? split : twin)[i].name();
    if (i >= split.size() || i >= twin.size() || name != twin[i].name()) {
      return name +
             "\nis not in both models at the same place; register the same names on every layout";
    }
    const auto whole = split[i].whole_shape();
    if (twin[i].tensor.sizes().equals(whole)) continue;
    return concat(name, "\nhas the shape ", at::IntArrayRef(whole), ", but ",
                  twin[i].tensor.sizes(),
                  " in one process; if it is split, declare its placement with sw::Sharded");
  }
  return {};
}

/// Copies the split model's values into the twin. All-zero parameters get random values first: a
/// zero bias would hide that it is added twice, and a zero weight would zero all earlier gradients.
void copy_weights(const std::vector<ModelTensor>& split, const std::vector<ModelTensor>& twin,
                  const ProcessGroupManager& groups) {
  const auto generator = at::detail::createCPUGenerator(1);
  for (size_t i = 0; i < split.size(); ++i) {
    const CallScope name(split[i].name());
    Tensor whole = whole_on_all_stages(split[i], split[i].tensor, groups);
    if (split[i].tensor.requires_grad() && !whole.any().item<bool>()) {
      whole = 0.1 * at::randn(whole.sizes(), generator);
      if (split[i].is_here()) split[i].tensor.detach().copy_(local_part(whole, split[i].placement));
    }
    twin[i].tensor.detach().copy_(whole);
  }
}

class Verification {
 public:
  Verification(const std::function<ModelAndLoss(const ProcessGroupManager&)>& make,
               const ProcessGroupManager& groups)
      : groups_(groups),
        alone_(ProcessGroupManager::alone(groups.layout(), groups.device())),
        initial_rng_(shared_rng_state()),
        split_(with_initial_rng([&] { return make(groups_); })),
        twin_(with_initial_rng([&] { return make(alone_); })) {}

  VerifyReport run(std::optional<double> tolerance) {
    auto tensors = model_tensors(split_.model);
    const auto twins = model_tensors(twin_.model);
    for (const ModelTensor& entry : twins) {
      if (!entry.placement.empty()) throw_captured_groups("make_model");
    }
    const std::string mismatch = first_nonempty(find_shape_mismatch(tensors, twins), groups_);
    if (!mismatch.empty()) {
      const size_t end = mismatch.find('\n');
      return {{{mismatch.substr(0, end), mismatch.substr(end + 1)}}};
    }
    sync_parameters(split_.model, groups_);
    const auto at_start = value_distances(tensors, twins, groups_);
    copy_weights(tensors, twins, groups_);

    const Tensor loss = split_loss();
    if (!split_.runs_backward) loss.backward();
    average_over_data(split_.model, groups_);
    const Tensor twin_loss = loss_of(twin_);
    if (!twin_.runs_backward) twin_loss.backward();
    tensors = model_tensors(split_.model);  // since the step may have made the Pipeline

    tolerance_ = tolerance.value_or(tolerance_for(model_parameters(twin_.model), twin_loss));
    // This comes first, because explaining a wrong loss runs the twin again.
    const auto at_end = value_distances(tensors, twins, groups_);
    const std::string batches = batches_.find_difference(groups_);
    compare_losses(loss, twin_loss);
    compare_gradients();
    if (!report_.ok() && !batches.empty()) blame_batches(batches);
    compare_values(tensors, at_start, at_end);
    return report_;
  }

 private:
  RngState shared_rng_state() const {
    RngState state({groups_.device()});
    state.broadcast(groups_.world());
    return state;
  }

  template <typename Step>
  std::invoke_result_t<Step> with_initial_rng(const Step& step) const {
    initial_rng_.restore();
    return step();
  }

  [[noreturn]] static void throw_captured_groups(const std::string& function) {
    throw Error("verify: " + function +
                " used the job's groups for the one-process twin; use only the manager that is "
                "passed in");
  }

  int64_t count_calls() const {
    int64_t calls = groups_.world().counters().calls + groups_.model().counters().calls;
    for (const Group& axis : groups_.axes()) calls += axis.counters().calls;
    for (const auto& named : groups_.layout().groups)
      calls += groups_.group(named.first).counters().calls;
    return calls;
  }

  Tensor loss_of(const ModelAndLoss& built) const {
    for (const Tensor& parameter : parameters(built.model)) parameter.mutable_grad().reset();
    const int64_t calls = count_calls();
    Tensor loss = with_initial_rng(built.loss);
    if (&built == &twin_ && count_calls() != calls)
      throw_captured_groups(built.runs_backward ? "make_model or run_step"
                                                : "make_model or compute_loss");
    const std::string problem = first_nonempty(why_unusable(built, loss), groups_);
    if (!problem.empty()) throw Error(problem);
    return loss;
  }

  static std::string why_unusable(const ModelAndLoss& built, const Tensor& loss) {
    const bool is_number = loss.defined() && loss.numel() == 1;
    if (built.runs_backward) {
      const auto has_gradient = [](const Tensor& x) { return x.grad().defined(); };
      const bool has_run =
          is_number &&
          (!loss.requires_grad() || std::ranges::any_of(parameters(built.model), has_gradient));
      return has_run ? ""
                     : "verify_step: run_step must run backward, and return the loss as one "
                       "number on every rank; for a loss without backward, call verify";
    }
    if (is_number && loss.requires_grad()) return {};
    return "verify: compute_loss must return one number that needs a gradient, on every rank; "
           "plain collectives detach, so use the primitives. For a Pipeline, call verify_step";
  }

  /// The twin's loss with its present weights. Its gradients stay as they are.
  double twin_loss_again() const {
    const auto twins = parameters(twin_.model);
    std::vector<Tensor> gradients;
    gradients.reserve(twins.size());
    for (const Tensor& one : twins) gradients.push_back(std::exchange(one.mutable_grad(), {}));
    const auto loss = with_initial_rng(twin_.loss).item<double>();
    for (size_t i = 0; i < twins.size(); ++i) twins[i].mutable_grad() = gradients[i];
    return loss;
  }

  Tensor split_loss() try {
    return batches_.observe([&] { return loss_of(split_); });
  } catch (const MismatchError& error) {
    const std::string text =
        concat(error.what(), "\nIf the shapes differ, the ranks may have got different batches: ",
               kSameBatchAdvice, ".");
    // The ranks of other groups may have met no mismatch, and would then wait for these.
    if (!all_ranks_come()) groups_.world().communicator().members().job->detector->fail(text);
    throw MismatchError(text);
  }

  bool all_ranks_come() const try {
    if (groups_.axes().size() <= 1) return true;
    const auto barrier = start_barrier(groups_.world());
    return barrier->ends_within(std::chrono::seconds(2)) && barrier->wait().empty();
  } catch (const Error&) {
    return false;
  }

  /// Nothing else can be right on different batches, so this replaces the other findings.
  void blame_batches(const std::string& problem) { report_.findings = {{"loss", problem}}; }

  void compare_values(const std::vector<ModelTensor>& tensors,
                      const std::vector<ValueDistance>& at_start,
                      const std::vector<ValueDistance>& at_end) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const bool rounds = tensors[i].tensor.is_floating_point() || tensors[i].tensor.is_complex();
      const double tolerance = rounds ? tolerance_ : 0;
      const auto differs = [&](const ValueDistance& found) {
        return !(found.distance <= tolerance * found.size);
      };
      if (differs(at_start[i])) {
        report_.findings.push_back(
            {tensors[i].name(),
             "starts with other values than in one process: draw them in sw::initialize, or draw "
             "the whole tensor and take its local_part. Begin with the first name"});
      }
      if (!differs(at_end[i])) continue;
      if (at_end[i].distance <= std::pow(tolerance, 1.5)) {
        report_.too_small.push_back(tensors[i].name());
        continue;
      }
      report_.findings.push_back(
          {tensors[i].name(),
           "differs from one process after the forward pass: update it from the whole batch, not "
           "from this rank's part, as sw::SyncBatchNorm does"});
    }
  }

  bool are_close(double one, double other) const {
    return std::abs(one - other) <= tolerance_ * (std::abs(other) + tolerance_);
  }

  void compare_losses(const Tensor& loss, const Tensor& twin_loss) {
    const Tensor mine = loss.detach().to(at::kCPU, at::kDouble);
    report_.loss = all_reduce(mine, groups_.world(), ReduceOp::Mean).item<double>();
    report_.twin_loss = broadcast_(twin_loss.detach().cpu(), 0, groups_.world()).item<double>();
    std::string uneven;
    for (const Group& axis : groups_.axes()) {
      if (axis.name() == "data") continue;
      const auto mean = all_reduce(mine, axis, ReduceOp::Mean).item<double>();
      if (std::isfinite(mean) && !are_close(mine.item<double>(), mean)) uneven = axis.name();
    }
    uneven = first_nonempty(uneven, groups_);
    if (!uneven.empty()) {
      report_.findings.push_back(
          {"loss", "differs between the ranks of " + uneven +
                       ": join their parts with reduce_from, gather_from or sw::mean, and give "
                       "them the same samples"});
    } else if (!are_close(report_.loss, report_.twin_loss)) {
      report_.findings.push_back({"loss", concat("is ", report_.loss, ", but ", report_.twin_loss,
                                                 " in one process: ", explain_loss())});
    }
  }

  std::string explain_loss() const {
    const std::string bias = find_repeated_bias(
        model_parameters(split_.model), model_parameters(twin_.model),
        [&] {
          // Stricter than `are_close`, which some innocent bias would pass by chance.
          return std::abs(twin_loss_again() - report_.loss) <=
                 std::pow(tolerance_, 1.5) * std::abs(report_.loss);
        },
        groups_);
    std::string found = first_nonempty(bias, groups_);
    if (!found.empty()) return found;
    return "the forward pass depends on the layout. Look for a missing sum, a plain mean over "
           "unequal parts (sw::mean), a fused layer without `segments`, stock batch statistics "
           "(sw::SyncBatchNorm), stock dropout, or an sw::Dropout that is not told every split "
           "(sw::DropoutScope). With split tokens or tiles, also look for a mean over the wrong "
           "group, or an input that is not cut as the layers are told";
  }

  void compare_gradients() {
    const auto parameters = model_parameters(split_.model);
    const auto twins = model_parameters(twin_.model);
    Tensor largest = at::zeros({}, at::kDouble);
    for (const ModelTensor& entry : twins) {
      const Tensor& gradient = entry.tensor.grad();
      if (!gradient.defined()) continue;
      largest = at::fmax(
          largest, gradient.to_dense().abs().to(at::kCPU, at::kDouble).norm().nan_to_num(0, 0));
    }
    const GradientDiagnosis diagnosis(
        groups_, tolerance_, broadcast_(largest, 0, groups_.world()).item<double>(), report_.ok());
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!twins[i].tensor.requires_grad()) continue;
      const CallScope name(parameters[i].name());
      std::string problem = diagnosis.problem(parameters[i], twins[i].tensor.grad());
      if (problem == GradientDiagnosis::kTooSmall) {
        report_.too_small.push_back(parameters[i].name());
        continue;
      }
      if (!problem.empty()) report_.findings.push_back({parameters[i].name(), std::move(problem)});
      ++report_.compared;
    }
  }

  const ProcessGroupManager& groups_;
  ProcessGroupManager alone_;
  RngState initial_rng_;
  ModelAndLoss split_;
  ModelAndLoss twin_;
  BatchCheck batches_;
  double tolerance_ = 0;
  VerifyReport report_;
};

}  // namespace

VerifyReport verify_model(const std::function<ModelAndLoss(const ProcessGroupManager&)>& make,
                          const ProcessGroupManager& groups, std::optional<double> tolerance) {
  if (tolerance && !(*tolerance > 0 && *tolerance < 1)) {
    throw Error("verify: give a tolerance above 0 and below 1");
  }
  const auto restore = c10::make_scope_exit([now = RngState({groups.device()})] { now.restore(); });
  const at::AutoGradMode with_grad(true);
  const FullPrecision no_tf32;
  return Verification(make, groups).run(tolerance);
}

}  // namespace detail

std::string VerifyReport::str() const {
  constexpr size_t kMaxNamed = 8;
  const std::string unsure =
      too_small.empty() ? ""
                        : "Too small to tell from rounding: " + detail::join(too_small) + ".\n";
  if (ok()) {
    return detail::concat("verify: ok. The loss, ", loss, ", and ", compared,
                          " gradients are those of one process.\n") +
           unsure;
  }
  // A mistake corrupts the gradients of all earlier layers, so the last name is closest to it.
  std::vector<std::pair<std::string, std::vector<std::string>>> kinds;
  for (const Finding& finding : findings) {
    auto same = std::find_if(kinds.begin(), kinds.end(),
                             [&](const auto& kind) { return kind.first == finding.problem; });
    if (same == kinds.end()) same = kinds.insert(same, {finding.problem, {}});
    same->second.push_back(finding.name);
  }
  std::string text = "verify: the model is not its one-process twin.\n";
  for (auto& [problem, names] : kinds) {
    if (names.size() > kMaxNamed) {
      const size_t hidden = names.size() - kMaxNamed + 1;
      names.erase(names.begin() + 2, names.begin() + 1 + static_cast<int64_t>(hidden));
      names[1] = detail::concat("(", hidden, " more)");
    }
    text += detail::concat("  ", detail::join(names), "\n    ", problem, ".\n");
  }
  return text + unsure;
}

std::ostream& operator<<(std::ostream& stream, const VerifyReport& report) {
  return stream << report.str();
}

}  // namespace shardwise
