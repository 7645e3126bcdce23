#include "training/pipeline/step_checks.h"

#include <ATen/Functions.h>
#include <c10/util/hash.h>

#include "layers/versions.h"
#include "shardwise/parallel/collectives.h"
#include "training/checkpoint/replica_drift.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// What each stage tells the others before a step.
enum StepField { kKey, kMicroBatches, kStepCount, kDivision, kContents };

size_t hash_of_division(const Stage& stage, const std::vector<ModelTensor>& tensors) {
  size_t hash = c10::get_hash(stage.counts, model_fingerprint(tensors));
  for (const ModelTensor& entry : tensors) hash = c10::get_hash(hash, entry.stages->holders);
  return hash;
}

/// Reading a GPU's values would stop it, so only their shapes count.
size_t hash_of_contents(const std::vector<MicroBatch>& batches) {
  size_t hash = 0;
  for (const MicroBatch& batch : batches) {
    for (const at::Tensor& x : batch.tensors) {
      if (!x.defined() || x.is_nested()) continue;
      hash = c10::get_hash(hash, x.sizes());
      if (!x.is_cpu() || x.layout() != at::kStrided) continue;
      hash = c10::get_hash(hash, bytes_of_packed(packed_on_host(x)));
    }
  }
  return hash;
}

}  // namespace

void check_batches(const std::vector<MicroBatch>& batches) {
  if (batches.empty()) {
    throw Error(
        "Pipeline: there are no micro-batches; a rank without samples gives one that has no rows");
  }
  for (size_t index = 0; index < batches.size(); ++index) {
    for (const at::Tensor& x : batches[index].tensors) {
      if (!x.defined() || !x.requires_grad() || !c10::GradMode::is_enabled()) continue;
      throw Error(concat("Pipeline: a tensor of micro-batch ", index, " needs a gradient, which ",
                         "no stage would get whole; detach it, or compute it in the first layer"));
    }
  }
}

void check_loss(const std::vector<at::Tensor>& outputs, int micro_batch) {
  const bool is_one = outputs.size() == 1 && outputs[0].defined();
  if (is_one && outputs[0].numel() == 1 && outputs[0].requires_grad()) return;
  throw Error(concat("Pipeline: for micro-batch ", micro_batch, ", the last layer returned ",
                     outputs.size() != 1       ? concat(outputs.size(), " tensors")
                     : !is_one                 ? "an undefined tensor"
                     : outputs[0].numel() != 1 ? concat("the shape ", outputs[0].sizes())
                                               : "a number that needs no gradient",
                     "; forward_backward takes one number, the sum of the losses"));
}

uint64_t agree_on_pipeline_step(const Stage& stage, const std::vector<ModelTensor>& tensors,
                                const std::vector<MicroBatch>& batches, int64_t count,
                                uint64_t key) {
  const Group& pipeline = stage.groups.pipeline();
  if (pipeline.size() == 1) return key;
  const size_t contents = stage.groups.layout().check_calls ? hash_of_contents(batches) : 0;
  const at::Tensor own = at::tensor(
      {static_cast<int64_t>(key), static_cast<int64_t>(batches.size()), count,
       static_cast<int64_t>(hash_of_division(stage, tensors)), static_cast<int64_t>(contents)});
  const at::Tensor all =
      all_gather(own.unsqueeze(0), 0, pipeline, Partition::even(pipeline.size(), pipeline.size()));
  const auto table = all.accessor<int64_t, 2>();
  for (int other = 1; other < pipeline.size(); ++other) {
    const auto compare = [&](StepField field, const char* what, const char* remedy) {
      if (table[other][field] == table[0][field]) return;
      const std::string values = concat(" (", table[0][field], " and ", table[other][field], ")");
      throw MismatchError(concat("Pipeline: stages 0 and ", other, " have different ", what,
                                 field < kDivision ? values : "", "; ", remedy));
    };
    const auto call_of = [&](int one) {
      return std::string(table[one][kStepCount] > 0 ? "forward_backward" : "forward");
    };
    if (call_of(0) != call_of(other)) {
      throw MismatchError(concat("Pipeline: stage 0 called ", call_of(0), ", but stage ", other,
                                 " called ", call_of(other), "; make the same call on all ranks"));
    }
    compare(kMicroBatches, "numbers of micro-batches", "give every stage the same ones");
    compare(kStepCount, "step counts", "give all ranks the count of the whole step");
    compare(kDivision, "models or layers", "build the whole model and all layers on every rank");
    compare(kContents, "micro-batches",
            "give every stage the same ones: split the batch, and make the sampler, over "
            "groups.data() only");
  }
  return table[0][kKey];
}

TensorWatch::TensorWatch(const std::vector<ModelTensor>& tensors, const Stage& stage)
    : tensors_(tensors) {
  for (const ModelTensor& entry : tensors) {
    versions_.push_back(sum_of_versions(entry.tensor));
    if (entry.stages || stage.counts.size() == 1) continue;
    throw ConfigError("Pipeline: `" + entry.name() +
                      "` was added or replaced after the model was divided, so it has no stage; "
                      "make a new Pipeline");
  }
}

void TensorWatch::check() const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const ModelTensor& entry = tensors_[i];
    if (!entry.stages) continue;
    const bool has_changed = sum_of_versions(entry.tensor) != versions_[i];
    const std::string holders = join(entry.stages->holders, " and ");
    if (!entry.is_here() && (has_changed || entry.tensor.grad().defined())) {
      throw Error(concat("Pipeline: stage ", entry.stages->own_stage, " has used `", entry.name(),
                         "`, which is on stage ", holders, "; add it to that layer's `modules`"));
    }
    if (has_changed && entry.stages->holders.size() > 1) {
      throw Error(concat("Pipeline: a layer has changed `", entry.name(), "`, so its copies on ",
                         "stages ", holders, " now differ; give each layer its own"));
    }
  }
}

}  // namespace shardwise::detail
