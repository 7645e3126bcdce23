#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "safetensors/reader.h"
#include "support/shared_folder.h"
#include "support/warnings.h"

namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;
namespace optim = torch::optim;

std::string text_of(const fs::path& file) {
  std::stringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    torch::manual_seed(0);
    model = make(groups.tensor());
  }

  /// Seven rows, two rows, and a fused gate and up of eight.
  static nn::Sequential make(const sw::Group& group) {
    nn::Sequential model(
        sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(3, 7).gather_output(true), group),
        sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(7, 2).gather_output(true), group),
        sw::ColumnParallelLinear(
            sw::ColumnParallelLinearOptions(2, 8).segments({1, 1}).gather_output(true), group),
        nn::Linear(8, 1));
    model->to(doubles().device());
    return model;
  }
  static void step(nn::Sequential& model, optim::Optimizer& optimizer) {
    model->forward(torch::ones({3}, model->parameters()[0].options())).sum().backward();
    optimizer.step();
  }
  static Tensor flat(const nn::Sequential& model) {
    std::vector<Tensor> all;
    for (const auto& item : sw::full_state(model, shared_groups())) all.push_back(item->flatten());
    return torch::cat(all);
  }
  std::set<std::string> files() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(path)) names.insert(entry.path().filename());
    return names;
  }
  std::string refused_save() const {
    return error_of<sw::CheckpointError>([&] { sw::save(path, model, groups); });
  }
  void edit_index(const std::string& from, const std::string& to) const {
    std::string index = text_of(path / "model.safetensors.index.json");
    folder.write("model.safetensors.index.json", index.replace(index.find(from), from.size(), to));
  }

  const sw::ProcessGroupManager& groups = shared_groups();
  const sw::ProcessGroupManager alone = sw::ProcessGroupManager::alone();
  const SharedFolder folder;
  const fs::path path = folder.path();
  nn::Sequential model;
};

TEST_F(Checkpoint, FusedUnevenAndEmptyShardsComeBackWholeAndInOrder) {
  const auto fused = model->ptr<sw::ColumnParallelLinearImpl>(2);
  const Tensor rows = torch::arange(8, torch::kFloat).to(doubles().device());
  fused->bias.detach().copy_(sw::local_part(rows, fused->placements().at("bias")));
  EXPECT_FALSE(sw::has_checkpoint(path / "new/nested/"));
  sw::save(path / "new/nested/", model, groups);
  EXPECT_TRUE(sw::has_checkpoint(path / "new/nested"));

  const auto whole = make(sw::Group());
  sw::load(path / "new/nested", whole, alone);
  EXPECT_SAME(whole->named_parameters()["2.bias"], rows);
  EXPECT_SAME(flat(whole), flat(model));
  const auto finest = [] {
    const sw::SkipInit skip;
    return make(world());
  }();
  sw::load(path / "new/nested", finest, groups);
  EXPECT_SAME(flat(finest), flat(model));
  if (world().size() == 4) {
    EXPECT_SAME(finest->named_parameters()["2.bias"],
                values({world().rank(), world().rank() + 4}).to(torch::kFloat));
  }
}

TEST_F(Checkpoint, AutogradSeesThatALoadChangedAWeight) {
  nn::Linear layer(3, 2);
  layer->to(doubles().device(), torch::kDouble);
  sw::save(path, layer, groups);
  const Tensor loss = layer->weight.square().sum();
  sw::load(path, layer, groups);
  EXPECT_THAT(error_of<c10::Error>([&] { loss.backward(); }), Mentions("inplace operation"));
}

TEST_F(Checkpoint, OfDriftedReplicasTheFirstIsSavedWithAWarning) {
  const Tensor first = flat(model);
  const int last = world().size() - 1;
  Warnings warnings;
  sw::save(path, model, groups);
  EXPECT_EQ(warnings.text, "");
  // All but the first differ, since any of them might have been the writer.
  model->named_parameters()["3.weight"].detach().add_(world().rank());
  model->named_parameters()["3.bias"].detach().add_(world().rank() == last ? last : 0);
  sw::save(path, model, groups);
  if (last > 0) {
    EXPECT_THAT(warnings.text,
                Mentions("`3.weight` on rank 1", c10::str("`3.bias` on rank ", last)));
  }
  sw::load(path, model, groups);
  EXPECT_SAME(flat(model), first);
}

