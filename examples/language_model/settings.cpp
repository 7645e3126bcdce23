#include "settings.h"

namespace lm {
namespace {

bool has_task(const Settings& settings, const std::vector<std::string>& tasks) {
  return std::ranges::find_first_of(settings.tasks, tasks) != settings.tasks.end();
}

/// Without a --top-k, any other option of sampling asks for it, over all tokens.
bool samples(const Settings& settings) {
  const auto& given = settings.given;
  if (settings.temperature == 0) return false;
  if (given.contains("--top-k")) return settings.top_k != 1;
  return given.contains("--temperature") || given.contains("--top-p") || given.contains("--min-p");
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
  const bool trains = has_task(settings, {"finetune", "verify"});
  require(generates,
          {"--new-tokens", "--top-k", "--temperature", "--top-p", "--min-p", "--repetition-penalty",
           "--stream"},
          "a prompt to generate from");
  const bool is_cold = settings.temperature == 0;
  require(!is_cold || settings.top_k == 1, {"--top-k"}, "a --temperature above 0");
  require(!is_cold, {"--top-p", "--min-p"}, "a --temperature above 0");
  require(is_cold || samples(settings), {"--temperature", "--top-p", "--min-p"},
          "a --top-k other than 1");
  require(has_task(settings, {"score"}), {"--logits"}, "the task score");
  require(has_task(settings, {"finetune"}),
          {"--steps",
           "--learning-rate",
           "--checkpoint",
           "--save-every",
           "--export",
           "--examples",
           "--validation-examples",
           "--epochs",
           "--shuffle",
           "--no-shuffle",
           "--micro-batch",
           "--warmup",
           "--schedule",
           "--weight-decay",
           "--validation",
           "--validate-every",
           "--lora",
           "--merge",
           "--log",
           "--memory",
           "--base-model"},
          "the task finetune");
  require(!settings.checkpoint.empty(), {"--save-every"}, "--checkpoint");
  require(settings.has_lora(), {"--lora-alpha", "--lora-targets"}, "--lora");
  require(!settings.exported.empty(), {"--merge"}, "--export");
  require(settings.validation > 0 || !settings.validation_examples.empty(), {"--validate-every"},
          "--validation or --validation-data");
  require(trains, {"--dropout", "--recompute", "--balancing-loss"}, "the task finetune or verify");
  require(trains || has_task(settings, {"score"}) || settings.given.contains("--expert-group"),
          {"--context-group"}, "the task score, finetune or verify, or --expert-group");
  require(trains || has_task(settings, {"score"}), {"--window"},
          "the task score, finetune or verify");
  require(trains || has_task(settings, {"score"}) || settings.given.contains("--stream"),
          {"--batch"}, "the task score, finetune or verify, or --prompts");
  require(has_task(settings, {"generate", "score", "finetune"}), {"--bfloat16", "--dtype"},
          "a task other than verify, which runs in float32");
  require(samples(settings) || settings.options.dropout > 0 || settings.shuffles ||
              settings.has_lora() || (settings.validation > 0 && !settings.examples.empty()),
          {"--seed"}, "sampling, shuffling, --lora or a --dropout above 0");
  if (has_task(settings, {"finetune"}) && settings.options.dtype == at::kHalf) {
    throw std::runtime_error(
        "finetune has no loss scaling, so small gradients would vanish in float16; give --dtype "
        "bfloat16");
  }
  if (has_task(settings, {"verify"}) && settings.options.int8) {
    throw std::runtime_error("--int8 freezes the weights, so it does not go with verify");
  }
  if (settings.warmup >= 1 && std::trunc(settings.warmup) != settings.warmup) {
    throw std::runtime_error("--warmup is a whole number of steps, or a share of them below 1");
  }
}

/// An empty path, as an unset shell variable gives, would otherwise mean "do not write".
std::string check_path(const std::string& path) { return path.empty() ? "the path is empty" : ""; }

std::string check_name(const std::string& name) { return name.empty() ? "the name is empty" : ""; }

/// CLI11's own ranges let a NaN pass.
CLI::Validator number_between(double least, double most) {
  return {[=](const std::string& text) {
            double value = NAN;
            CLI::detail::lexical_cast(text, value);
            return value >= least && value <= most
                       ? ""
                       : c10::str("give a number from ", least, " to ", most);
          },
          "NUMBER"};
}

void add_finetune_options(CLI::App& app, Settings& settings) {
  const auto add = [&](const std::string& name, auto& value, const std::string& help) {
    return app.add_option(name, value, help)->group("For finetune");
  };
  const auto count = CLI::Range(int64_t{1}, int64_t{1} << 30);
  add("--examples", settings.examples, "What ./run lm makes of --data")->check(CLI::ExistingPath);
  add("--validation-examples", settings.validation_examples, "The same for --validation-data")
      ->check(CLI::ExistingPath);
  add("--epochs", settings.epochs, "Passes over the data; with --data, 1 by default")
      ->check(count)
      ->excludes("--steps");
  CLI::Option* const shuffle = app.add_flag("--shuffle", settings.shuffles,
                                            "A new order in each epoch; the default with --data")
                                   ->disable_flag_override()
                                   ->group("For finetune");
  app.add_flag("--no-shuffle", "Keep the file's order")
      ->disable_flag_override()
      ->excludes(shuffle)
      ->group("For finetune");
  add("--micro-batch", settings.micro_batch, "Rows in a forward pass, on all ranks together")
      ->check(count);
  add("--warmup", settings.warmup, "Steps in which the rate rises or, below 1, their share")
      ->check(number_between(0, 1e9));
  add("--schedule", settings.schedule, "How the rate falls to 0 afterwards")
      ->transform(CLI::IsMember({"constant", "linear", "cosine"}, CLI::ignore_case));
  add("--weight-decay", settings.weight_decay, "AdamW's; 0.01 by default")
      ->check(number_between(0, 1e3));
  add("--validation", settings.validation, "The share of the data to hold out")
      ->check(number_between(1e-6, 0.9))
      ->excludes("--validation-examples");
  add("--validate-every", settings.validate_every, "Steps; by default, those of an epoch")
      ->check(count);
  add("--lora", settings.lora.rank, "Train only a LoRA adapter of this rank")
      ->check(CLI::Range(1, 1 << 16))
      ->default_str("");
  add("--lora-alpha", settings.lora.alpha, "Its scale times its rank; the rank by default")
      ->check(number_between(1e-6, 1e6));
  add("--lora-targets", settings.lora.targets,
      "Such as q_proj,v_proj; by default every Linear of the blocks")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->default_str("");
  app.add_flag("--merge", settings.merges, "Export a whole model, with the adapter added to it")
      ->group("For finetune");
  add("--base-model", settings.base_model, "The name by which an exported adapter finds its model");
  add("--log", settings.log, "A file for a line of JSON a step")->check(check_path);
  add("--memory", settings.memory,
      "What each rank may use, such as 7.5GB; by default, its share of what is free")
      ->transform(CLI::AsNumberWithUnit(
          std::map<std::string, double>{{"mb", 1e6},
                                        {"gb", 1e9},
                                        {"tb", 1e12},
                                        {"mib", 0x1p20},
                                        {"gib", 0x1p30},
                                        {"tib", 0x1p40}},
          CLI::AsNumberWithUnit::UNIT_REQUIRED | CLI::AsNumberWithUnit::CASE_INSENSITIVE))
      ->check(number_between(1e6, 1e18))
      ->default_str("");
}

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
  app.add_option("--top-k", settings.top_k, "1 is greedy, and 0 is all tokens")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--temperature", settings.temperature, "The logits' divisor; 0 is greedy")
      ->check(CLI::Range(0.0, 1e30));
  app.add_option("--top-p", settings.top_p, "Sample from the likeliest tokens that add up to this")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("--min-p", settings.min_p,
                 "Sample from tokens with this share of the best's probability")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("--repetition-penalty", settings.repetition_penalty)->check(CLI::PositiveNumber);
  app.add_option("--stream", settings.stream, "generate: take requests from this socket descriptor")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--window", settings.window, "Tokens in a row of a batch")
      ->check(CLI::PositiveNumber);
  app.add_option("--batch", settings.batch, "Rows, or prompts at a time, on all ranks together")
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
  app.add_option("--seed", settings.seed, "For sampling, dropout, shuffling and a new adapter");
  app.add_flag("--sequence-parallel", settings.options.sequence_parallel);
  app.add_option("--context-group", settings.options.context_group,
                 "The axis of the layout whose ranks split each row's tokens")
      ->check(check_name);
  app.add_option("--expert-group", settings.options.expert_group,
                 "The ranks that share out a model's experts")
      ->check(check_name);
  app.add_option("--balancing-loss", settings.options.balancing_weight,
                 "The weight of the experts' load-balancing loss; by default, as config.json says")
      ->check(number_between(0, 1e3));
  app.add_flag("--recompute", settings.options.recompute, "Keep no block's activations");
  at::ScalarType& dtype = settings.options.dtype;
  CLI::Option* const bfloat16 = app.add_flag_callback(
      "--bfloat16", [&dtype] { dtype = at::kBFloat16; }, "The same as --dtype bfloat16");
  const auto set_dtype = [&dtype](const std::string& name) {
    dtype = name == "float32" ? at::kFloat : name == "float16" ? at::kHalf : at::kBFloat16;
  };
  app.add_option_function<std::string>("--dtype", set_dtype, "Of the weights; float32 by default")
      ->transform(CLI::IsMember({"float32", "bfloat16", "float16"}, CLI::ignore_case))
      ->excludes(bfloat16);
  app.add_flag("--int8", settings.options.int8, "Store the matrices in 8 bits");
  app.add_flag("--check-only", settings.check_only, "Check the options, and read no model");
  add_finetune_options(app, settings);
  app.callback([&app, &settings] {
    for (const CLI::Option* option : app.parse_order()) settings.given.insert(option->get_name());
    if (!settings.examples.empty()) {
      // Rows are padded only to the longest of their batch, so a long window costs short ones
      // nothing.
      if (!settings.given.contains("--window")) settings.window = 1024;
      settings.shuffles = !settings.given.contains("--no-shuffle");
    }
    refuse_unused_options(settings);
  });
}

double balancing_weight(const sw::models::Config& config, const Settings& settings) {
  if (!config.experts) return 0;
  return settings.options.balancing_weight.value_or(config.experts->balancing_weight);
}

bool runs_as_pipeline(const Settings& settings, const sw::ProcessGroupManager& groups) {
  return groups.pipeline().size() > 1 || settings.options.dropout > 0;
}

std::string choose_micro_batch(Settings& settings, const sw::models::Config& config,
                               const sw::ProcessGroupManager& groups) {
  constexpr int64_t kMicroBatchesAStage = 4;
  const int stages = groups.pipeline().size();
  if (stages == 1 || settings.micro_batch) return {};
  if (settings.options.dropout > 0 || balancing_weight(config, settings) > 0) {
    return c10::str(
        "the stages will work in turn, since the batch is not cut: ",
        settings.options.dropout > 0 ? "dropout's masks depend" : "the load-balancing loss depends",
        " on the cut, so give --micro-batch yourself");
  }
  const int64_t copies = groups.data().size();
  settings.micro_batch =
      copies * std::max<int64_t>(1, settings.batch / (copies * stages * kMicroBatchesAStage));
  return c10::str("--micro-batch is ", *settings.micro_batch, ", so that the ", stages,
                  " stages work side by side");
}

sw::models::Sampling sampling_of(const Settings& settings) {
  return {.max_new_tokens = settings.new_tokens,
          .temperature = samples(settings) ? settings.temperature : 0,
          .top_k = samples(settings) && settings.top_k > 1 ? settings.top_k : 0,
          .top_p = settings.top_p,
          .repetition_penalty = settings.repetition_penalty,
          .seed = settings.seed,
          .min_p = settings.min_p,
          .ignore_end_tokens = true};
}

std::vector<std::string> notes_on(const sw::models::Config& config, const Settings& settings) {
  std::vector<std::string> notes;
  const auto& given = settings.given;
  const bool is_chosen =
      given.contains("--bfloat16") || given.contains("--dtype") || settings.options.int8;
  if (!is_chosen && !config.is_int8 && !config.dtype.empty() && config.dtype != "float32") {
    notes.push_back("config.json's `dtype` of " + config.dtype +
                    " is not used: the model runs in float32, unless --dtype says otherwise");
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
