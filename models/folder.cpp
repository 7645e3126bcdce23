#include "folder.h"

#include <c10/util/Exception.h>

#include <fstream>
#include <iterator>

namespace shardwise::models::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

std::string read_bytes(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_bytes(const fs::path& path, const std::string& bytes) {
  const fs::path draft = path.string() + ".draft";
  if (!(std::ofstream(draft, std::ios::binary) << bytes << std::flush)) {
    throw std::runtime_error("cannot write " + path.string());
  }
  fs::rename(draft, path);
}

/// `use(json)` for a file that exists. A model that only trains needs no end tokens, and Python
/// writes some files that are not strictly JSON. So a fault is only a warning.
template <typename Use>
void with_file(const fs::path& path, const Use& use,
               const Json::parser_callback_t& keeps = nullptr) try {
  if (fs::exists(path)) use(read_json(path, keeps));
} catch (const std::exception& error) {
  TORCH_WARN(path.string(), ": ", error.what(),
             ". `generate` will not know an end token that only this file names.");
}

/// The tokenizer's `eos_token`, if it is one of the added tokens, as special tokens are.
void add_tokenizer_end(const fs::path& folder, std::set<int64_t>& ends) {
  Json text;
  bool has_own_list = false;  // then transformers does not read the older file
  const auto read_text = [&](const Json& json) {
    if (has_own_list) return;
    has_own_list = json.contains("added_tokens_decoder");
    const Json token = json.value("eos_token", Json());
    if (!token.is_null()) text = token.is_object() ? token.at("content") : token;
  };
  with_file(folder / "tokenizer_config.json", read_text);
  with_file(folder / "special_tokens_map.json", read_text);
  if (text.is_null()) return;
  const auto find_id = [&](const Json& json) {
    for (const Json& token : json.value("added_tokens", Json::array())) {
      if (token.at("content") == text) ends.insert(token.at("id").get<int64_t>());
    }
  };
  // The vocabulary would take tens of megabytes.
  with_file(folder / "tokenizer.json", find_id,
            [](int depth, Json::parse_event_t event, Json& key) {
              return depth != 1 || event != Json::parse_event_t::key || key == "added_tokens";
            });
}

}  // namespace

Json read_json(const fs::path& path, const Json::parser_callback_t& keeps) {
  if (!std::ifstream(path)) throw std::runtime_error("it cannot be read");
  const std::string text = read_bytes(path);
  if (text.empty()) throw std::runtime_error("it is empty");
  if (text.find('\0') != std::string::npos) {
    throw std::runtime_error("it has NUL bytes, as UTF-16 does; save it as UTF-8");
  }
  auto json = Json::parse(text, keeps);
  if (!json.is_object()) throw std::runtime_error("it is not a JSON object");
  return json;
}

// scripts/lm/folder.py downloads the same ones.
std::set<fs::path> companion_files(const fs::path& folder) {
  std::set<fs::path> names;
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
        "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
        "chat_template.jinja", "chat_template.json"}) {
    if (fs::exists(folder / name)) names.insert(name);
  }
  const fs::path templates = "additional_chat_templates";
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / templates, absent)) {
    if (entry.path().extension() == ".jinja") names.insert(templates / entry.path().filename());
  }
  return names;
}

std::vector<int64_t> read_end_tokens(const fs::path& folder) {
  std::set<int64_t> ends;
  for (const char* name : {"config.json", "generation_config.json"}) {
    with_file(folder / name, [&](const Json& json) {
      const Json value = json.value("eos_token_id", Json());
      for (const Json& id : value) {  // a number is its own only item, and a null has none
        if (!id.is_number_integer())
          throw std::runtime_error("`eos_token_id` cannot be " + value.dump());
        ends.insert(id.get<int64_t>());
      }
    });
  }
  add_tokenizer_end(folder, ends);
  return {ends.begin(), ends.end()};
}

void write_json(const fs::path& path, const Json& json) { write_bytes(path, json.dump(2) + "\n"); }

void copy_companion_files(const fs::path& folder, const fs::path& source) {
  const std::string_view byte_order_mark = "\xEF\xBB\xBF";
  for (const fs::path& name : companion_files(source)) {
    std::string bytes = read_bytes(source / name);
    if (name.extension() == ".json" && bytes.starts_with(byte_order_mark)) {
      bytes.erase(0, byte_order_mark.size());  // transformers cannot read one
    }
    fs::create_directories((folder / name).parent_path());
    write_bytes(folder / name, bytes);
  }
}

}  // namespace shardwise::models::detail
