#include "shardwise/config/layout.h"

#include <random>

#include "config/grid.h"
#include "shardwise/errors.h"
#include "support/errors.h"
#include "support/process.h"

namespace {

using shardwise::ConfigError;
using shardwise::Layout;
using shardwise::detail::Grid;

std::string meaning(const std::string& yaml, int ranks = 8) {
  const Layout layout = Layout::from_yaml(yaml);
  return describe(layout, Grid(layout, ranks)) + layout.device;
}

std::string refusal(const std::string& yaml) {
  return error_of<ConfigError>([&] { meaning(yaml); });
}

TEST(Layout, ReadsEveryKey) {
  const Layout layout = Layout::from_yaml(R"(
parallel:
  data: auto
  model: 8
  tensor: 2
  axes: {h: 2, W: 2}
  groups: {Spatial: [h, W]}
  backend: gloo
  device: cuda:1
  share_gpus: true
  timeout_seconds: 1.5
  reduce_in_float32: false
  check_calls: false
  overlap: false
  plan:
    "Blocks.*.qkv": {style: column, segments: [3, 1, 1], pieces: 3, group: Spatial}
    blocks.*.out-proj: Row
)");
  EXPECT_EQ(layout.data, Layout::kAuto);
  EXPECT_EQ(layout.model, 8);
  EXPECT_EQ(layout.tensor, 2);
  EXPECT_THAT(layout.axes, testing::ElementsAre(testing::Pair("h", 2), testing::Pair("W", 2)));
  EXPECT_THAT(layout.groups.at("Spatial"), testing::ElementsAre("h", "W"));
  EXPECT_EQ(layout.backend, "gloo");
  EXPECT_EQ(layout.device, "cuda:1");
  EXPECT_EQ(layout.timeout_seconds, 1.5);
  EXPECT_TRUE(layout.share_gpus);
  EXPECT_FALSE(layout.reduce_in_float32 || layout.check_calls || layout.overlap);
  ASSERT_EQ(layout.plan.size(), 2U);
  EXPECT_EQ(layout.plan[0].pattern, "Blocks.*.qkv");
  EXPECT_THAT(layout.plan[0].segments, testing::ElementsAre(3, 1, 1));
  EXPECT_EQ(layout.plan[0].pieces, 3);
  EXPECT_EQ(layout.plan[0].group, "Spatial");
  EXPECT_EQ(layout.plan[1].pattern, "blocks.*.out-proj");
  EXPECT_EQ(layout.plan[1].style, "row");
  EXPECT_EQ(Layout::from_yaml("parallel: {timeout_seconds: Never}").timeout_seconds,
            Layout::kNever);
}

TEST(Layout, FilesAsPeopleWriteThemReadAsTheCleanOne) {
  const std::string clean = meaning("parallel:\n  data: 4\n  tensor: 2\n  check_calls: false\n");
  for (const std::string written : {
           "\xEF\xBB\xBFparallel:\r\n  tensor: 2\r\n  check_calls: False\r\n",
           "# two\rparallel:\r  tensor: 2  # ranks\r  check_calls: false\r",
           R"({"parallel": {"tensor": "2", "data": -1, "check_calls": false}})",
           "Parallel:\n  TENSOR: '2'\n  Data: AUTO\n  Check-Calls: No\n  Backend: Auto\n",
           "parallel: {tensor: 2.0, data: null, check_calls: off}",
           "parallel: {tensor: +2, data: None, check_calls: 'false', axes: , plan: ~}",
           "---\nparallel:\n  data:\n  tensor: 2  # two\n  check_calls: false\n...\n",
           "base: &b {tensor: 4, check_calls: false}\nparallel:\n  <<: *b\n  tensor: 2\n",
           "a: &a {tensor: 2}\nb: &b {tensor: 8, check_calls: no}\nparallel: {<<: [*a, *b]}",
           "all: &all\n  parallel: {tensor: 2, check_calls: false}\n<<: *all\n",
           "n: &n 2\nlr: ${x}\nlr: !custom 3\n? [a]\n: b\nparallel: {tensor: *n, check_calls: no}",
           "kind: Job\n---\nparallel: {tensor: 2, check_calls: false}\n",
       }) {
    EXPECT_EQ(meaning(written), clean) << written;
  }
  EXPECT_EQ(meaning("parallel:\n"), meaning("parallel: {data: 8}"));
}

TEST(Layout, NullLeavesAPlansOptionUnset) {
  const auto layout = shardwise::Layout::from_yaml(
      "parallel: {backend: -1, plan: {up: {style: row, group: ~, pieces: null, segments: null}}}");
  EXPECT_EQ(layout.backend, "auto");
  EXPECT_EQ(layout.plan.at(0).group, "tensor");
  EXPECT_EQ(layout.plan.at(0).pieces, std::nullopt);
  EXPECT_TRUE(layout.plan.at(0).segments.empty());
}

TEST(Layout, MistakesGetLineAndRemedy) {
  const auto on_line_3 = [](const std::string& line) {
    std::string message = refusal("parallel:\n  data: auto\n  " + line + "\n");
    EXPECT_THAT(message, testing::StartsWith("<text>:3: ")) << line;
    return message;
  };
  EXPECT_THAT(on_line_3("Data: 2"), Mentions("duplicate", "line 2"));
  for (const std::string size : {"0", "2.5", "true", "${x}", "-2", "two", "1e30", "nan"}) {
    EXPECT_THAT(on_line_3("tensor: " + size), Mentions("`" + size + "`", "whole number"));
  }
  EXPECT_THAT(on_line_3("tensor: [2]"), Mentions("a list"));
  EXPECT_THAT(on_line_3("tensor: -1"), Mentions("both `auto`"));
  EXPECT_THAT(on_line_3("tensor: 3"), Mentions("multiple of 3 ranks", "are 8"));
  EXPECT_THAT(on_line_3("axes: {a: 1048576, b: 1048576}"), Mentions("at most"));
  for (const std::string key :
       {"tp", "tp_size", "tensor_parallel_size", "tensor-model-parallel-size", "tensr"}) {
    EXPECT_THAT(on_line_3(key + ": 2"), Mentions("`" + key + "`", "`tensor`"));
  }
  EXPECT_THAT(on_line_3("dp: 2"), Mentions("`data`"));
  EXPECT_THAT(on_line_3("timeout: 2"), Mentions("`timeout_seconds`"));
  EXPECT_THAT(on_line_3("colour: red"), Mentions("the keys here are"));
  for (const std::string key : {"pp", "pipeline_model_parallel_size", "num_stages"}) {
    EXPECT_THAT(on_line_3(key + ": 2"), Mentions("calls this `pipeline`"));
  }
  EXPECT_THAT(on_line_3("schedule: 1f1b"), Mentions("calls this `pipeline_schedule`"));
  EXPECT_THAT(on_line_3("virtual_pipeline_model_parallel_size: 2"), Mentions("interleaved"));
  EXPECT_THAT(on_line_3("pipeline_micro_batches: 2"), Mentions("come from the program"));
  EXPECT_THAT(on_line_3("pipeline: 65"), Mentions("at most 64"));
  EXPECT_THAT(on_line_3("pipeline: 3"), Mentions("multiple of 3 ranks"));
  EXPECT_THAT(on_line_3("pipeline_schedule: gpipe"), Mentions("`gpipe`", "1f1b or zero_bubble"));
  EXPECT_THAT(on_line_3("pipeline_layers: [3, 4]"), Mentions("length of 2", "`pipeline` is 1"));
  EXPECT_THAT(on_line_3("pipeline_layers: 3, 4"), Mentions("`3, 4`", "in brackets"));
  EXPECT_THAT(on_line_3("pipeline_layers: [0]"), Mentions("is [0]", "each stage 1 to"));

  EXPECT_THAT(on_line_3("backend: mpi"), Mentions("`mpi`", "gloo"));
  EXPECT_THAT(on_line_3("device: cuda:-1"), Mentions("cuda:N"));
  EXPECT_THAT(on_line_3("timeout_seconds: 0"), Mentions("above 0"));
  EXPECT_THAT(on_line_3("zero: 4"), Mentions("0, 1, 2 or 3"));
  EXPECT_THAT(on_line_3("zero: true"), Mentions("0, 1, 2 or 3"));
  EXPECT_THAT(on_line_3("zero_stage: 1"), Mentions("calls this `zero`"));
  EXPECT_THAT(on_line_3("check_calls: maybe"), Mentions("true or false"));
  EXPECT_THAT(on_line_3("axes: {Tensor: 2}"), Mentions("already taken"));
  EXPECT_THAT(on_line_3("groups: {g: [h]}"), Mentions("`h`", "not an axis"));
  EXPECT_THAT(on_line_3("plan: {up: colum}"), Mentions("column, row and vocab"));
  EXPECT_THAT(on_line_3("plan: {up: {style: row, segments: [1, 1]}}"), Mentions("only column"));
  EXPECT_THAT(on_line_3("plan: {up: {style: column, segments: [1, 1], segment_pieces: [2]}}"),
              Mentions("`segment_pieces` for each"));
  EXPECT_THAT(on_line_3("plan: {up: {style: row, group: h}}"), Mentions("unknown group"));
  EXPECT_THAT(on_line_3("plan: {up: {style: column, gather_output}}"), Mentions("true or false"));
  EXPECT_THAT(on_line_3("plan: {mlp.**: row}"), Mentions("a `*` for each element"));
  EXPECT_THAT(on_line_3("plan: {up: {style: row, peices: null}}"), Mentions("`pieces`"));
  for (const std::string pattern : {"*.up", "*"}) {
    EXPECT_THAT(on_line_3("plan: {" + pattern + " : row}"), Mentions("in quotes"));
  }
  for (const std::string line : {"axes: {h:2}", "axes: {h:2, w:2}", "plan: {up:row}"}) {
    EXPECT_THAT(on_line_3(line), Mentions("space after the colon"));
  }
  EXPECT_THAT(on_line_3("tensor: 2: 3"), Mentions("not valid YAML"));
}

TEST(Layout, TheSectionMustBeThereOnce) {
  for (const std::string text : {"", "tensor: 2", "- 1", "just text"}) {
    EXPECT_THAT(refusal(text), Mentions("no `parallel` section"));
  }
  EXPECT_THAT(refusal("a: 1\nparalel: {}"), Mentions(":2:", "rename `paralel`"));
  EXPECT_THAT(refusal("parallel: {}\nparallel: {}"), Mentions(":2:", "duplicate"));
  EXPECT_THAT(refusal("parallel: {}\n---\nparallel: {}"), Mentions(":3:", "duplicate"));
  EXPECT_THAT(refusal("parallel:\ntensor: 2"), Mentions(":2:", "indent"));
  EXPECT_THAT(refusal("parallel:\nmodel: 2"), Mentions(":2:", "indent"));
  EXPECT_EQ(meaning("parallel:\nmodel: {width: 2}"), meaning("parallel: {}"));
  EXPECT_THAT(refusal("parallel:\n  tensor:2"), Mentions("space after each colon"));
}

TEST(Layout, InputPastTheLimitsIsRefused) {
  EXPECT_THAT(refusal("parallel: {}\n#" + std::string(1'000'000, 'x')), Mentions("over 1 MB"));
  EXPECT_THAT(error_of<ConfigError>([] { Layout::from_file("/dev/zero"); }), Mentions("over 1 MB"));
  EXPECT_THAT(refusal("a: " + std::string(100, '[') + std::string(100, ']')), Mentions("nested"));
  EXPECT_THAT(refusal("a: " + std::string(900'000, '[')), Mentions("<text>:1"));
  EXPECT_THAT(refusal("parallel: &p {<<: *p}"), Mentions("inside its own anchor"));
  EXPECT_THAT(refusal(",\nparallel: {}"), Mentions("not valid YAML"));
  std::string wide = "parallel: {}\na0: &a0 [x, x]\n";
  std::string deep = wide;
  for (int i = 1; i < 100; ++i) {
    const std::string head = "a" + std::to_string(i) + ": &a" + std::to_string(i);
    const std::string previous = "*a" + std::to_string(i - 1);
    wide += head + " [" + previous + ", " + previous + "]\n";
    deep += head + " [" + previous + "]\n";
  }
  EXPECT_THAT(refusal(wide), Mentions("aliases"));
  EXPECT_THAT(refusal(deep), Mentions("nested"));
}

TEST(Layout, FileErrorsNameTheFile) {
  const Scratch folder;
  const std::string file = folder.write("my layout.yaml", "\nparallel:\n  tensor: 0\n");
  EXPECT_THAT(error_of<ConfigError>([&] { Layout::from_file(file); }), Mentions(file + ":3: "));
  EXPECT_THAT(error_of<ConfigError>([&] { Layout::from_file(file + "x"); }),
              Mentions(file, "No such file"));
  EXPECT_THAT(error_of<ConfigError>([&] { Layout::from_file(folder.path()); }),
              Mentions("directory"));
}

TEST(Layout, DamagedTextReadsOrGivesAConfigError) {
  const std::string clean =
      "b: &b {tensor: 2}\nparallel:\n  <<: *b\n  axes: {h: 2}\n  groups: {g: [h, data]}\n"
      "  plan:\n    up: {style: column, segments: [1, 2]}\n";
  const std::string letters = "{}[]:,&*<-?!|>'\"#\n\t 019x";
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = clean;
    for (int edit = 0; edit < 3; ++edit)
      text[random() % text.size()] = letters[random() % letters.size()];
    try {
      meaning(text);
    } catch (const ConfigError& error) {
      EXPECT_THAT(error.what(), testing::ContainsRegex("^<text>:[1-9]")) << text;
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Layout, EveryShippedLayoutFitsEightOrFourRanks) {
  int files = 0;
  for (const auto& file : std::filesystem::directory_iterator(SHARDWISE_SOURCE_DIR "/configs")) {
    const Layout layout = Layout::from_file(file);
    EXPECT_NO_THROW(Grid(layout, layout.data > 0 ? 4 : 8)) << file;
    ++files;
  }
  EXPECT_GT(files, 0);
}

TEST(Layout, TheLimitCountsTheBytesThatAliasesRepeat) {
  for (const std::string wrap : {"", "["}) {
    std::string text = "s: &s " + wrap + std::string(500'000, 'x') + (wrap.empty() ? "" : "]") +
                       "\nparallel: {groups: {g: [";
    for (int i = 0; i < 100; ++i) text += "*s,";
    EXPECT_THAT(refusal(text + "]}}"), Mentions("over 10 MB", "aliases"));
  }
}

TEST(Layout, WhatAnEditorOrAWebPageLeftIsNamed) {
  EXPECT_THAT(refusal("parallel:\n\ttensor: 2\n"), Mentions("line 2 is indented with a tab"));
  EXPECT_THAT(refusal("parallel:\n  tensor:\u00a02\n"), Mentions("line 2", "no-break space"));
  EXPECT_THAT(refusal("parallel:\n  tensor:\u00a02\n  data: 4\n"),
              Mentions("line 2 has a no-break space"));
  EXPECT_THAT(refusal("```yaml\nparallel:\n  tensor: 2\n```\n"), Mentions("line 1 is a Markdown"));
  EXPECT_THAT(refusal("title: \u201cmine\u201d\nparallel: {tensor: 2]\n"),
              Mentions(":2: this is not valid YAML"));
  EXPECT_THAT(refusal("parallel: {backend: \u201cgloo\u201d}"), Mentions("curly quotes"));
  EXPECT_THAT(refusal("parallel: {tensr: 2}  # a\u00a0note"), testing::Not(Mentions("no-break")));
}

}  // namespace