TEST_F(Checkpoint, TheFirstRanksValuesComeBackWithTheirTypes) {
  const sw::CheckpointValues given = {{"none", c10::IValue()},
                                      {"flag", true},
                                      {"largest", INT64_MAX - world().rank()},
                                      {"best loss", INFINITY},
                                      {"", std::string("\xff\0 bytes", 8)},
                                      {"empty", ""},
                                      {"a.b", std::vector<int64_t>{}},
                                      {"rates", std::vector{0.1, 1e-300}},
                                      {"seen", c10::List<bool>({true, false})}};
  auto with_tensor = given;
  with_tensor["table"] = random_tensor({3, 2}, 1).t();
  sw::save(path, model, groups, with_tensor);
  auto found = sw::load(path, model, groups);
  EXPECT_SAME(found.extract("table").mapped().toTensor(), random_tensor({3, 2}, 1).t());
  EXPECT_EQ(found.at("largest").toInt(), INT64_MAX);
  found["largest"] = given.at("largest");
  EXPECT_EQ(found, given);
  for (const auto& [key, value] : given)
    EXPECT_EQ(found.at(key).type()->str(), value.type()->str());

  const auto refusal = [&](const sw::CheckpointValues& values) {
    return error_of<sw::CheckpointError>([&] { sw::save(path, model, groups, values); });
  };
  EXPECT_THAT(refusal({{"odd", c10::Device(c10::kCPU)}}), Mentions("`odd` is a Device"));
  EXPECT_THAT(refusal({{"\xff", 1}}), Mentions("not UTF-8"));
  EXPECT_THAT(refusal({{"wide", torch::zeros({1}, torch::kComplexDouble)}}),
              Mentions("values.wide", "cannot hold"));
  EXPECT_EQ(sw::load(path, model, groups).size(), with_tensor.size());
}

TEST_F(Checkpoint, EachRankGetsItsOwnRandomStateBack) {
  optim::SGD optimizer(sw::parameters(model), 0.1);
  torch::manual_seed(world().rank());
  sw::save(path, model, optimizer, groups);
  const Tensor next = torch::randn({3});
  sw::load(path, model, groups);
  EXPECT_FALSE(torch::randn({3}).equal(next));
  sw::load(path, model, optimizer, groups);
  EXPECT_SAME(torch::randn({3}), next);

  // On another layout, copies of the model must still draw different numbers.
  const sw::ProcessGroupManager copies(test_layout());
  const auto whole = make(copies.tensor());
  optim::SGD other(sw::parameters(whole), 0.1);
  Warnings warnings;
  sw::load(path, whole, other, copies);
  EXPECT_EQ(warnings.text.find("different random states") != std::string::npos, world().size() > 1);
  const Tensor draws = sw::all_gather(torch::randn({1}), 0, world());
  EXPECT_EQ(std::get<0>(at::_unique(draws)).numel(), world().size());
}

TEST_F(Checkpoint, SixteenBitWeightsKeepTheirMasterCopies) {
  auto resumed = make(world());
  for (nn::Sequential one : {model, resumed}) one->to(torch::kBFloat16);
  sw::AdamW optimizer(sw::parameters(model), optim::AdamWOptions(1e-4));
  step(model, optimizer);
  sw::save(path, model, optimizer, groups);
  sw::AdamW other(sw::parameters(resumed));
  sw::load(path, resumed, other, groups);
  const auto master = [](sw::AdamW& of, const nn::Sequential& in) {
    return dynamic_cast<sw::AdamWParamState&>(
               *of.state().at(in->parameters().back().unsafeGetTensorImpl()))
        .master();
  };
  EXPECT_SAME(master(other, resumed), master(optimizer, model));
  EXPECT_FALSE(master(other, resumed).equal(resumed->parameters().back().to(torch::kFloat)));
  optim::AdamW stock(sw::parameters(resumed));
  sw::load(path, resumed, stock, groups);
  EXPECT_NO_THROW(step(resumed, stock));
}

TEST_F(Checkpoint, ABatchNormLoadsIntoAnotherDtypeAndBack) {
  nn::BatchNorm1d wide(2);
  nn::BatchNorm1d narrow(2);
  narrow->to(torch::kBFloat16);
  wide->num_batches_tracked.fill_(5);
  sw::save(path, wide, groups);
  sw::load(path, narrow, groups);
  narrow->num_batches_tracked.add_(1);
  sw::save(path, narrow, groups);
  sw::load(path, wide, groups);
  EXPECT_SAME(wide->num_batches_tracked, torch::tensor(6));
}

