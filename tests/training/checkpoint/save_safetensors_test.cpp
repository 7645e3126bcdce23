#include <random>

#include "safetensors/reader.h"
#include "support/shared_folder.h"
#include "support/warnings.h"

namespace {

/// Buffers with any placement.
struct Bag : torch::nn::Module, sw::Sharded {
  void add(const std::string& name, const Tensor& whole, const sw::Placement& placement) {
    register_buffer(name, sw::local_part(whole, placement).to(doubles().device()));
    placed[name] = placement;
  }
  std::map<std::string, sw::Placement> placements() const override { return placed; }

  std::map<std::string, sw::Placement> placed;
};

/// The file's tensor, read without the library's slicing.
Tensor stored(const SharedFolder& folder, const std::string& name, at::ScalarType dtype) {
  const sw::detail::SafetensorsReader reader(folder.path());
  const auto& entry = reader.tensors().at(name);
  Tensor whole = torch::empty(entry.shape, dtype);
  EXPECT_EQ(entry.begin % whole.element_size(), 0U);
  reader.read(name, 0, whole.nbytes(), whole.data_ptr());
  return whole;
}

TEST(SaveSafetensors, AnyShapeDtypeAndPlacementIsWrittenWholeAndReadBack) {
  std::mt19937 random(world().size());
  const auto pick = [&](int64_t choices) { return static_cast<int64_t>(random() % choices); };
  const auto place = [&](const Tensor& whole) {
    std::vector<sw::Group> groups = pick(3) == 0 ? std::vector{world()} : shared_groups().axes();
    std::shuffle(groups.begin(), groups.end(), random);
    sw::Placement placement;
    for (int64_t dim = 0; dim < whole.dim() && !groups.empty(); ++dim) {
      if (pick(3) == 0) continue;
      const int64_t unit = whole.size(dim) % 3 == 0 ? 3 : 1;
      std::vector<int64_t> sizes(groups.back().size());
      for (int64_t i = 0; i < whole.size(dim); i += unit) sizes[pick(std::ssize(sizes))] += unit;
      placement.push_back({dim, sw::Partition::from_sizes(sizes), groups.back(),
                           unit == 3 ? std::vector<int64_t>{1, 2} : std::vector<int64_t>{}});
      groups.pop_back();
    }
    return placement;
  };

  Bag saved;
  Bag loaded;
  sw::TensorNames names;
  std::map<std::string, Tensor> wholes;
  for (int i = 0; i < 60; ++i) {
    std::vector<int64_t> shape(pick(4));
    for (int64_t& length : shape) length = pick(8);
    if (i < 2) shape = {1203, 999};  // several pieces, which end within a shard
    const auto dtype = std::array{torch::kDouble, torch::kBFloat16, torch::kBool, torch::kShort,
                                  torch::kComplexFloat}[i < 2 ? 0 : pick(5)];
    const Tensor whole = (100 * random_tensor(shape, i).cpu()).round().clamp_min(0).to(dtype);
    const std::string name = std::to_string(i);
    const bool transpose = shape.size() == 2 && i % 2 == 0;
    names.push_back({"file." + name, name, transpose});
    wholes[name] = whole;
    saved.add(name, whole, place(whole));
    loaded.add(name, torch::zeros_like(whole), place(whole));
  }
  const SharedFolder folder;
  sw::save_safetensors(folder.path(), saved, shared_groups(), names);
  sw::load_safetensors(folder.path(), loaded, shared_groups(), names);
  const auto state = sw::full_state(loaded, shared_groups());
  for (const auto& rule : names) {
    const Tensor& whole = wholes[rule.name];
    EXPECT_SAME(stored(folder, rule.stored, whole.scalar_type()),
                rule.transpose ? whole.t() : whole)
        << rule.name;
    EXPECT_SAME(state[rule.name], whole) << rule.name;
  }
}

TEST(SaveSafetensors, NamesSplitFusedTensorsAndSkip) {
  torch::nn::Module model;
  const auto bag = model.register_module("layer", std::make_shared<Bag>());
  const Tensor whole = random_tensor({9, 2}, 1);
  bag->add("qk", whole, {{0, sw::Partition::even(9, world().size(), 3), world(), {2, 1}}});
  bag->add("cache", whole, {});
  const SharedFolder folder;
  const auto save = [&](const sw::TensorNames& names) {
    sw::save_safetensors(folder.path(), model, shared_groups(), names);
  };
  const sw::TensorNames names = {
      {"", "*.cache"}, {"m.*.k", "*.qk", true, 6}, {"m.*.q", "*.qk", false, 0}};
  save(names);
  EXPECT_SAME(stored(folder, "m.layer.q", torch::kDouble), whole.slice(0, 0, 6));
  EXPECT_SAME(stored(folder, "m.layer.k", torch::kDouble), whole.slice(0, 6).t());
  EXPECT_EQ(sw::detail::SafetensorsReader(folder.path()).tensors().size(), 2U);
  EXPECT_NO_THROW(sw::load_safetensors(folder.path(), model, shared_groups(), names));

  EXPECT_THAT(
      error_of<sw::CheckpointError>([&] { save({{"a", "layer.qk"}, {"a", "layer.cache"}}); }),
      Mentions("`a` is taken"));
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { save({{"a", "layer.qk", false, 3}}); }),
              Mentions("start at row 0"));
  EXPECT_THAT(error_of<sw::ConfigError>([&] { save({{"a.**", "*.qk"}}); }),
              Mentions("same wildcards"));
  EXPECT_THAT(error_of<sw::ConfigError>([&] { save({{"a*", "b*"}}); }), Mentions("whole element"));
}

TEST(SaveSafetensors, ARuleThatAMoreGeneralOneShadowsIsNamed) {
  const SharedFolder folder;
  torch::nn::Module model;
  model.register_module("up", torch::nn::Linear(2, 2));
  const auto warning_with = [&](const sw::TensorNames& names) {
    const Warnings warnings;
    sw::save_safetensors(folder.path(), model, sw::ProcessGroupManager::alone(), names);
    return warnings.text;
  };
  folder.edit([&] {
    EXPECT_THAT(warning_with({{"attention.**", "**"}, {"mlp.dense.**", "up.**"}}),
                Mentions(R"(shadows the rule {"mlp.dense.**", "up.**"})", "`mlp.dense.weight`"));
    EXPECT_EQ(
        warning_with({{"mlp.dense.**", "up.**"}, {"dense.**", "up.**"}, {"attention.**", "**"}}),
        "");
  });
}

TEST(SaveSafetensors, ATensorThatLoadedWithoutARuleAndIsSavedByOneIsNamed) {
  const SharedFolder folder;
  const auto alone = sw::ProcessGroupManager::alone();
  torch::nn::Module model;
  model.register_buffer("body", torch::ones({1}));
  model.register_buffer("lm_head", torch::ones({1}));
  const sw::TensorNames general = {{"model.**", "**"}};
  const sw::TensorNames exact = {{"lm_head", "lm_head"}, general[0]};
  folder.edit([&] {
    const Warnings warnings;
    sw::save_safetensors(folder.path(), model, alone, exact);
    sw::load_safetensors(folder.path(), model, alone, general);
    sw::save_safetensors(folder.path(), model, alone, exact);
    EXPECT_EQ(warnings.text, "");
    sw::save_safetensors(folder.path(), model, alone, general);
    EXPECT_THAT(warnings.text, Mentions("`model.lm_head`", R"({"lm_head", "lm_head"} first)"));
  });
}

}  // namespace
