#include "safetensors/manifest.h"

#include <algorithm>
#include <filesystem>
#include <random>

#include "safetensors/checksum.h"
#include "safetensors/json.h"

namespace shardwise::detail {
namespace {

constexpr std::string_view kIdLetters = "0123456789abcdef";
constexpr size_t kIdLength = 16;

FileMap read_file_map(const Json& parent, const std::string& key) {
  if (!parent.contains(key) || !parent[key].is_object())
    throw CheckpointError("it has no `" + key + "`");
  FileMap files;
  for (const auto& item : parent[key].items()) {
    const std::filesystem::path file =
        item.value().is_string() ? item.value().get<std::string>() : "";
    if (file.empty() || file.is_absolute() || std::count(file.begin(), file.end(), "..") > 0) {
      throw CheckpointError("it puts `" + item.key() + "` in " + item.value().dump() +
                            ", which is no file within its folder");
    }
    files[item.key()] = file;
  }
  return files;
}

/// The checksum of our metadata, which holds the optimizer's options.
std::string checksum_of(Json ours) {
  ours.erase("checksum");
  Checksum checksum;
  checksum.add(0, json_text(ours));
  return checksum.text();
}

void read_shardwise_metadata(const Json& ours, Manifest& manifest) try {
  ours.at("id").get_to(manifest.id);
  if (!is_save_id(manifest.id)) throw CheckpointError("its `id` is not 16 hexadecimal digits");
  manifest.state = read_file_map(ours, "state_map");
  ours.at("tied").get_to(manifest.tied);
  ours.at("values").get_to(manifest.value_types);
  if (ours.contains("has_nan")) manifest.has_nan = ours["has_nan"].get<bool>();
  if (ours.contains("has_infinity")) manifest.has_infinity = ours["has_infinity"].get<bool>();
  if (!ours.contains("optimizer")) return;
  manifest.optimizer = {ours["optimizer"].at("kind"), {}};
  for (const Json& group : ours["optimizer"].at("groups")) {
    manifest.optimizer->groups.push_back({group.at("options"), group.at("parameters")});
  }
} catch (const Json::exception& error) {
  throw CheckpointError(std::string("its `shardwise` metadata is not valid (") + error.what() +
                        ")");
}

}  // namespace

Manifest parse_manifest(std::string_view json) {
  const Json index = parse_object(json);
  Manifest manifest;
  if (index.contains("metadata") && index["metadata"].contains("shardwise")) {
    const Json& ours = index["metadata"]["shardwise"];
    const Json version = ours.contains("format_version") ? ours["format_version"] : Json();
    if (!version.is_number_integer() || version.get<int64_t>() < 1) {
      throw CheckpointError("it has no valid `format_version`");
    }
    manifest.version = version;
    if (manifest.version > kFormatVersion) return manifest;
    read_shardwise_metadata(ours, manifest);
    if (ours.contains("checksum") && ours["checksum"] != checksum_of(ours)) {
      throw CheckpointError(
          "its `shardwise` metadata does not match its checksum (if you edited it, remove the "
          "`checksum` key)");
    }
  }
  manifest.weights = read_file_map(index, "weight_map");
  return manifest;
}

std::string format_manifest(const Manifest& manifest) {
  Json ours = {{"format_version", kFormatVersion},
               {"id", manifest.id},
               {"state_map", manifest.state},
               {"tied", manifest.tied},
               {"values", manifest.value_types}};
  if (manifest.has_nan) ours["has_nan"] = *manifest.has_nan;
  if (manifest.has_infinity) ours["has_infinity"] = *manifest.has_infinity;
  if (manifest.optimizer) {
    Json groups = Json::array();
    for (const auto& group : manifest.optimizer->groups) {
      groups.push_back({{"options", group.options}, {"parameters", group.parameters}});
    }
    ours["optimizer"] = {{"kind", manifest.optimizer->kind}, {"groups", groups}};
  }
  ours["checksum"] = checksum_of(ours);
  return json_text({{"metadata", {{"total_size", manifest.weight_bytes}, {"shardwise", ours}}},
                    {"weight_map", manifest.weights}},
                   2) +
         "\n";
}

std::string random_save_id() {
  std::random_device random;
  std::string id(kIdLength, ' ');
  for (char& letter : id) letter = kIdLetters[random() % kIdLetters.size()];
  return id;
}

bool is_save_id(std::string_view text) {
  return text.size() == kIdLength && text.find_first_not_of(kIdLetters) == std::string_view::npos;
}

}  // namespace shardwise::detail
