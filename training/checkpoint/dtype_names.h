#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>
#include <string>

// The safetensors format's names for LibTorch's dtypes.
namespace shardwise::detail {

inline constexpr std::array<std::pair<std::string_view, at::ScalarType>, 16> kDtypeNames = {
    {{"BOOL", at::kBool},
     {"U8", at::kByte},
     {"I8", at::kChar},
     {"I16", at::kShort},
     {"U16", at::kUInt16},
     {"I32", at::kInt},
     {"U32", at::kUInt32},
     {"I64", at::kLong},
     {"U64", at::kUInt64},
     {"F16", at::kHalf},
     {"BF16", at::kBFloat16},
     {"F32", at::kFloat},
     {"F64", at::kDouble},
     {"C64", at::kComplexFloat},
     {"F8_E5M2", at::kFloat8_e5m2},
     {"F8_E4M3", at::kFloat8_e4m3fn}}};

inline std::optional<at::ScalarType> scalar_type_of(std::string_view stored) {
  for (const auto& [name, dtype] : kDtypeNames) {
    if (name == stored) return dtype;
  }
  return std::nullopt;
}

inline std::optional<std::string> stored_dtype_of(at::ScalarType ours) {
  for (const auto& [name, dtype] : kDtypeNames) {
    if (dtype == ours) return std::string(name);
  }
  return std::nullopt;
}

}  // namespace shardwise::detail
