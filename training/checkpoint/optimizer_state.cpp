#include "training/checkpoint/optimizer_state.h"

#include <ATen/OpMathType.h>

#include <set>

#include "layers/gradient_dtype.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/training/adamw.h"
#include "training/checkpoint/all_ranks.h"
#include "training/checkpoint/optimizer_kinds.h"
#include "training/optim/state_shards.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using GroupTensors = std::vector<const ModelTensor*>;

std::string state_name(const std::string& field, const std::string& parameter) {
  return concat("optimizer.", field, ".", parameter);
}

/// The model's tensors in each of the optimizer's groups, each once.
std::vector<GroupTensors> members_of(const torch::optim::Optimizer& optimizer,
                                     const std::vector<ModelTensor>& weights) {
  std::unordered_map<const c10::TensorImpl*, const ModelTensor*> unseen;
  for (const ModelTensor& weight : weights) unseen[weight.tensor.unsafeGetTensorImpl()] = &weight;
  std::vector<GroupTensors> groups;
  for (const auto& group : optimizer.param_groups()) {
    groups.emplace_back();
    for (const at::Tensor& parameter : group.params()) {
      const auto found = unseen.find(parameter.unsafeGetTensorImpl());
      if (found == unseen.end()) {
        throw CheckpointError(
            concat("the optimizer has a tensor of the shape ", parameter.sizes(),
                   " that is not in the model, so it has no name; register it there"));
      }
      if (found->second != nullptr) groups.back().push_back(std::exchange(found->second, nullptr));
    }
  }
  return groups;
}

/// The name that `parameter` has in a saved group. A tied parameter may have any of its names.
std::string saved_name(const ModelTensor& parameter, std::set<std::string>& unmatched,
                       size_t group) {
  for (const std::string& name : parameter.names) {
    if (unmatched.erase(name) > 0) return name;
  }
  throw CheckpointError(
      concat("`", parameter.name(), "` was not in the optimizer's group ", group,
             " when it was saved; make the groups as before, or load the model alone"));
}

void set_options(const OptionFields& fields, const std::map<std::string, double>& saved) {
  for (const auto& [name, field] : fields) {
    if (!saved.contains(name))
      throw CheckpointError("the optimizer's option `" + name + "` is missing");
    std::visit([value = saved.at(name)](
                   auto* member) { *member = static_cast<std::decay_t<decltype(*member)>>(value); },
               field);
  }
}

std::unique_ptr<torch::optim::OptimizerParamState> copy_of_state(
    const torch::optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found != optimizer.state().end() && found->second ? found->second->clone()
                                                           : kind_of(optimizer).new_state();
}

/// The form of a parameter's state on this rank.
struct StateForm {
  StateForm(const torch::optim::Optimizer& optimizer, const ModelTensor& parameter)
      : rows(parameter.tensor.detach()), placement(parameter.placement), dtype(rows.scalar_type()) {
    if (kind_of(optimizer).has_master_weights) dtype = at::toOpMathType(dtype);
    if (kind_of(optimizer).keeps_gradients) dtype = gradient_dtype(parameter.tensor);
    const auto* ours = dynamic_cast<const AdamW*>(&optimizer);
    if (const auto split = ours != nullptr ? ours->state_split(parameter.tensor) : std::nullopt) {
      rows = own_rows(rows, &*split);
      placement.push_back(*split);
    }
  }

  /// Memory for one tensor of state. It reuses the optimizer's `present` tensor if that fits.
  at::Tensor storage(const at::Tensor& present = {}) const {
    const bool fits = present.defined() && !present.is_sparse() &&
                      present.sizes() == rows.sizes() && present.scalar_type() == dtype &&
                      present.device() == rows.device() && present.is_non_overlapping_and_dense();
    return fits ? present : at::empty_like(rows, dtype);
  }

  at::Tensor rows;  // those of the parameter whose state this rank keeps
  Placement placement;
  at::ScalarType dtype;
};

/// One parameter's state on this rank: a copy that shares its tensors, or an empty one.
struct LocalState {
  const ModelTensor* parameter;
  StateForm form;
  std::unique_ptr<torch::optim::OptimizerParamState> state;
  StateFields fields;
};

std::vector<LocalState> describe_optimizer(const torch::optim::Optimizer& optimizer,
                                           SaveContents& contents) {
  const OptimizerKind& kind = kind_of(optimizer);
  const auto members = members_of(optimizer, contents.weights);
  contents.manifest.optimizer = {kind.name, {}};
  std::vector<LocalState> states;
  for (size_t i = 0; i < members.size(); ++i) {
    const auto options = optimizer.param_groups()[i].options().clone();
    Manifest::Group& group = contents.manifest.optimizer->groups.emplace_back();
    for (const auto& [name, field] : kind.options(*options)) {
      group.options[name] =
          std::visit([](auto* member) { return static_cast<double>(*member); }, field);
      if (!std::isfinite(group.options[name]))
        throw CheckpointError("the optimizer's `" + name + "` is not finite");
    }
    for (const ModelTensor* parameter : members[i]) {
      group.parameters.push_back(parameter->name());
      auto state = copy_of_state(optimizer, parameter->tensor);
      StateFields fields = kind.state(*state, *options);
      StateForm form(optimizer, *parameter);
      for (const auto& field : fields.tensors) {
        if (!field.tensor->defined() || field.tensor->sizes() == form.rows.sizes()) continue;
        throw CheckpointError(
            "`" + state_name(field.name, parameter->name()) +
            "` does not have its parameter's shape; make the optimizer after the model is split");
      }
      states.push_back({parameter, std::move(form), std::move(state), std::move(fields)});
    }
  }
  return states;
}

}  // namespace

