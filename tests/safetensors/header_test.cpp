#include "safetensors/header.h"

#include <random>

#include "shardwise/errors.h"
#include "support/errors.h"

namespace {

namespace sw = shardwise;

TEST(SafetensorsHeader, DamageIsNamedAndNeverCrashes) {
  const auto refusal = [](const std::string& json, uint64_t bytes) {
    return error_of<sw::CheckpointError>([&] { sw::detail::parse_header(json, bytes); });
  };
  const std::string entry = R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})";
  EXPECT_THAT(refusal("{\"a\":" + entry + ",\"a\":" + entry + "}", 8), Mentions("twice"));
  EXPECT_THAT(refusal("{\"a\":" + entry + ",\"b\":" + entry + "}", 8), Mentions("overlap"));
  EXPECT_THAT(
      refusal(R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
      Mentions("impossible shape"));
  for (const uint64_t bytes : {4, 12}) {  // fewer and more than the shape needs
    EXPECT_THAT(refusal(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,)" +
                            std::to_string(bytes) + "]}}",
                        bytes),
                Mentions("offsets that do not fit F32 [2]"));
  }

  const std::string letters = "{}[]:,\"-.0189eF \xff";
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string json = "{\"a\":" + entry + "}";
    json[random() % json.size()] = letters[random() % letters.size()];
    try {
      for (const auto& item : sw::detail::parse_header(json, 8))
        EXPECT_EQ(item.second.end, 8U) << json;
    } catch (const sw::CheckpointError&) {
      continue;
    }
  }
}

TEST(SafetensorsHeader, ManyTensorsAreReadAndEndlessShapesAreRefused) {
  std::map<std::string, sw::detail::StoredTensor> tensors;
  constexpr uint64_t kCount = 200'000;  // which would take ten minutes in quadratic time
  for (uint64_t i = 0; i < kCount; ++i) tensors["t" + std::to_string(i)] = {"U8", {1}, i, i + 1};
  EXPECT_EQ(sw::detail::parse_header(sw::detail::format_header(tensors).substr(8), kCount).size(),
            kCount);

  std::string json = R"({"w":{"dtype":"F32","data_offsets":[0,4],"shape":[)";
  for (int i = 0; i < 4'000'000; ++i) json += "1,";
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::detail::parse_header(json + "1]}}", 4); }),
              Mentions("over 4000000 values"));
}

}  // namespace
