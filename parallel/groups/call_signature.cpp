#include "parallel/groups/call_signature.h"

#include <array>

#include "util/text.h"

namespace shardwise::detail {
namespace {

thread_local std::string current_scopes;

class Hasher {
 public:
  void add(int64_t value) {
    state_ = (state_ ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15;
    state_ ^= state_ >> 29;
  }
  void add(at::IntArrayRef values) {
    add(std::ssize(values));
    for (const int64_t value : values) add(value);
  }
  void add(std::string_view text) {
    add(std::ssize(text));
    for (size_t i = 0; i < text.size(); i += sizeof(int64_t)) {
      int64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), sizeof(word), i);
      add(word);
    }
  }
  template <typename T>
  void add(const std::optional<T>& value) {
    add(value ? static_cast<int64_t>(*value) + 1 : 0);
  }

  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 1;
};

}  // namespace

Fingerprint CallSignature::fingerprint() const {
  Hasher hash;
  hash.add(compared_as.empty() ? operation : compared_as);
  if (compared_as.empty()) hash.add(caller);
  hash.add(dtype);
  hash.add(static_cast<int64_t>(device));
  if (shape) hash.add(*shape);
  hash.add(dims);
  hash.add(lengths);
  hash.add(root);
  hash.add(op);
  hash.add(contents);
  hash.add(invalid_argument);
  return hash.value() == kUnchecked ? 1 : hash.value();
}

std::string CallSignature::describe(c10::DeviceType usual) const {
  constexpr std::array kOps = {"sum", "mean", "min", "max", "product"};
  std::vector<std::string> parts;
  if (dtype) {
    std::string tensor(c10::getDtypeNames(*dtype).first);
    if (shape) {
      std::vector<std::string> sizes;
      for (const int64_t size : *shape) sizes.push_back(size == kAny ? "*" : concat(size));
      tensor += " [" + join(sizes) + "]";
    }
    parts.push_back(device == usual ? tensor : concat(tensor, " on ", device));
  }
  if (!dims.empty()) parts.push_back("dim " + join(dims, " and "));
  if (!lengths.empty()) parts.push_back("partition [" + join(lengths) + "]");
  if (root) parts.push_back(concat("root ", *root));
  if (op) parts.emplace_back(kOps.at(static_cast<size_t>(*op)));
  if (!contents.empty()) parts.push_back(contents);
  return concat(operation, "(", join(parts), ")", caller.empty() ? "" : " in ", caller,
                invalid_argument.empty() ? "" : ", with an invalid argument: ", invalid_argument);
}

CallScope::CallScope(std::string_view name) : outer_length_(current_scopes.size()) {
  if (!current_scopes.empty() && !name.empty()) current_scopes += " > ";
  current_scopes += name;
}

CallScope::~CallScope() { current_scopes.resize(outer_length_); }

const std::string& CallScope::current() { return current_scopes; }

}  // namespace shardwise::detail
