#include "settings.h"

namespace lm {
namespace {

bool has_task(const Settings& settings, const std::vector<std::string>& tasks) {
  return std::ranges::find_first_of(settings.tasks, tasks) != settings.tasks.end();
}

void refuse_unused_options(const Settings& settings) {
  const auto require = [&](bool used, const std::vector<std::string>& names, const char* needs) {
    for (const std::string& name : names) {
      if (!used && settings.given.contains(name)) {
        throw std::runtime_error(name + " has no effect without " + needs + "; leave it out");
      }
    }
  };
  const bool generates = has_task(settings, {"generate"});
  const bool samples = generates && settings.top_k > 1;
  const bool trains = has_task(settings, {"finetune", "verify"});
  require(generates, {"--new-tokens", "--top-k", "--temperature"}, "a prompt to generate from");
  require(samples, {"--temperature"}, "a --top-k above 1");
  require(has_task(settings, {"score"}), {"--logits"}, "the task score");
  require(has_task(settings, {"finetune"}),
          {"--steps", "--learning-rate", "--checkpoint", "--save-every", "--export"},
          "the task finetune");
  require(!settings.checkpoint.empty(), {"--save-every"}, "--checkpoint");
  require(trains, {"--dropout", "--recompute"}, "the task finetune or verify");
  require(trains || has_task(settings, {"score"}), {"--window", "--batch"},
          "the task score, finetune or verify");
  require(has_task(settings, {"generate", "score", "finetune"}), {"--bfloat16"},
          "a task other than verify, which runs in float32");
  require(samples || settings.options.dropout > 0, {"--seed"},
          "a --top-k above 1 or a --dropout above 0");
}

/// An empty path, as an unset shell variable gives, would otherwise mean "do not write".
std::string check_path(const std::string& path) { return path.empty() ? "the path is empty" : ""; }

}  // namespace

void add_options(CLI::App& app, Settings& settings) {
  app.option_defaults()->always_capture_default();
  app.add_option("folder", settings.folder, "With config.json and safetensors")->required();
  app.add_option("tasks", settings.tasks, "Done in the order given")
      ->required()
      ->check(CLI::IsMember({"generate", "score", "finetune", "verify"}));
  app.add_option("--layout", settings.layout)->required();
  app.add_option("--input", settings.input, R"(JSON with the ids of "prompt", "text" and "stops")")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--output", settings.output, "For a JSON list of each task's result")->required();
  app.add_option("--logits", settings.logits, "score: save the first window's, for torch.load")
      ->check(check_path);
  app.add_option("--new-tokens", settings.new_tokens)->check(CLI::PositiveNumber);
  app.add_option("--top-k", settings.top_k, "1 is greedy")->check(CLI::PositiveNumber);
  app.add_option("--temperature", settings.temperature, "With a --top-k above 1")
      ->check(CLI::PositiveNumber);
  app.add_option("--window", settings.window, "Tokens in a row of a batch")
      ->check(CLI::PositiveNumber);
  app.add_option("--batch", settings.batch, "Rows on all ranks together")
      ->check(CLI::PositiveNumber);
  app.add_option("--steps", settings.steps)->check(CLI::PositiveNumber);
  app.add_option("--checkpoint", settings.checkpoint,
                 "finetune: a folder to save to, and to resume from")
      ->check(check_path);
  app.add_option("--save-every", settings.save_every, "Steps between saves")
      ->check(CLI::PositiveNumber);
  app.add_option("--export", settings.exported,
                 "finetune: a folder for the result, for transformers")
      ->check(check_path);
  app.add_option("--learning-rate", settings.learning_rate)->check(CLI::NonNegativeNumber);
  app.add_option("--dropout", settings.options.dropout)->check(CLI::Range(0.0, 1.0));
  app.add_option("--seed", settings.seed, "For sampling and dropout");
  app.add_flag("--sequence-parallel", settings.options.sequence_parallel);
  app.add_flag("--recompute", settings.options.recompute, "Keep no block's activations");
  app.add_flag("--bfloat16", settings.bfloat16, "Use 16-bit weights");
  app.add_flag("--check-only", settings.check_only, "Check the options, and read no model");
  app.callback([&app, &settings] {
    for (const CLI::Option* option : app.parse_order()) settings.given.insert(option->get_name());
    refuse_unused_options(settings);
  });
}

std::vector<std::string> notes_on(const Config& config, const Settings& settings) {
  std::vector<std::string> notes;
  if (!settings.bfloat16 && !config.dtype.empty() && config.dtype != "float32") {
    notes.push_back("config.json's `dtype` of " + config.dtype +
                    " is not used: the model runs in float32, or in bfloat16 with --bfloat16");
  }
  if (!config.dropout_keys.empty() && has_task(settings, {"finetune", "verify"})) {
    notes.push_back(c10::str("config.json's dropout (", c10::Join(", ", config.dropout_keys),
                             ") is not used: --dropout sets it, to ", settings.options.dropout,
                             ", and attention weights get none"));
  }
  if (settings.given.contains("--window") && settings.window > config.context) {
    notes.push_back(c10::str("--window ", settings.window, " is cut to the model's context of ",
                             config.context));
  }
  return notes;
}

}  // namespace lm
