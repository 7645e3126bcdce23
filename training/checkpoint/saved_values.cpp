#include "training/checkpoint/saved_values.h"

#include "training/checkpoint/slice_reader.h"

namespace shardwise::detail {
namespace {

std::string value_name(const std::string& key) { return "values." + key; }

template <typename Number>
at::Tensor list_tensor(const c10::List<Number>& list) {
  at::Tensor values =
      at::empty({static_cast<int64_t>(list.size())}, c10::CppTypeToScalarType<Number>::value);
  for (size_t i = 0; i < list.size(); ++i) values.data_ptr<Number>()[i] = list.get(i);
  return values;
}

template <typename Number>
c10::List<Number> tensor_list(const at::Tensor& values) {
  c10::List<Number> list;
  for (int64_t i = 0; i < values.numel(); ++i) list.push_back(values.data_ptr<Number>()[i]);
  return list;
}

std::pair<std::string, at::Tensor> encode(const std::string& key, const c10::IValue& value) {
  if (value.isNone()) return {"none", at::empty({0}, at::kByte)};
  if (value.isBool()) return {"bool", at::scalar_tensor(value.toBool(), at::kBool)};
  if (value.isInt()) return {"int", at::scalar_tensor(value.toInt(), at::kLong)};
  if (value.isDouble()) return {"float", at::scalar_tensor(value.toDouble(), at::kDouble)};
  if (value.isBoolList()) return {"bool list", list_tensor(value.toBoolList())};
  if (value.isIntList()) return {"int list", list_tensor(value.toIntList())};
  if (value.isDoubleList()) return {"float list", list_tensor(value.toDoubleList())};
  if (value.isTensor() && value.toTensor().defined()) return {"tensor", value.toTensor()};
  if (value.isString()) {
    std::string text = value.toStringRef();
    return {"string", at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone()};
  }
  throw CheckpointError(
      "the value `" + key + "` is " +
      (value.isTensor() ? "an undefined tensor" : "a " + value.tagKind()) +
      "; give None, a bool, a number, a string, a tensor, or a list of bools or numbers");
}

c10::IValue decode(const std::string& key, const std::string& type, const at::Tensor& stored) {
  const auto is = [&](const char* name, at::ScalarType dtype, int64_t dims) {
    return type == name && stored.scalar_type() == dtype && stored.dim() == dims;
  };
  if (type == "tensor") return stored;
  if (type == "none") return {};
  if (is("bool", at::kBool, 0)) return stored.view(at::kByte).item<int>() != 0;
  if (is("int", at::kLong, 0)) return stored.item<int64_t>();
  if (is("float", at::kDouble, 0)) return stored.item<double>();
  if (is("bool list", at::kBool, 1)) return tensor_list<bool>(stored.view(at::kByte).ne(0));
  if (is("int list", at::kLong, 1)) return tensor_list<int64_t>(stored);
  if (is("float list", at::kDouble, 1)) return tensor_list<double>(stored);
  if (is("string", at::kByte, 1)) {
    return std::string(stored.data_ptr<uint8_t>(), stored.data_ptr<uint8_t>() + stored.numel());
  }
  throw CheckpointError("the value `" + key + "` is damaged: it is not the " + type +
                        " that the index says");
}

}  // namespace

void add_values(const CheckpointValues& values, SaveContents& contents) {
  for (const auto& [key, value] : values) {
    std::tie(contents.manifest.value_types[key], contents.extras[value_name(key)]) =
        encode(key, value);
  }
}

CheckpointValues read_values(const SafetensorsReader& state, const Manifest& manifest) {
  CheckpointValues values;
  for (const auto& [key, type] : manifest.value_types) {
    values[key] = decode(key, type, read_whole(state, value_name(key)));
  }
  return values;
}

}  // namespace shardwise::detail
