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

}  // namespace
