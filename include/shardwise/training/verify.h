#pragma once

#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// What `verify` found. It is the same on every rank.
struct VerifyReport {
  /// One thing that differs from the one-process twin.
  struct Finding {
    std::string name;     ///< A parameter or buffer, or "loss".
    std::string problem;  ///< How it differs, and the likely cause.
  };

  /// The loss first, then the gradients, then the initial values and the buffers.
  std::vector<Finding> findings;
  /// Parameters whose gradients cannot be told from rounding, such as a bias before a norm.
  std::vector<std::string> too_small = {};
  /// The loss on this layout, averaged over the ranks.
  double loss = 0;
  /// The loss in one process.
  double twin_loss = 0;
  /// How many parameters' gradients were compared.
  int64_t compared = 0;

  /// Whether nothing differs.
  bool ok() const { return findings.empty(); }
  /// The report as lines of text.
  std::string str() const;
};

/// Prints `report.str()`.
std::ostream& operator<<(std::ostream& stream, const VerifyReport& report);

namespace detail {

/// A model, and a function that owns it and computes its loss.
struct ModelAndLoss {
  ModuleRef model;
  std::function<at::Tensor()> loss;
  bool runs_backward = false;  ///< Whether `loss` does that itself.
};

VerifyReport verify_model(const std::function<ModelAndLoss(const ProcessGroupManager&)>& make,
                          const ProcessGroupManager& groups, std::optional<double> tolerance);

template <typename MakeModel, typename ComputeLoss>
VerifyReport verify_with(MakeModel& make_model, ComputeLoss& compute_loss, bool runs_backward,
                         const ProcessGroupManager& groups, std::optional<double> tolerance) {
  const auto make = [&](const ProcessGroupManager& over) {
    auto model = make_model(over);
    const auto loss = [&compute_loss, &over, model]() mutable -> at::Tensor {
      if constexpr (requires { compute_loss(model, over); }) {
        return compute_loss(model, over);
      } else {
        return compute_loss(*model, over);
      }
    };
    return ModelAndLoss{model, loss, runs_backward};
  };
  return verify_model(make, groups, tolerance);
}

}  // namespace detail

/// Checks that a model has the same initial values, loss, gradients and buffers as its one-process
/// twin: the same model, built unsplit. All ranks call it, and each builds the whole twin, so use a
/// small configuration.
///
/// `make_model(groups)` returns a `shared_ptr` or holder. `compute_loss(model, groups)` makes the
/// whole batch, takes this rank's share, and returns the loss without calling `backward()`. Both
/// must use only the manager that they are given. They draw the same random numbers on every rank
/// and in the twin, and the RNG state is restored afterwards.
///
/// `tolerance` is relative to each gradient's norm: by default 1e-8 for float64 parameters, 1e-3
/// for float32 and 0.05 for 16 bits.
///
///     auto report = sw::verify(make_model, compute_loss, groups);
///     if (!report.ok()) std::cerr << report;
template <typename MakeModel, typename ComputeLoss>
VerifyReport verify(MakeModel&& make_model, ComputeLoss&& compute_loss,
                    const ProcessGroupManager& groups,
                    std::optional<double> tolerance = std::nullopt) {
  return detail::verify_with(make_model, compute_loss, false, groups, tolerance);
}

/// As `verify`, for a step that runs backward itself, as `Pipeline::forward_backward` does.
/// `run_step(model, groups)` returns the loss. It neither clips nor steps an optimizer.
template <typename MakeModel, typename RunStep>
VerifyReport verify_step(MakeModel&& make_model, RunStep&& run_step,
                         const ProcessGroupManager& groups,
                         std::optional<double> tolerance = std::nullopt) {
  return detail::verify_with(make_model, run_step, true, groups, tolerance);
}

}  // namespace shardwise
