#include <random>

#include "util/dotted_path.h"

#include "support/errors.h"

namespace {

using shardwise::detail::match_path;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Optional;

TEST(DottedPath, AStarIsExactlyOneElement) {
  EXPECT_THAT(match_path("blocks.*.up", "blocks.12.up"), Optional(ElementsAre("12")));
  EXPECT_FALSE(match_path("blocks.*.up", "blocks.up"));
  EXPECT_FALSE(match_path("blocks.*.up", "blocks.1.mlp.up"));
}

TEST(DottedPath, TwoStarsAreOneOrMoreElementsAtTheEnd) {
  EXPECT_THAT(match_path("*.**", "h.0.mlp.weight"), Optional(ElementsAre("h", "0.mlp.weight")));
  EXPECT_FALSE(match_path("h.**", "h"));
}

TEST(DottedPath, ThePatternMustCoverTheWholePath) {
  EXPECT_THAT(match_path("blocks.0", "blocks.0"), Optional(IsEmpty()));
  EXPECT_FALSE(match_path("blocks.0", "blocks.0.up"));
  EXPECT_FALSE(match_path("blocks.1", "blocks.10"));
}

TEST(PatternIndex, FindsWhatTryingEachPatternFinds) {
  std::mt19937 random(1);
  const auto draw = [&](const std::vector<std::string>& elements) {
    std::string path = elements[random() % elements.size()];
    while (random() % 3 != 0) path += "." + elements[random() % elements.size()];
    return path;
  };
  std::vector<std::string> patterns;
  shardwise::detail::PatternIndex index;
  for (int i = 0; i < 200; ++i) {
    patterns.push_back(draw({"a", "b", "", "*"}) + (i % 5 == 0 ? ".**" : ""));
    index.add(patterns.back());
  }
  size_t matches = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const std::string path = draw({"a", "b", "c", "", "*"});
    std::vector<size_t> expected;
    for (size_t i = 0; i < patterns.size(); ++i) {
      if (match_path(patterns[i], path)) expected.push_back(i);
    }
    EXPECT_EQ(index.matches(path), expected) << path;
    matches += expected.size();
  }
  EXPECT_GT(matches, 300U);
}

}  // namespace
