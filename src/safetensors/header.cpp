#include "safetensors/header.h"

#include <algorithm>

#include "safetensors/json.h"
#include "safetensors/manifest.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr size_t kMaxDims = 64;
/// In `__metadata__`, this and a tensor's name are the key of its checksum.
constexpr std::string_view kChecksumPrefix = "shardwise_checksum.";

uint64_t bits_of_dtype(const std::string& dtype) {
  static const std::map<std::string, uint64_t> kBits = {
      {"BOOL", 8},    {"U8", 8},          {"I8", 8},          {"I16", 16},    {"U16", 16},
      {"I32", 32},    {"U32", 32},        {"I64", 64},        {"U64", 64},    {"F16", 16},
      {"BF16", 16},   {"F32", 32},        {"F64", 64},        {"C64", 64},    {"F8_E5M2", 8},
      {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F4", 4},
      {"F6_E2M3", 6}, {"F6_E3M2", 6}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

bool is_list_of_sizes(const Json& json) {
  return json.is_array() && std::all_of(json.begin(), json.end(), [](const Json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
         });
}

StoredTensor read_entry(const std::string& name, const Json& json) {
  const auto damaged = [&](const std::string& problem) {
    return CheckpointError("`" + name + "` " + problem);
  };
  if (!json.is_object() || !json.value("dtype", Json()).is_string() ||
      !is_list_of_sizes(json.value("shape", Json())) || json["shape"].size() > kMaxDims ||
      !is_list_of_sizes(json.value("data_offsets", Json())) || json["data_offsets"].size() != 2) {
    throw damaged("lacks a valid dtype, shape or data_offsets");
  }
  StoredTensor tensor{json["dtype"], json["shape"], json["data_offsets"][0],
                      json["data_offsets"][1]};
  uint64_t bits = bits_of_dtype(tensor.dtype);
  if (bits == 0) throw damaged("has the unknown dtype " + tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) throw damaged("has an impossible shape");
  }
  if (tensor.end < tensor.begin || bits % 8 != 0 || tensor.end - tensor.begin != bits / 8) {
    throw damaged(
        concat("has offsets that do not fit ", tensor.dtype, " [", join(tensor.shape), "]"));
  }
  return tensor;
}

void read_checksums(const Json& metadata, std::map<std::string, StoredTensor>& tensors) {
  if (!metadata.is_object()) return;
  for (const auto& item : metadata.items()) {
    if (!item.key().starts_with(kChecksumPrefix)) continue;
    // A program that removed the tensor may have kept the metadata.
    const auto tensor = tensors.find(item.key().substr(kChecksumPrefix.size()));
    if (tensor == tensors.end()) continue;
    const Json& text = item.value();
    tensor->second.checksum = Checksum::from_text(text.is_string() ? text.get<std::string>() : "");
    if (!tensor->second.checksum)
      throw CheckpointError("`" + tensor->first + "` has an invalid checksum");
  }
}

}  // namespace

std::map<std::string, StoredTensor> parse_header(std::string_view json, uint64_t data_bytes) {
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<uint64_t, uint64_t>> spans;
  const Json header = parse_object(json);
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    const StoredTensor& tensor = tensors[item.key()] = read_entry(item.key(), item.value());
    spans.emplace_back(tensor.begin, tensor.end);
  }
  if (header.contains("__metadata__")) read_checksums(header["__metadata__"], tensors);
  std::sort(spans.begin(), spans.end());
  uint64_t covered = 0;
  for (const auto& [begin, end] : spans) {
    if (begin != covered)
      throw CheckpointError(concat("its tensors overlap or part at byte ", covered));
    covered = end;
  }
  if (covered != data_bytes) {
    throw CheckpointError(concat(covered > data_bytes ? "it is truncated" : "it has stray bytes",
                                 ": its tensors need ", covered, " bytes, and there are ",
                                 data_bytes));
  }
  return tensors;
}

std::string format_header(const std::map<std::string, StoredTensor>& tensors) {
  Json header = {
      {"__metadata__", {{"format", "pt"}, {"shardwise_format", concat(kFormatVersion)}}}};
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {tensor.begin, tensor.end}}};
    if (tensor.checksum)
      header["__metadata__"][std::string(kChecksumPrefix) + name] = tensor.checksum->text();
  }
  std::string json = json_text(header);
  const uint64_t length = (json.size() + 7) / 8 * 8;
  json.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

}  // namespace shardwise::detail