TEST_F(Checkpoint, AnExpandedBufferLoadsIfTheSavedValuesRepeatToo) {
  const auto with_mask = [](const Tensor& mask) {
    nn::Module module;
    module.register_buffer("mask", mask);
    return module;
  };
  const Tensor saved = values({{1, 2}}).expand({3, 2});
  const Tensor loaded = values({{0, 0}}).expand({3, 2});
  sw::save(path, with_mask(saved), groups);
  sw::load(path, with_mask(loaded), groups);
  EXPECT_SAME(loaded, saved);
  sw::save(path, with_mask(random_tensor({3, 2}, 1)), groups);
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, with_mask(loaded), groups); }),
              Mentions("`mask`", "clone()"));
}

struct MyOptimizer : optim::SGD {
  using SGD::SGD;
};

TEST_F(Checkpoint, AnOptimizerThatDoesNotFitIsRefusedAndNothingChanges) {
  optim::Adam adam(sw::parameters(model));
  auto other = make(groups.tensor());
  const Tensor before = flat(other);
  const auto refusal = [&](optim::Optimizer&& optimizer) {
    return error_of<sw::CheckpointError>([&] { sw::load(path, other, optimizer, groups); });
  };
  sw::save(path, model, groups);
  EXPECT_THAT(refusal(optim::Adam(sw::parameters(other))), Mentions("without an optimizer"));
  step(model, adam);
  sw::save(path, model, adam, groups);
  EXPECT_THAT(refusal(optim::AdamW(sw::parameters(other))),
              Mentions("state of Adam ", "not of AdamW"));
  EXPECT_THAT(refusal(optim::Adam(other[3]->parameters())),
              Mentions("`0.bias` was in the optimizer"));
  EXPECT_THAT(refusal(optim::Adam(sw::parameters(model))), Mentions("not in the model"));
  EXPECT_THAT(refusal(optim::LBFGS(sw::parameters(other))),
              Mentions("torch::optim::LBFGS is not supported"));
  EXPECT_THAT(error_of<sw::CheckpointError>(
                  [&] { sw::save(path, model, MyOptimizer(sw::parameters(model), 0.1), groups); }),
              Mentions("MyOptimizer is not supported"));

  folder.edit([&] {
    for (const std::string& name : files()) {
      if (name.starts_with("state-00000"))
        fs::resize_file(path / name, fs::file_size(path / name) - 1);
    }
  });
  EXPECT_THAT(refusal(optim::Adam(sw::parameters(other))), Mentions("state-00000", "truncated"));
  EXPECT_SAME(flat(other), before);
  sw::load(path, other, groups);
  EXPECT_SAME(flat(other), flat(model));
}

TEST_F(Checkpoint, StateThatOnlySomeRanksHaveIsSavedWithZerosForTheRest) {
  sw::ColumnParallelLinear experts(sw::ColumnParallelLinearOptions(1, world().size()).bias(false),
                                   world());
  optim::Adam optimizer(sw::parameters(experts));
  if (world().rank() == world().size() - 1) experts->weight.sum().backward();
  optimizer.step();
  sw::save(path, experts, optimizer, groups);
  nn::Linear whole(nn::LinearOptions(1, world().size()).bias(false));
  optim::Adam other(whole->parameters());
  sw::load(path, whole, other, alone);
  const auto& state = dynamic_cast<optim::AdamParamState&>(*other.state().begin()->second);
  EXPECT_EQ(state.step(), 1);
  EXPECT_CLOSE(state.exp_avg().flatten(), 0.1 * torch::eye(world().size())[-1], 1e-7);
}

TEST_F(Checkpoint, NeitherAnExportNorAnUnfilledModelReplacesOne) {
  sw::save(path, model, groups, {{"step", 1}});
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::save_safetensors(path, model, groups); }),
              Mentions("would be lost"));
  const sw::SkipInit skip;
  model = make(groups.tensor());
  EXPECT_THAT(refused_save(), Mentions("`0.weight`", "never filled"));
  EXPECT_EQ(sw::load(path, model, groups).size(), 1U);
  EXPECT_NO_THROW(sw::save(path, model, groups));
}

