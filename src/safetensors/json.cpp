#include "safetensors/json.h"

#include <set>

#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr int kMaxDepth = 16;
/// A value takes 2 bytes in a file, and up to about 150 in memory. A tensor has about 10.
constexpr size_t kMaxValues = 4'000'000;

/// Reads the text once without building anything. (A callback in `Json::parse` would take time in
/// the square of the number of keys.)
class JsonLimitChecker : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(number_integer_t) override { return count(); }
  bool number_unsigned(number_unsigned_t) override { return count(); }
  bool number_float(number_float_t, const string_t&) override { return count(); }
  bool string(string_t&) override { return count(); }
  bool binary(binary_t&) override { return count(); }
  bool start_object(size_t) override { return open(); }
  bool start_array(size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

  bool key(string_t& name) override {
    if (depth_ == 1 && !names_.insert(name).second)
      throw CheckpointError("it lists \"" + name + "\" twice");
    return true;
  }

 private:
  bool count() {
    if (++values_ > kMaxValues)
      throw CheckpointError(concat("its JSON has over ", kMaxValues, " values"));
    return true;
  }
  bool open() {
    if (++depth_ > kMaxDepth) throw CheckpointError("its JSON is nested too deeply");
    return count();
  }
  bool close() {
    --depth_;
    return true;
  }

  int depth_ = 0;
  size_t values_ = 0;
  std::set<std::string> names_;
};

}  // namespace

Json parse_object(std::string_view text) {
  JsonLimitChecker checker;
  Json json = Json::sax_parse(text, &checker) ? Json::parse(text) : Json();
  if (!json.is_object()) throw CheckpointError("it has no valid JSON object where one belongs");
  return json;
}

}  // namespace shardwise::detail
