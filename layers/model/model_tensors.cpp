#include "layers/model/model_tensors.h"

#include <unordered_map>

#include "layers/model/module_walk.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/embedding.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using Declared = std::multimap<std::string, Placement>;

Declared declared_placements(const torch::nn::Module& model) {
  Declared declared;
  for_each_module(model, [&](const std::string& prefix, const torch::nn::Module& module) {
    const auto* sharded = dynamic_cast<const Sharded*>(&module);
    if (sharded == nullptr) return;
    for (auto& [name, placement] : sharded->placements()) {
      declared.emplace(prefix + name, std::move(placement));
    }
  });
  return declared;
}

at::IntArrayRef shard_shape(const ModelTensor& entry) {
  return entry.is_here() ? entry.tensor.sizes() : at::IntArrayRef(entry.stages->shape);
}

/// Sets the tensor's placement from the entries for any of its names, and removes those entries.
void take_placement(ModelTensor& entry, Declared& declared) {
  const std::string* source = nullptr;
  for (const std::string& name : entry.names) {
    while (auto node = declared.extract(name)) {
      Placement placement = checked_placement(node.mapped(), shard_shape(entry), "`" + name + "`");
      std::erase_if(placement, [](const Split& split) { return split.group.size() == 1; });
      if (source != nullptr && !std::ranges::equal(placement, entry.placement, same_split)) {
        throw ConfigError(concat("one tensor is placed in two ways: `", *source, "` says ",
                                 describe(entry.placement), ", and `", name, "` says ",
                                 describe(placement), "; make them agree"));
      }
      entry.placement = std::move(placement);
      source = &name;
    }
  }
}

std::string describe_tensor(const ModelTensor& entry) {
  return concat("`", entry.name(), "` ", c10::getDtypeNames(entry.tensor.scalar_type()).first, " [",
                join(entry.whole_shape()), "]");
}

std::string first_nonempty_along(std::string finding, const std::vector<Group>& axes) {
  for (const Group& axis : axes) {
    for (const c10::IValue& other : all_gather_object(finding, axis)) {
      finding = other.toStringRef();
      if (!finding.empty()) break;
    }
  }
  return finding;
}

}  // namespace

std::vector<int64_t> ModelTensor::whole_shape() const {
  return detail::whole_shape(shard_shape(*this), placement);
}

Replicas ModelTensor::replicas(const ProcessGroupManager& groups) const {
  if (!stages) return {placement, groups};
  if (stages->stages != groups.pipeline().size()) {
    throw ConfigError(concat("the model is divided into ", stages->stages, " stages, but this ",
                             "manager has ", groups.pipeline().size(), "; pass the Pipeline's"));
  }
  return {placement, groups, stages->holders};
}

at::Tensor whole_on_all_stages(const ModelTensor& entry, const at::Tensor& local,
                               const ProcessGroupManager& groups) {
  if (!entry.stages) return whole_tensor(local, entry.placement);
  const at::Tensor whole = entry.replicas(groups).is_held_by(groups.world().rank())
                               ? whole_tensor(local, entry.placement).contiguous()
                               : at::empty(entry.whole_shape(), local.options());
  return broadcast_(whole, entry.stages->holders.front(), groups.pipeline());
}

std::vector<ModelTensor> model_tensors(ModuleRef model) {
  std::vector<ModelTensor> tensors;
  std::unordered_map<const c10::TensorImpl*, size_t> seen;
  const auto add = [&](const torch::OrderedDict<std::string, at::Tensor>& named,
                       bool is_parameter) {
    for (const auto& item : named) {
      const auto [place, is_new] = seen.emplace(item->unsafeGetTensorImpl(), tensors.size());
      if (is_new) tensors.push_back({{}, item.value(), {}, is_parameter, stage_mark(item.value())});
      tensors[place->second].names.push_back(item.key());
    }
  };
  add(model.get().named_parameters(), true);
  add(model.get().named_buffers(), false);

  Declared declared = declared_placements(model.get());
  for (ModelTensor& entry : tensors) take_placement(entry, declared);
  if (!declared.empty()) {
    throw ConfigError(concat("placements() names `", declared.begin()->first,
                             "`, which is no parameter or buffer; use the name it was registered "
                             "under, relative to the module"));
  }
  return tensors;
}

std::vector<ModelTensor> model_parameters(ModuleRef model) {
  auto tensors = model_tensors(model);
  std::erase_if(tensors, [](const ModelTensor& entry) { return !entry.is_parameter; });
  return tensors;
}

void reject_id_dependent_options(const torch::nn::Module& model, const Group& group) {
  if (group.size() == 1) return;
  for_each_module(model, [&](const std::string&, const torch::nn::Module& module) {
    const auto* table = dynamic_cast<const EmbeddingImpl*>(&module);
    if (table == nullptr || !(table->options.max_norm() || table->options.scale_grad_by_freq()))
      return;
    throw ConfigError(concat("Embedding: `",
                             table->options.max_norm() ? "max_norm" : "scale_grad_by_freq",
                             "` is not supported when the ids differ across '", group.name(),
                             "', since the result would depend on the layout; leave it out"));
  });
}

uint64_t model_fingerprint(const std::vector<ModelTensor>& tensors) {
  CallSignature all{.operation = {}};
  for (const ModelTensor& entry : tensors) {
    const auto shape = entry.whole_shape();
    all.contents += entry.name();
    all.dims.push_back(static_cast<int64_t>(entry.tensor.scalar_type()));
    all.lengths.append(shape.begin(), shape.end());
  }
  return all.fingerprint();
}

void check_same_model(const std::vector<ModelTensor>& tensors, const Group& group) {
  std::vector<std::string> descriptions;
  descriptions.reserve(tensors.size());
  for (const ModelTensor& entry : tensors) descriptions.push_back(describe_tensor(entry));
  const auto compare = [&](const std::string& contents) {
    group.communicator().run("compare", 0, [&](CallContext& call) {
      call.signature.contents = contents;
      call.host().checked_barrier(call.signature.fingerprint());
    });
  };
  try {
    compare(join(descriptions));
  } catch (const MismatchError&) {
    // All ranks get here. Comparing tensor by tensor makes the error name the first that differs.
    for (const std::string& one : descriptions) compare(one);
    compare("no more tensors");
    throw;
  }
}

void check_same_model(const std::vector<ModelTensor>& tensors, const std::vector<Group>& axes) {
  std::string difference;
  for (const Group& axis : axes) {
    try {
      check_same_model(tensors, axis);
    } catch (const MismatchError& error) {
      if (difference.empty()) difference = error.what();
    }
  }
  difference = first_nonempty_along(difference, axes);
  if (difference.empty()) return;
  throw MismatchError(difference + " They must also hold the same model, with the same names.");
}

at::Tensor gather_from_all_ranks(const at::Tensor& x, const ProcessGroupManager& groups) {
  at::Tensor all = x.unsqueeze(0);
  for (const Group& axis : groups.axes()) {
    all = all_gather(all, 0, axis, Partition::even(all.size(0) * axis.size(), axis.size()));
  }
  return all;
}

std::string first_nonempty(std::string finding, const ProcessGroupManager& groups) {
  return first_nonempty_along(std::move(finding), groups.axes());
}

}  // namespace shardwise::detail