TEST_F(Checkpoint, AFlippedBitInAnyTensorIsNamedOnEveryLayout) {
  optim::Adam adam(sw::parameters(model));
  step(model, adam);
  sw::save(path, model, adam, groups, {{"step", 1}});
  const auto manifest = sw::detail::read_manifest(path / "model.safetensors.index.json");
  const auto finest = make(world());
  optim::Adam other(sw::parameters(finest));
  for (const std::string name : {"0.weight", "1.bias", "2.weight", "3.weight", "values.step",
                                 "optimizer.exp_avg.2.bias", "random.cpu"}) {
    const auto& files = manifest.weights.contains(name) ? manifest.weights : manifest.state;
    const auto last = sw::detail::SafetensorsReader(path, files).tensors().at(name).end - 1;
    const auto flip = [&] {
      std::fstream file(path / files.at(name), std::ios::in | std::ios::out | std::ios::binary);
      const int byte = file.seekg(static_cast<std::streamoff>(last)).get();
      file.seekp(static_cast<std::streamoff>(last)).put(static_cast<char>(byte ^ 0x80));
    };
    folder.edit(flip);
    const auto names_it = Mentions("`" + name + "`", "checksum", files.at(name));
    EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, model, adam, groups); }),
                names_it);
    EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, finest, other, groups); }),
                names_it);
    folder.edit(flip);
  }
  sw::load(path, finest, other, groups);
  edit_index(R"("lr": 0.001)", R"("lr": 0.009)");
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, model, adam, groups); }),
              Mentions("index.json", "checksum"));
}

TEST_F(Checkpoint, DivergedParametersDoNotReplaceAGoodSave) {
  model->register_buffer("mask", values({-INFINITY}));
  const Tensor good = flat(model);
  sw::save(path, model, groups);
  const auto before = files();
  for (const float bad : {NAN, INFINITY}) {
    sw::barrier(world());
    if (groups.tensor().rank() == groups.tensor().size() - 1)
      model->named_parameters()["0.bias"].detach()[0] = bad;
    EXPECT_THAT(refused_save(), Mentions("`0.bias`", "diverged", "another folder"));
  }
  sw::barrier(world());
  EXPECT_EQ(files(), before);
  sw::barrier(world());
  for (int again = 0; again < 2; ++again) EXPECT_NO_THROW(sw::save(path / "debug", model, groups));
  sw::load(path, model, groups);
  EXPECT_SAME(flat(model), good);
}

TEST_F(Checkpoint, NanDoesNotReplaceASaveThatRightlyHoldsAnInfinity) {
  const Tensor mask = model->register_parameter("mask", values({0.0F, -INFINITY}), false);
  const Tensor statistic = model->register_buffer("running_var", values({1}));
  for (int again = 0; again < 2; ++again) sw::save(path, model, groups);
  statistic.fill_(NAN);
  EXPECT_THAT(refused_save(), Mentions("`running_var` holds NaN"));
  statistic.fill_(1);
  mask[0] = NAN;
  EXPECT_THAT(refused_save(), Mentions("`mask` holds NaN"));
}

TEST_F(Checkpoint, ANewerVersionIsNeitherLoadedNorReplaced) {
  sw::save(path, model, groups);
  edit_index(R"("format_version": 1)", R"("format_version": 2)");
  const auto mentions_versions = Mentions("format version 2", "up to 1", "newer Shardwise");
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, model, groups); }),
              mentions_versions);
  EXPECT_THAT(refused_save(), mentions_versions);
}

TEST_F(Checkpoint, ASaveRemovesOnlyItsOwnOlderFiles) {
  const std::set<std::string> bystanders = {"notes.txt", "model-00001-of-00002.safetensors",
                                            "model-00000-0123456789abcdef.safetensors",
                                            ".shardwise-save-mine"};
  for (const std::string& name : bystanders) folder.write(name, "mine");
  sw::save(path, model, groups);
  const auto first = files();
  sw::barrier(world());
  edit_index(R"("weight_map": {)", R"("weight_map": {"planted": "notes.txt",)");
  sw::save(path, model, groups);
  std::set<std::string> kept;
  std::ranges::set_intersection(first, files(), std::inserter(kept, kept.end()));
  kept.erase("model.safetensors.index.json");
  EXPECT_EQ(kept, bystanders);
  EXPECT_EQ(files().size(), bystanders.size() + 1 + world().size());  // a file from each rank
}

TEST_F(Checkpoint, SomeoneElsesWeightsAreLeftAlone) {
  folder.write("model.safetensors.index.json", R"({"weight_map": {}})");
  EXPECT_THAT(refused_save(), Mentions("not written by Shardwise"));
  folder.write("model.safetensors.index.json", "{");
  EXPECT_THAT(refused_save(), Mentions("is not replaced", "damaged"));
  folder.write("model.safetensors", "theirs");
  EXPECT_THAT(refused_save(), Mentions("holds a model.safetensors that Shardwise did not write"));
  EXPECT_THAT(files(), testing::ElementsAre("model.safetensors", "model.safetensors.index.json"));
}

