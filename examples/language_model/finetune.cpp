#include "finetune.h"

#include <cstdio>

#include "checkpointer.h"
#include "divergence.h"
#include "memory_check.h"
#include "progress.h"
#include "stop_signal.h"

namespace lm {
namespace {

double validation_loss(Model& model, const TrainingPlan& plan) {
  const torch::NoGradGuard no_grad;
  model->eval();
  double sum = 0;
  double count = 0;
  for (const auto& rows : plan.validation_rows()) {
    const Batch batch = plan.validation()->batch(rows);
    sum += model->loss(batch.ids, batch.targets, sw::StepCount{1}).item<double>();
    count += static_cast<double>(batch.count);
  }
  model->train();
  return sum / count;
}

/// Leaves the gradients of the mean over all the batches' targets, and returns that mean.
double run_as_pipeline(Model& model, const std::vector<Batch>& batches,
                       const sw::ProcessGroupManager& groups) {
  std::vector<sw::models::TokenBatch> micro_batches(batches.size());
  std::ranges::transform(batches, micro_batches.begin(), [](const Batch& batch) {
    return sw::models::TokenBatch{batch.ids, batch.targets};
  });
  const auto loss = model->forward_backward(micro_batches).item<double>();
  sw::sync_gradients(model, groups);
  return loss;
}

/// The same on one stage, where the gradients can be averaged during the last backward pass.
double accumulate(Model& model, const std::vector<Batch>& batches,
                  const sw::DistributedDataParallel& ddp) {
  sw::StepCount step{0};
  for (const Batch& batch : batches) step.count += batch.count;
  std::vector<Tensor> parts;
  for (const Batch& batch : batches) {
    std::optional<sw::DistributedDataParallel::NoSync> only_adds;
    if (&batch != &batches.back()) only_adds.emplace(ddp.no_sync());
    const Tensor loss = model->loss(batch.ids, batch.targets, step);
    loss.backward();
    parts.push_back(loss.detach());
  }
  return torch::stack(parts).sum().item<double>();
}

sw::AdamW make_optimizer(Model& model, const sw::ProcessGroupManager& groups,
                         const Settings& settings) {
  std::vector<Tensor> trained = sw::parameters(model);
  std::erase_if(trained, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  sw::AdamW optimizer(trained, torch::optim::AdamWOptions(settings.learning_rate));
  optimizer.shard_state(model, groups);
  return optimizer;
}

}  // namespace

void check_finetune(const sw::models::Config& config, const Settings& settings) {
  const auto require = [](bool holds, const char* problem) {
    if (!holds) throw std::runtime_error(problem);
  };
  const bool is_adapter = exists(settings.folder / "adapter_config.json");
  const bool has_adapter = is_adapter || settings.has_lora();
  require(!is_adapter || !settings.has_lora(),
          "the model is an adapter, which is trained further as it is; leave out --lora");
  require(has_adapter || !config.is_int8,
          "this model's weights are int8, and frozen; give --lora, or fine-tune the original");
  require(has_adapter || !settings.options.int8,
          "--int8 freezes the weights, so finetune needs --lora with it");
  require(has_adapter || !settings.merges,
          "--merge has no effect without --lora or an adapter; leave it out");
  if (settings.has_lora()) sw::models::adapter_plan(config, settings.lora);  // which checks them
  Progress::check_log(settings.log);
  if (settings.exported.empty()) return;
  sw::models::check_save_folder(settings.exported, settings.folder,
                                has_adapter && !settings.merges);
  const auto resolved = [](const auto& path) { return weakly_canonical(absolute(path)) / ""; };
  require(
      settings.checkpoint.empty() || resolved(settings.exported) != resolved(settings.checkpoint),
      "cannot export to the folder of --checkpoint; give another");
}

FinetuneResult finetune(Model& model, const TrainingPlan& plan,
                        const sw::ProcessGroupManager& groups, const Settings& settings) {
  const bool is_first = groups.world().rank() == 0;
  const RunIdentity identity = identify_run(model, plan, settings);
  if (settings.has_lora())
    sw::add_lora(model, sw::models::adapter_plan(model->config, settings.lora));
  if (settings.merges && model->config.tied && model->head->lora_a.defined()) {
    throw std::runtime_error(
        "this model's lm_head is tied to its embedding, so --merge cannot add an adapter to it");
  }
  if (settings.rows_a_pass() < settings.batch) sw::use_float32_gradients(model);
  const auto probe = [&](int64_t step) { return plan.micro_batches(step).front(); };
  const DivergenceCheck divergence(model, probe(0), groups);
  model->train();
  std::optional<sw::DistributedDataParallel> ddp;
  if (!runs_as_pipeline(settings, groups)) ddp.emplace(model, groups);
  sw::AdamW optimizer = make_optimizer(model, groups, settings);
  Checkpointer checkpointer(model, identity, optimizer, groups, settings);
  const auto [steps_done, history] = checkpointer.resume(plan.steps());
  if (steps_done > 0) divergence.check_weights(steps_done, probe(steps_done));
  auto& options = static_cast<torch::optim::AdamWOptions&>(optimizer.param_groups()[0].options());
  if (settings.weight_decay) options.weight_decay(*settings.weight_decay);
  if (is_first) {
    std::printf("steps: %ld, batch: %ld, rows to learn: %ld, rows to validate: %ld\n", plan.steps(),
                settings.batch, plan.training().size(),
                plan.validation() ? plan.validation()->size() : 0);
  }
  Progress progress(settings, is_first, plan.steps(), history);
  if (steps_done == 0 && plan.validation())
    progress.add_validation(0, validation_loss(model, plan));

  FinetuneResult result;
  const StopSignal stop(groups);
  for (int64_t step = steps_done; step < plan.steps(); ++step) {
    progress.start_step();
    const std::vector<Batch> batches = plan.micro_batches(step);
    const double loss =
        ddp ? accumulate(model, batches, *ddp) : run_as_pipeline(model, batches, groups);
    const double norm = sw::clip_grad_norm(model, groups, 1.0);
    divergence.check_step(step + 1, loss, norm);
    options.lr(plan.rate_at(step));
    optimizer.step();
    optimizer.zero_grad();
    result.losses.push_back(loss);
    int64_t tokens = 0;
    for (const Batch& batch : batches) tokens += batch.tokens;
    progress.finish_step(step + 1, loss, norm, options.lr(), tokens);
    if (plan.validates_after(step)) progress.add_validation(step + 1, validation_loss(model, plan));
    const bool is_last = step + 1 == plan.steps();
    result.signal = stop.received();
    if (result.signal == 0 && !is_last && (step + 1) % settings.save_every != 0) continue;
    divergence.check_weights(step + 1, probe(step + 1));
    if (result.signal != 0) {
      checkpointer.save_on_stop(step + 1, progress.history());
      return result;
    }
    checkpointer.save(step + 1, progress.history());
    if (is_first && !settings.checkpoint.empty())
      std::printf("saved to %s\n", settings.checkpoint.c_str());
  }
  if (settings.merges) sw::merge_lora(model);
  if (!settings.exported.empty()) {
    sw::models::save_pretrained(settings.exported, model, groups, settings.folder,
                                settings.base_model);
    if (is_first) std::printf("exported to %s\n", settings.exported.c_str());
  }
  print_peak_memory(groups);
  result.signal = stop.received();
  return result;
}

}  // namespace lm
