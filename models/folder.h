#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <set>

// The files of a model's folder other than its weights.
namespace shardwise::models::detail {

/// Reads a JSON object in UTF-8, with or without a byte-order mark. An error names the cause, and
/// leaves it to the caller to name the file. `keeps` may drop parts while they are parsed.
nlohmann::json read_json(const std::filesystem::path& path,
                         const nlohmann::json::parser_callback_t& keeps = nullptr);

/// Replaces the file only once the new one is complete.
void write_json(const std::filesystem::path& path, const nlohmann::json& json);

/// The `quantization_config` of a folder with our int8 weights.
inline nlohmann::json int8_quantization_config() { return {{"quant_method", "shardwise_int8"}}; }

/// The files in `folder` that transformers reads besides config.json and the weights.
std::set<std::filesystem::path> companion_files(const std::filesystem::path& folder);

/// Every end token that the folder names. A chat model often names its own in only one file.
std::vector<int64_t> read_end_tokens(const std::filesystem::path& folder);

/// Copies the companion files from `source` to `folder`.
void copy_companion_files(const std::filesystem::path& folder, const std::filesystem::path& source);

}  // namespace shardwise::models::detail
