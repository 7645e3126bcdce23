#include "shardwise/config/layout.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "config/plan_reader.h"
#include "config/typing_mistakes.h"
#include "config/validation.h"
#include "config/yaml_entry.h"
#include "config/yaml_limits.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise {
namespace detail {
namespace {

const std::vector<std::string> kKeys = {"data",
                                        "model",
                                        "tensor",
                                        "axes",
                                        "groups",
                                        "backend",
                                        "device",
                                        "timeout_seconds",
                                        "reduce_in_float32",
                                        "check_calls",
                                        "overlap",
                                        "plan",
                                        "share_gpus",
                                        "zero",
                                        "pipeline",
                                        "pipeline_schedule",
                                        "pipeline_layers"};

int64_t read_size(const Entry& entry) {
  const auto size = entry.integer();
  if (entry.is_null() || entry.word() == "auto" || size == Layout::kAuto) return Layout::kAuto;
  if (!size || *size < 1) entry.reject("a size is a whole number of 1 or more, or `auto`");
  return *size;
}

double read_timeout(const Entry& entry) {
  if (entry.word() == "never" || entry.word() == ".inf") return Layout::kNever;
  const auto seconds = entry.number();
  if (!seconds) entry.reject("give a number of seconds, or `never`");
  return *seconds;
}

int64_t read_zero_stage(const Entry& entry) {
  const auto stage = entry.integer();
  if (!stage) entry.reject("give the ZeRO stage as 0, 1, 2 or 3");
  return *stage;
}

std::vector<int64_t> read_layer_counts(const Entry& entry) {
  std::vector<int64_t> counts;
  if (entry.is_null() || entry.word() == "auto") return counts;
  for (const Entry& item : entry.items()) {
    const auto count = item.integer();
    if (!count) item.reject("list a number for each stage, in brackets: [9, 3]");
    counts.push_back(*count);
  }
  return counts;
}

std::string read_choice(const Entry& entry) {
  if (entry.is_null() || entry.integer() == Layout::kAuto) return "auto";
  if (entry.word().empty()) entry.reject("give one word, such as `auto`");
  return entry.word();
}

/// Throws for an unknown key. If other tools use that key (`tp`, `dp_size`,
/// `tensor_model_parallel_size`...), the error gives Shardwise's name for it.
[[noreturn]] void reject_key(const Entry& entry) {
  const std::string key = keyword(entry.key);
  const std::string stem = key.substr(0, key.find('_'));
  const auto use = [&](const std::string& ours) {
    entry.fail("unknown key `" + entry.key + "`; Shardwise calls this `" + ours + "`");
  };
  const auto has = [&](std::string_view part) { return key.find(part) != std::string::npos; };
  if (has("micro")) {
    entry.fail("unknown key `" + entry.key +
               "`; the micro-batches are not part of a layout, but come from the program");
  }
  if (has("virtual") || has("interleav")) {
    entry.fail("`" + entry.key + "` asks for interleaved stages, which Shardwise does not have; " +
               "for less idle time, write `pipeline_schedule: zero_bubble`");
  }
  if (stem == "pp" || has("pipe") || has("stages") || key == "schedule")
    use(has("sched") ? "pipeline_schedule" : has("layer") ? "pipeline_layers" : "pipeline");
  if (stem == "tp") use("tensor");
  if (stem == "dp") use("data");
  if (stem == "mp") use("model");
  if (stem == "zero" || stem == "fsdp" || key == "use_distributed_optimizer") use("zero");
  entry.unknown(kKeys);
}

/// User-defined axis names are case-sensitive. The built-in ones are not.
std::string axis_name(const std::string& written, const Layout& layout) {
  for (const auto& axis : layout.axes) {
    if (axis.first == written) return written;
  }
  return is_built_in(keyword(written), layout) ? keyword(written) : written;
}

void read_key(const Entry& entry, Layout& layout) {
  const std::string key = keyword(entry.key);
  layout.origins[key] = entry.origin();
  const auto named = [&] {
    auto entries = entry.entries(Entry::Keys::Names);
    for (const Entry& child : entries) {
      // In braces, `h:2` is a key without a value.
      if (child.value.IsNull() && child.key.find(':') != std::string::npos)
        child.fail("`" + child.key + "` has no value; put a space after the colon");
      layout.origins[key + "." + child.key] = child.origin();
    }
    return entries;
  };

  if (key == "data") {
    layout.data = read_size(entry);
  } else if (key == "model") {
    layout.model = read_size(entry);
  } else if (key == "tensor") {
    layout.tensor = read_size(entry);
  } else if (key == "axes") {
    for (const Entry& axis : named()) layout.axes.emplace_back(axis.key, read_size(axis));
  } else if (key == "groups") {
    for (const Entry& group : named()) {
      auto& axes = layout.groups[group.key];
      for (const Entry& item : group.items()) axes.push_back(item.name());
    }
  } else if (key == "backend") {
    layout.backend = read_choice(entry);
  } else if (key == "device") {
    layout.device = read_choice(entry);
  } else if (key == "share_gpus") {
    layout.share_gpus = entry.boolean();
  } else if (key == "timeout_seconds") {
    layout.timeout_seconds = read_timeout(entry);
  } else if (key == "reduce_in_float32") {
    layout.reduce_in_float32 = entry.boolean();
  } else if (key == "check_calls") {
    layout.check_calls = entry.boolean();
  } else if (key == "overlap") {
    layout.overlap = entry.boolean();
  } else if (key == "zero") {
    layout.zero = read_zero_stage(entry);
  } else if (key == "pipeline") {
    layout.pipeline = read_size(entry);
  } else if (key == "pipeline_schedule") {
    if (entry.word().empty()) entry.reject("write 1f1b or zero_bubble");
    if (!entry.is_null()) layout.pipeline_schedule = entry.word();
  } else if (key == "pipeline_layers") {
    layout.pipeline_layers = read_layer_counts(entry);
  } else if (key == "plan") {
    for (const Entry& layer : named()) layout.plan.push_back(read_plan_entry(layer));
  } else {
    reject_key(entry);
  }
}

[[noreturn]] void reject_missing_section(const std::vector<Entry>& documents,
                                         const std::string& file) {
  for (const Entry& document : documents) {
    for (const auto& pair : document.value) {
      const Entry entry{file, pair.first.Mark().line + 1, pair.first.Scalar(), pair.second};
      if (closest(keyword(entry.key), {"parallel"})) {
        entry.fail("there is no `parallel` section; rename `" + entry.key + "` to `parallel`");
      }
    }
  }
  throw ConfigError(file +
                    ":1: there is no `parallel` section; add one at the top level, such as "
                    "`parallel: {tensor: 2}`");
}

Entry find_section(const std::string& text, const std::string& file) {
  std::vector<Entry> documents;
  std::vector<Entry> sections;
  for (const YAML::Node& root : YAML::LoadAll(text)) {
    if (!root.IsMap()) continue;
    documents.push_back({file, 1, "the file", root});
    for (const Entry& section : documents.back().entries(Entry::Keys::Keywords, "parallel")) {
      sections.push_back(section);
    }
  }
  if (sections.empty()) reject_missing_section(documents, file);
  if (sections.size() > 1) {
    sections[1].fail(
        concat("duplicate key `parallel`, first given on line ", sections[0].line, "; remove one"));
  }
  // An empty section is the default layout, unless its keys have lost their indentation.
  if (sections[0].value.IsNull()) {
    for (const Entry& document : documents) {
      for (const std::string& key : kKeys) {
        for (const Entry& stray : document.entries(Entry::Keys::Keywords, key)) {
          // The user's own configuration often has these keys, so only an integer is suspect.
          const bool common = key == "data" || key == "model" || key == "device" || key == "groups";
          if (common && !stray.integer()) continue;
          stray.fail(
              "`" + stray.key +
              "` is outside the empty `parallel` section; indent it, or write `parallel: {}`");
        }
      }
    }
  }
  return sections[0];
}

/// YAML ends a line at a lone carriage return, but yaml-cpp does not.
std::string with_line_feeds(std::string text) {
  if (text.find('\0') != std::string::npos) return text;  // UTF-16, whose bytes are not characters
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
  return text;
}

Layout read_layout(const std::string& text, const std::string& file) try {
  check_yaml_limits(text, file);
  const Entry section = find_section(text, file);
  Layout layout;
  layout.origins["parallel"] = section.origin();
  for (const Entry& entry : section.entries(Entry::Keys::Keywords)) read_key(entry, layout);
  for (auto& group : layout.groups) {
    for (auto& axis : group.second) axis = axis_name(axis, layout);
  }
  for (auto& entry : layout.plan) {
    if (!layout.groups.contains(entry.group)) entry.group = axis_name(entry.group, layout);
  }
  validate(layout);
  return layout;
} catch (const ConfigError& error) {
  const auto mistake = find_typing_mistake(text, /*is_syntax_error=*/false);
  if (!mistake) throw;
  throw ConfigError(concat(error.what(), ". Note that line ", mistake->line, " ", mistake->remedy));
} catch (const YAML::Exception& error) {
  const auto mistake = find_typing_mistake(text, /*is_syntax_error=*/true);
  const bool is_alias = error.msg.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR) ||
                        error.msg == YAML::ErrorMsg::ALIAS_NOT_FOUND;
  throw ConfigError(
      concat(file, ":", error.mark.line + 1, ": this is not valid YAML (", error.msg, "); ",
             is_alias  ? "`*` starts an alias, so put a pattern that starts with it in quotes"
             : mistake ? concat("line ", mistake->line, " ", mistake->remedy)
                       : "check the indentation, the brackets and the quotes"));
}

}  // namespace
}  // namespace detail

Layout Layout::from_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(detail::kMaxYamlBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    throw ConfigError(path.string() + ": cannot read the layout: " + std::strerror(errno));
  }
  text.resize(file.gcount());
  return detail::read_layout(detail::with_line_feeds(text), path.string());
}

Layout Layout::from_yaml(const std::string& text) {
  return detail::read_layout(detail::with_line_feeds(text), "<text>");
}

}  // namespace shardwise
