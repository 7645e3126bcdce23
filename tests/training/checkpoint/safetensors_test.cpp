
#include "support/process.h"
#include "support/ranks.h"

namespace {

using Tensors = std::map<std::string, Tensor>;

std::string with_length(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

/// Without padding, so that tensors are not aligned.
std::string file_of(const Tensors& tensors) {
  const std::map<at::ScalarType, std::string> names = {
      {at::kDouble, "F64"}, {at::kFloat, "F32"}, {at::kBFloat16, "BF16"}, {at::kLong, "I64"}};
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const Tensor dense = tensor.cpu().contiguous();
    header += c10::str(", \"", name, R"(": {"dtype": ")", names.at(dense.scalar_type()),
                       R"(", "shape": )", dense.sizes(), R"(, "data_offsets": [)", data.size(),
                       ", ", data.size() + dense.nbytes(), "]}");
    data.append(static_cast<const char*>(dense.data_ptr()), dense.nbytes());
  }
  return with_length(header + "} ") + data;
}

/// Each rank writes its own copy of the files.
class Safetensors : public testing::Test {
 protected:
  Safetensors() {
    const sw::SkipInit skip;
    const auto table = model.register_module("table", sw::Embedding(2, 5, world()));
    model
        .register_module("head", sw::ColumnParallelLinear(
                                     sw::ColumnParallelLinearOptions(5, 2).bias(false), world()))
        ->tie_weight(table);
    model.register_module(
        "up",
        sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(5, 9).segments({2, 1}), world()));
    model.register_module(
        "down",
        sw::RowParallelLinear(sw::RowParallelLinearOptions(1501, 700).bias(false), world()));
    model.register_buffer("steps", torch::tensor(0));
    model.to(doubles().device());
  }

  void expect_loaded() const {
    const auto state = sw::full_state(model, shared_groups());
    for (const auto& [name, value] : whole)
      EXPECT_SAME(state[name], value.to(state[name].dtype())) << name;
    EXPECT_TRUE(state["head.weight"].is_same(state["table.weight"]));
  }
  void load(const std::string& contents, const sw::TensorNames& names = {}) {
    sw::load_safetensors(folder.write("model.safetensors", contents), model, shared_groups(),
                         names);
  }
  std::string refusal(const std::string& contents, const sw::TensorNames& names = {}) {
    return error_of<sw::CheckpointError>([&] { load(contents, names); });
  }

  Scratch folder;
  torch::nn::Module model;
  const Tensors whole = {{"table.weight", random_tensor({2, 5}, 1).to(at::kBFloat16)},
                         {"up.weight", random_tensor({9, 5}, 2).to(at::kFloat)},
                         {"up.bias", random_tensor({9}, 3)},
                         {"down.weight", random_tensor({700, 1501}, 4)},
                         {"steps", torch::tensor(41)}};
};

TEST_F(Safetensors, EachRankGetsItsSlices) {
  load(file_of(whole));
  expect_loaded();
}

TEST_F(Safetensors, NamesRenameTransposeFuseAndSkip) {
  Tensors stored = whole;
  stored["head.weight"] = stored.extract("table.weight").mapped();  // a tie's other name will do
  stored["down.weight"] = whole.at("down.weight").t();
  const auto parts = stored.extract("up.weight").mapped().split({6, 3});
  stored.insert({{"q", parts[0]}, {"k", parts[1].t()}, {"mask", torch::ones({2})}});
  sw::TensorNames names = {{"k", "up.weight", true, 5},
                           {"q", "up.weight", false, 0},
                           {"mask", ""},
                           {"down.**", "down.**", true}};
  EXPECT_THAT(refusal(file_of(stored), names), Mentions("do not fill its 9 rows"));
  names[0].first_row = 6;
  load(file_of(stored), names);
  expect_loaded();
}

TEST_F(Safetensors, AnIndexMayPointToLinksButNotOutOfItsFolder) {
  Tensors first = whole;
  const Tensors second = {{"up.bias", first.extract("up.bias").mapped()}};
  folder.write("snapshot/one", file_of(first));
  std::filesystem::create_symlink(folder.write("blobs/hash", file_of(second)),
                                  folder.path() / "snapshot/two");
  const auto load_with = [&](const std::string& file) {
    std::string index = R"({"weight_map": {"up.bias": ")" + file + "\"";
    for (const auto& entry : first) index += ", \"" + entry.first + R"(": "one")";
    folder.write("snapshot/model.safetensors.index.json", index + "}}");
    sw::load_safetensors(folder.path() / "snapshot", model, shared_groups());
  };
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { load_with("../blobs/hash"); }),
              Mentions("within its folder"));
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { load_with("one"); }),
              Mentions("lacks `up.bias`"));
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { load_with("three"); }),
              Mentions("three", "No such file"));
  load_with("two");
  expect_loaded();
}

TEST_F(Safetensors, AllMisfitsAreListedAndNothingChanges) {
  load(file_of(whole));
  const Tensors wrong = {
      {"table.weight", torch::zeros({2, 5})}, {"head.weight", torch::ones({2, 5})},
      {"up.weight", torch::zeros({5, 9})},    {"up.bias", torch::zeros({9})},
      {"spare", torch::zeros({1})},           {"steps", torch::zeros({})}};
  EXPECT_THAT(refusal(file_of(wrong)),
              Mentions("missing (1):\n    `down.weight`", "extra (1):\n    `spare`",
                       "`up.weight` is [5, 9], but the model has [9, 5]", "`steps` is F32",
                       "`table.weight` and `head.weight`"));
  expect_loaded();
}

TEST_F(Safetensors, DamageOnOneRankIsAnErrorOnAll) {
  const std::string good = file_of(whole);
  const bool last = world().rank() == world().size() - 1;
  const auto damaged = [&](const std::string& contents) { return refusal(last ? contents : good); };
  EXPECT_THAT(damaged(good.substr(0, good.size() - 1)),
              Mentions(c10::str("rank ", world().size() - 1), "model.safetensors", "truncated"));
  EXPECT_THAT(damaged(good.substr(0, 30)), Mentions("truncated within its header"));
  EXPECT_THAT(damaged(""), Mentions("truncated"));
  EXPECT_THAT(damaged(good + "x"), Mentions("stray bytes"));
  EXPECT_THAT(damaged("<html>Not found</html>"), Mentions("not a safetensors file"));
  EXPECT_THAT(damaged("version https://git-lfs"), Mentions("Git LFS"));
  EXPECT_THAT(damaged(with_length(std::string(100'000, '['))), Mentions("nested"));
}

}  // namespace