// A rank that never used its shard of a parameter has no state for it. So the ranks all-reduce
// which state tensors exist, and the greatest step count, and such a rank saves initial values.
void add_optimizer(const torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups,
                   SaveContents& contents) {
  std::vector<LocalState> states;
  on_all_ranks(groups, [&] { states = describe_optimizer(optimizer, contents); });
  std::vector<int64_t> counts;
  for (const LocalState& local : states) {
    for (const auto& field : local.fields.tensors)
      counts.push_back(field.tensor->defined() ? 1 : 0);
    counts.push_back(local.fields.step != nullptr ? *local.fields.step : 0);
  }
  const at::Tensor agreed = at::tensor(counts);
  for (const Group& axis : groups.axes()) all_reduce_(agreed, axis, ReduceOp::Max);

  const auto* count = agreed.data_ptr<int64_t>();
  for (const LocalState& local : states) {
    const ModelTensor& parameter = *local.parameter;
    const size_t before = contents.state.size();
    for (const auto& field : local.fields.tensors) {
      if (*count++ == 0) continue;
      at::Tensor values =
          field.tensor->defined() ? field.tensor->to_dense() : local.form.storage().zero_();
      if (!field.tensor->defined() && field.name == "master") values.copy_(local.form.rows);
      contents.state.push_back({{state_name(field.name, parameter.name())},
                                values,
                                local.form.placement,
                                false,
                                parameter.stages});
    }
    const at::Tensor step = at::scalar_tensor(*count++, at::kLong);
    if (local.fields.step == nullptr || contents.state.size() == before) continue;
    contents.state.push_back({{state_name("step", parameter.name())}, step, {}, false});
  }
}

OptimizerLoader::OptimizerLoader(const SafetensorsReader& state, const Manifest& manifest,
                                 torch::optim::Optimizer& optimizer,
                                 const std::vector<ModelTensor>& weights)
    : optimizer_(optimizer) {
  const OptimizerKind& kind = kind_of(optimizer);
  const auto members = members_of(optimizer, weights);
  if (!manifest.optimizer)
    throw CheckpointError("it was saved without an optimizer; load the model alone");
  const auto& saved = *manifest.optimizer;
  if (saved.kind != kind.name || saved.groups.size() != members.size()) {
    throw CheckpointError(concat("it holds the state of ", saved.kind, " with ",
                                 saved.groups.size(), " parameter groups, not of ", kind.name,
                                 " with ", members.size(),
                                 "; make the optimizer as before, or load the model alone"));
  }

  std::vector<ModelTensor> wanted;
  const auto add_state = [&](const ModelTensor& parameter, const std::string& name,
                             const torch::optim::OptimizerOptions& options) {
    auto fresh = copy_of_state(optimizer, parameter.tensor);
    const StateFields fields = kind.state(*fresh, options);
    const auto is_saved = [&](const auto& field) {
      return state.tensors().contains(state_name(field.name, name));
    };
    if (!kind.needs_state && std::none_of(fields.tensors.begin(), fields.tensors.end(), is_saved))
      return;
    const StateForm form(optimizer, parameter);
    for (const auto& field : fields.tensors) {
      const bool is_wanted = field.needed || is_saved(field);
      *field.tensor = is_wanted ? form.storage(*field.tensor) : at::Tensor();
      if (is_wanted)
        wanted.push_back({{state_name(field.name, name)},
                          *field.tensor,
                          form.placement,
                          false,
                          parameter.stages});
    }
    if (fields.step != nullptr) {
      steps_.emplace_back(fields.step, at::zeros({}, at::kLong));
      wanted.push_back({{state_name("step", name)}, steps_.back().second, {}, false});
    }
    states_[parameter.tensor.unsafeGetTensorImpl()] = std::move(fresh);
  };
  for (size_t i = 0; i < members.size(); ++i) {
    options_.push_back(optimizer.param_groups()[i].options().clone());
    set_options(kind.options(*options_.back()), saved.groups[i].options);
    std::set<std::string> unmatched(saved.groups[i].parameters.begin(),
                                    saved.groups[i].parameters.end());
    for (const ModelTensor* parameter : members[i])
      add_state(*parameter, saved_name(*parameter, unmatched, i), *options_.back());
    if (unmatched.empty()) continue;
    throw CheckpointError(
        concat("`", *unmatched.begin(), "` was in the optimizer's group ", i,
               " when it was saved; make the groups as before, or load the model alone"));
  }

  TensorNames others = {{"values.**", ""}, {"random.**", ""}};
  if (!kind.has_master_weights) others.push_back({state_name("master", "**"), ""});
  loader_.emplace(state, std::move(wanted), NameRules(others),
                  "the saved state does not fit the optimizer.",
                  "Make the optimizer as before, or load the model alone.");
}

void OptimizerLoader::load() {
  loader_->load();
  for (const auto& [step, value] : steps_) *step = value.item<int64_t>();
  optimizer_.state().clear();
  for (auto& [key, state] : states_) optimizer_.state()[key] = std::move(state);
  for (size_t i = 0; i < options_.size(); ++i) {
    // In place, since a program may keep a reference to a group's options.
    const OptimizerKind& kind = kind_of(optimizer_);
    const OptionFields saved = kind.options(*options_[i]);
    for (const auto& [name, field] : kind.options(optimizer_.param_groups()[i].options())) {
      std::visit([&source = saved.at(name)](
                     auto* member) { *member = *std::get<decltype(member)>(source); },
                 field);
    }
  }
}

}  // namespace shardwise::detail
