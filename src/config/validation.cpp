#include "config/validation.h"

#include <algorithm>
#include <set>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

void validate_sizes(const Layout& layout) {
  std::string automatic;
  int64_t inside_model = 1;
  const auto check = [&](const std::string& key, std::optional<int64_t> size, bool in_model) {
    if (!size) return;
    if (*size == Layout::kAuto) {
      if (!automatic.empty()) {
        reject(layout, key,
               concat("`", automatic, "` and `", key,
                      "` are both `auto`, but only one size can take the ranks that are left; "
                      "give the other a number"));
      }
      automatic = key;
      return;
    }
    if (*size < 1 || *size > kMaxRanks / (in_model ? inside_model : 1)) {
      reject(layout, key,
             concat("`", key, "` is ", *size, "; a size is 1 or more, or `auto`, and a layout has ",
                    "at most ", kMaxRanks, " ranks"));
    }
    if (in_model) inside_model *= *size;
  };
  check("data", layout.data, false);
  check("model", layout.model, false);
  check("tensor", layout.tensor, true);
  for (const auto& [name, size] : layout.axes) check("axes." + name, size, true);
  check("pipeline", layout.pipeline, true);

  if (layout.model > 0 && *layout.model % inside_model != 0) {
    reject(layout, "model",
           concat("`model` is ", *layout.model, ", but tensor x axes",
                  layout.pipeline ? " x pipeline" : "", " is ", inside_model,
                  "; make `model` a multiple of that, or leave it out"));
  }
}

/// Returns every group's name.
std::set<std::string> validate_names(const Layout& layout) {
  if (layout.axes.size() > kMaxNames || layout.groups.size() > kMaxNames) {
    reject(layout, layout.axes.size() > kMaxNames ? "axes" : "groups",
           concat("a layout has at most ", kMaxNames, " axes and ", kMaxNames, " groups"));
  }
  std::set<std::string> names(kModeNames.begin(), kModeNames.end());
  if (layout.pipeline) names.insert("pipeline");
  const auto claim = [&](const std::string& section, const std::string& name) {
    if (name.empty() || is_built_in(keyword(name), layout) || !names.insert(name).second) {
      reject(layout, section + "." + name,
             "the name `" + name + "` in `" + section + "` is already taken; choose another");
    }
  };
  for (const auto& axis : layout.axes) claim("axes", axis.first);

  std::set<std::string> axes = names;
  axes.erase("world");
  for (const auto& [name, members] : layout.groups) {
    claim("groups", name);
    const std::string key = "groups." + name;
    if (members.empty()) reject(layout, key, "group `" + name + "` is empty; list its axes");
    std::set<std::string> seen;
    for (const auto& member : members) {
      if (!axes.contains(member)) {
        reject(layout, key,
               concat("group `", name, "` names `", member,
                      "`, which is not an axis; list some of [", join(axes), "]"));
      }
      if (!seen.insert(member).second) {
        reject(layout, key, concat("group `", name, "` names `", member, "` twice; remove one"));
      }
    }
  }
  return names;
}

void validate_settings(const Layout& layout) {
  const auto& backend = layout.backend;
  if (backend != "auto" && backend != "shm" && backend != "gloo" && backend != "nccl") {
    reject(layout, "backend", "`backend` is `" + backend + "`; write auto, shm, gloo or nccl");
  }
  const auto& device = layout.device;
  const bool numbered = device.starts_with("cuda:") && parse_number<int8_t>(device.substr(5)) >= 0;
  if (device != "auto" && device != "cpu" && device != "cuda" && !numbered) {
    reject(layout, "device", "`device` is `" + device + "`; write auto, cpu, cuda or cuda:N");
  }
  if (backend == "nccl" && device == "cpu") {
    reject(layout, "backend", "`backend: nccl` cannot serve `device: cpu`; write `backend: auto`");
  }
  if (layout.zero < 0 || layout.zero > 3) {
    reject(layout, "zero", concat("`zero` is ", layout.zero, "; give the stage as 0, 1, 2 or 3"));
  }
  if (const auto& name = layout.pipeline_schedule; name != "1f1b" && name != "zero_bubble") {
    reject(layout, "pipeline_schedule",
           "`pipeline_schedule` is `" + name + "`; write 1f1b or zero_bubble");
  }
  if (!(layout.timeout_seconds > 0)) {
    reject(layout, "timeout_seconds",
           concat("`timeout_seconds` is ", layout.timeout_seconds,
                  "; give a number above 0, or `never`"));
  }
}

void validate_plan(const Layout& layout, const std::set<std::string>& groups) {
  for (const PlanEntry& entry : layout.plan) {
    const auto forbid = [&](bool given, const std::string& what) {
      if (given) reject(layout, "plan." + entry.pattern, "`" + entry.pattern + "` " + what);
    };
    forbid(entry.pattern.find("**") != std::string::npos,
           "has `**`, which a plan does not take; write a `*` for each element");
    forbid(!is_style(entry.style),
           "has the style `" + entry.style + "`; the styles are column, row and vocab");
    forbid(entry.style == "vocab" && entry.pieces.has_value(),
           "has `pieces`, which only linear layers take; remove it");
    forbid(!groups.contains(entry.group),
           "names the unknown group `" + entry.group + "`; use one of " + join(groups));
    forbid(entry.style != "column" && (!entry.segments.empty() || entry.gather_output.has_value()),
           "has `segments` or `gather_output`, which only column layers take; remove it");
    forbid(!entry.segment_pieces.empty() &&
               (entry.pieces || entry.segment_pieces.size() != entry.segments.size()),
           "needs one of its `segment_pieces` for each of its `segments`, and no `pieces`");
    forbid(entry.style != "row" && entry.input_is_parallel.has_value(),
           "has `input_is_parallel`, which only row layers take; remove it");
  }
}

}  // namespace

bool is_built_in(const std::string& name, const Layout& layout) {
  return (layout.pipeline && name == "pipeline") ||
         std::find(kModeNames.begin(), kModeNames.end(), name) != kModeNames.end();
}

bool is_style(const std::string& name) {
  return name == "column" || name == "row" || name == "vocab";
}

void reject(const Layout& layout, const std::string& key, const std::string& problem) {
  auto origin = layout.origins.find(key);
  if (origin == layout.origins.end()) origin = layout.origins.find("parallel");
  throw ConfigError((origin == layout.origins.end() ? "layout" : origin->second) + ": " + problem);
}

void validate_stages(const Layout& layout, int64_t stages) {
  if (stages > kMaxStages) {
    reject(layout, "pipeline",
           concat("there would be ", stages, " stages; a pipeline has at most ", kMaxStages));
  }
  const auto& layers = layout.pipeline_layers;
  if (layers.empty()) return;
  if (std::ssize(layers) != stages) {
    reject(layout, "pipeline_layers",
           concat("`pipeline_layers` has a length of ", layers.size(), ", but `pipeline` is ",
                  stages, "; list one number for each stage, such as [6, 6] for `pipeline: 2`"));
  }
  if (std::ranges::min(layers) < 1 || std::ranges::max(layers) > kMaxLayers) {
    reject(layout, "pipeline_layers",
           concat("`pipeline_layers` is [", join(layers), "]; give each stage 1 to ", kMaxLayers));
  }
}

void validate(const Layout& layout) {
  const auto groups = validate_names(layout);
  validate_sizes(layout);
  if (layout.pipeline != Layout::kAuto) validate_stages(layout, layout.pipeline.value_or(1));
  validate_settings(layout);
  validate_plan(layout, groups);
}

}  // namespace shardwise::detail
