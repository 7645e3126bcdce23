#include "checkpointer.h"

#include <c10/util/hash.h>

#include <cstdio>

namespace lm {
namespace {

/// The settings that change a model's results but not its weights' shapes, which `sw::load` checks.
/// Checkpoints hold a hash of this text, so it must not change for a model that runs already.
std::string describe(const sw::models::Config& config) {
  using sw::models::RopeType;
  const auto rope = config.rope.value_or(sw::models::Rope{});
  const bool is_plain = rope.type == RopeType::Default;
  std::string text =
      c10::str(config.heads, ' ', config.activation, ' ', config.norm_epsilon, ' ', config.tied,
               !config.attention_scale, config.scale_by_depth, ' ', rope.theta, ' ',
               is_plain ? 0 : rope.factor, ' ', rope.low_turns, ' ', rope.high_turns, ' ',
               static_cast<double>(rope.original_context), ' ', config.padding_id.value_or(-1));
  const bool is_early_family = config.family == "gpt2" || config.family == "llama";
  if (is_early_family && (is_plain || rope.type == RopeType::Llama3)) return text;
  const auto window_rope = config.window_rope.value_or(rope);
  return c10::str(text, ' ', config.family, ' ', config.attention_scale.value_or(0), ' ',
                  config.logit_cap.value_or(0), ' ', c10::Join(",", config.windows), ' ',
                  static_cast<int>(rope.type), ' ', rope.width, ' ', rope.amplitude, ' ',
                  rope.truncates, ' ', c10::Join(",", rope.short_factors), ' ',
                  c10::Join(",", rope.long_factors), ' ', window_rope.theta, ' ',
                  window_rope.factor);
}

/// The sum of a parameter's bit patterns in bfloat16. An integer sum is exact in any order, so it
/// is the same on every layout, with or without --bfloat16.
int64_t checksum(const Tensor& shard, const sw::Placement& placement, const sw::Group& pipeline) {
  const Tensor sum = at::zeros({}, shard.options().dtype(torch::kLong));
  for (const Tensor& block : shard.detach().flatten().split(1 << 18)) {  // a sum widens its input
    sum.add_(block.to(torch::kBFloat16).view(torch::kShort).sum(torch::kLong));
  }
  for (const sw::Split& split : placement) sw::all_reduce_(sum, split.group);
  // The stages that hold it have the same sum, and the others have 0.
  const Tensor sums = sw::all_gather(sum.view(1), 0, pipeline);
  return sums[sums.abs().argmax()].item<int64_t>();
}

std::string model_fingerprint(const Model& model) {
  std::string text = describe(model->config);
  for (const auto& module : model->modules(/*include_self=*/false)) {
    std::map<std::string, sw::Placement> placements;
    if (const auto* sharded = dynamic_cast<const sw::Sharded*>(module.get())) {
      placements = sharded->placements();
    }
    for (const auto& parameter : module->named_parameters(/*recurse=*/false)) {
      text +=
          c10::str(' ', checksum(parameter.value(), placements[parameter.key()], model->pipeline));
    }
  }
  return c10::sha1(text).str();
}

std::string describe_lora(const Settings& settings) {
  if (!settings.has_lora()) return {};
  const sw::models::AdapterOptions& lora = settings.lora;
  return c10::str("--lora ", lora.rank, " and --lora-alpha ",
                  lora.alpha.value_or(static_cast<double>(lora.rank)));
}

}  // namespace

RunIdentity identify_run(const Model& model, const TrainingPlan& plan, const Settings& settings) {
  return {{"batch", settings.batch},
          {"window", settings.window},
          {"model", model_fingerprint(model)},
          {"text", plan.training().fingerprint()},
          {"seed", std::to_string(settings.seed)},
          {"order", plan.describe_order()},
          {"schedule", plan.describe_schedule()},
          {"lora", describe_lora(settings)}};
}

Checkpointer::Checkpointer(const Model& model, RunIdentity run, sw::AdamW& optimizer,
                           const sw::ProcessGroupManager& groups, const Settings& settings)
    : trained_(sw::models::has_adapter(model) ? sw::lora_adapters(model) : model.ptr()),
      run_(std::move(run)),
      optimizer_(optimizer),
      groups_(groups),
      settings_(settings),
      folder_(settings.checkpoint) {}

Checkpointer::Resumed Checkpointer::resume(int64_t steps) {
  if (folder_.empty()) return {};
  // Saving at once shows a folder that cannot be used before any work is done.
  if (!sw::has_checkpoint(folder_)) {
    save(0, {});
    return {};
  }
  const auto saved = load();
  check_same_run(saved);
  Resumed resumed{saved.at("step").toInt(), {}};
  for (const auto& [option, count] :
       {std::pair{"--steps", steps}, {"--epochs", settings_.epochs}}) {
    if (!settings_.given.contains(option) || steps >= resumed.steps_done) continue;
    throw std::runtime_error(c10::str("the checkpoint is already past ", option, " ", count,
                                      ", with ", resumed.steps_done,
                                      " steps; give more, or another folder"));
  }
  // The RNG state now comes from the checkpoint, so its seed is the one to pass on.
  if (saved.contains("seed")) run_["seed"] = saved.at("seed");
  if (saved.contains("history")) {
    const Tensor bytes = saved.at("history").toTensor();
    resumed.history.assign(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel());
  }
  if (groups_.world().rank() != 0) return resumed;
  std::printf("resuming after step %ld\n", resumed.steps_done);
  if (saved.contains("learning_rate") &&
      saved.at("learning_rate").toDouble() != settings_.learning_rate) {
    std::printf("note: --learning-rate was %g, and is now %g\n",
                saved.at("learning_rate").toDouble(), settings_.learning_rate);
  }
  return resumed;
}

void Checkpointer::save(int64_t steps_done, const std::string& history) const {
  if (folder_.empty()) return;
  sw::CheckpointValues values = run_;
  values["step"] = steps_done;
  values["learning_rate"] = settings_.learning_rate;
  if (!history.empty()) {
    const Tensor bytes = at::empty({std::ssize(history)}, at::kByte);
    std::ranges::copy(history, bytes.data_ptr<uint8_t>());
    values["history"] = bytes;
  }
  sw::save(folder_, trained_, optimizer_, groups_, values);
}

void Checkpointer::save_on_stop(int64_t steps_done, const std::string& history) {
  if (folder_.empty()) {
    std::string name = "finetune-checkpoint";
    for (int number = 2; std::filesystem::exists(name); ++number)
      name = c10::str("finetune-checkpoint-", number);
    folder_ = sw::all_gather_object(name, groups_.world()).front().toStringRef();
  }
  save(steps_done, history);
  if (groups_.world().rank() != 0) return;
  std::printf("saved after step %ld; to go on, run the same command with --checkpoint %s\n",
              steps_done, folder_.c_str());
}

sw::CheckpointValues Checkpointer::load() try {
  return sw::load(folder_, trained_, optimizer_, groups_);
} catch (const sw::CheckpointError& error) {
  throw std::runtime_error(c10::str("cannot resume --checkpoint ", folder_.string(),
                                    " with this model and these --lora options: ", error.what()));
}

void Checkpointer::check_same_run(const sw::CheckpointValues& saved) const {
  for (const std::string key : {"step", "batch", "window"}) {
    if (!saved.contains(key)) {
      throw std::runtime_error("--checkpoint was not saved by finetune, since it has no `" + key +
                               "`; give another folder");
    }
  }
  // A checkpoint that lacks one of the other values is taken on trust.
  const auto differs = [&](const char* key) {
    return saved.contains(key) && saved.at(key) != run_.at(key);
  };
  const auto refuse_if = [](bool changed, const std::string& what) {
    if (!changed) return;
    throw std::runtime_error("the checkpoint was saved with " + what +
                             "; give the same, or another folder");
  };
  refuse_if(differs("model"), "another model");
  refuse_if(differs("text"), settings_.examples.empty() ? "another --text" : "other --data");
  refuse_if(differs("batch") || differs("window"),
            c10::str("--batch ", saved.at("batch"), " and --window ", saved.at("window")));
  // Without these values, a checkpoint is of a run that had none of their options.
  for (const auto& [key, plain] :
       {std::pair{"order", "no --data, --epochs, --shuffle or --validation"},
        {"schedule", "no --warmup or --schedule"},
        {"lora", "no --lora"}}) {
    const std::string earlier = saved.contains(key) ? saved.at(key).toStringRef() : "";
    refuse_if(earlier != run_.at(key).toStringRef(), earlier.empty() ? plain : earlier);
  }
  refuse_if(differs("seed") && settings_.given.contains("--seed"), "another --seed");
}

}  // namespace lm