TEST_F(Checkpoint, BesideAnIndexASingleFileIsWhatTransformersAndWeRead) {
  const nn::Linear layer(1, 1);
  const auto save_with = [&](const fs::path& to, double bias) {
    layer->bias.detach().fill_(bias);
    sw::save(to, layer, alone);
  };
  folder.edit([&] {
    save_with(path / "newer", 2);
    save_with(path, 1);
    for (const auto& file : fs::directory_iterator(path / "newer")) {
      if (file.path().extension() == ".safetensors") fs::copy(file, path / "model.safetensors");
    }
  });
  sw::load_safetensors(path, layer, groups);
  EXPECT_EQ(layer->bias.item<double>(), 2);
  const Warnings warnings;
  sw::load(path, layer, groups);
  EXPECT_EQ(layer->bias.item<double>(), 1);
  EXPECT_THAT(warnings.text, Mentions("also holds a model.safetensors"));
}

TEST_F(Checkpoint, AFolderThatCannotBeUsedIsAnErrorOnAllRanks) {
  const int other_job = open(path.c_str(), O_RDONLY);
  folder.edit([&] { flock(other_job, LOCK_EX); });
  EXPECT_THAT(refused_save(), Mentions("another job is saving"));
  close(other_job);
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(path, model, groups); }),
              Mentions("holds no checkpoint"));
  folder.write("file", "");
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::save(path / "file/inside", model, groups); }),
              Mentions("file/inside", "Not a directory"));
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::save("", model, groups); }),
              Mentions("name is empty"));
}

class CheckpointPeers : public Checkpoint, public testing::WithParamInterface<std::string> {};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CheckpointPeers);
INSTANTIATE_ON(CheckpointPeers, std::vector<std::string>(world().size() > 1 ? 1 : 0, "world"));

TEST_P(CheckpointPeers, AFolderThatTheRanksDoNotShareIsRefused) {
  const Scratch own;
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::save(own.path(), model, groups); }),
              Mentions("rank 1", "that they share"));
  EXPECT_TRUE(fs::is_empty(own.path()));
  sw::save(own.path(), make(sw::Group()), alone);
  EXPECT_THAT(error_of<sw::CheckpointError>([&] { sw::load(own.path(), model, groups); }),
              Mentions("another checkpoint than rank 0"));
}

TEST_P(CheckpointPeers, SavingOnRankZeroAloneIsAnError) {
  EXPECT_THAT(error_of<sw::MismatchError>([&] {
                world().rank() == 0 ? sw::save(path, model, groups) : sw::barrier(world());
              }),
              Mentions("rank 0: barrier() in save"));
}

TEST_P(CheckpointPeers, StockLoadTakesOnlyThisRanksOwnShard) {
  const auto saved = [](const auto& module) {
    std::stringstream stream;
    torch::save(module, stream);
    return stream.str();
  };
  const auto refusal = [](auto module, const std::string& bytes) {
    return error_of<sw::CheckpointError>([&] { torch::load(module, bytes.data(), bytes.size()); });
  };
  const int size = world().size();
  const auto column = [&](int64_t in) {
    return nn::Sequential(sw::ColumnParallelLinear(in, 2 * size, world()));
  };
  const auto mine = column(3);
  auto again = column(3);
  const std::string bytes = saved(mine);
  torch::load(again, bytes.data(), bytes.size());
  EXPECT_SAME(again->parameters()[0], mine->parameters()[0]);

  const std::string next =
      sw::all_gather_object(bytes, world())[(world().rank() + 1) % size].toStringRef();
  EXPECT_THAT(refusal(column(3), next), Mentions("the file holds part", "sw::load"));
  EXPECT_THAT(refusal(column(4), bytes), Mentions("[2, 3] in the file", "[2, 4] here"));
  EXPECT_THAT(refusal(nn::Sequential(sw::Linear(3, 2)), bytes), Mentions("holds the whole layer"));
  EXPECT_THAT(refusal(sw::Embedding(2 * size, 3, world()), saved(nn::Embedding(2, 3))),
              Mentions("the file holds the whole layer"));
  EXPECT_THAT(refusal(sw::Linear(3, 2), saved(nn::Linear(3, 5))), Mentions("[5, 3] in the file"));
}

}  // namespace
