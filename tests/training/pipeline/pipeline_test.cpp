// Tiny models whose right results can be worked out by hand. Each rank is a stage.

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <fstream>

#include "support/process.h"
#include "training/pipeline/staged_model.h"

namespace {

using Forward = decltype(sw::PipelineLayer::forward);

class PipelineRuns : public testing::TestWithParam<std::string> {
 protected:
  Tensor parameter(const std::string& name, double value) {
    return model.register_parameter(name, torch::full({}, value, doubles()));
  }
  /// `first`, two layers that pass their inputs on, and `last`.
  sw::Pipeline around_identities(sw::PipelineLayer first, sw::PipelineLayer last) const {
    const sw::PipelineLayer identity{{},
                                     [](const Tensors& in, const sw::MicroBatch&) { return in; }};
    return {model, {std::move(first), identity, identity, std::move(last)}, groups};
  }
  Tensor gradient(const std::string& name) const { return sw::full_gradients(model, groups)[name]; }
  bool is_last() const { return groups.pipeline().rank() + 1 == groups.pipeline().size(); }

  static Forward times(const Tensor& factor) {
    return [factor](const Tensors&, const sw::MicroBatch& batch) {
      return Tensors{batch.tensors[0] * factor};
    };
  }
  static Tensors sum(const Tensors& in, const sw::MicroBatch&) { return {in[0].sum()}; }

  const sw::ProcessGroupManager groups = all_stages(GetParam());
  torch::nn::Module model;
};
INSTANTIATE_TEST_SUITE_P(Pipeline, PipelineRuns, testing::Values("1f1b", "zero_bubble"));

TEST_P(PipelineRuns, EachMicroBatchKeepsItsOwnShapeAndDtype) {
  const auto pipeline = around_identities(
      {{}, [](const Tensors&, const sw::MicroBatch& batch) { return batch.tensors; }},
      {{}, [](const Tensors& in, const sw::MicroBatch&) { return in; }});
  const Tensors rows = torch::arange(1, 9, doubles()).split(3);
  const auto outputs =
      pipeline.forward({{{rows[0]}}, {{rows[1], Tensor(), rows[0].gt(1)}}, {{rows[2]}}, {}});
  ASSERT_EQ(outputs.size(), is_last() ? 4 : 0);
  if (!is_last()) return;
  EXPECT_SAME(torch::cat({outputs[0][0], outputs[1][0], outputs[2][0]}),
              torch::arange(1, 9, doubles()));
  EXPECT_FALSE(outputs[1][1].defined());
  EXPECT_SAME(outputs[1][2], rows[0].gt(1));
  EXPECT_TRUE(outputs[3].empty());
}

TEST_P(PipelineRuns, TheLossIsTheMeanOverTokensAndNotOverMicroBatches) {
  const auto pipeline = around_identities({{"w"}, times(parameter("w", 1))}, {{}, sum});
  EXPECT_CLOSE(pipeline.forward_backward({{{values({2, 2, 2})}}, {{values({6})}}}, {4}), values(3));
  EXPECT_CLOSE(gradient("w"), values(3));
}

TEST_P(PipelineRuns, ATiedWeightGetsTheSumAndCountsOnceInTheNorm) {
  const Tensor tied = parameter("tied", 1);
  const Tensor other = parameter("other", 1);
  const auto last = [&](const Tensors& in, const sw::MicroBatch&) {
    return Tensors{in[0] + 2 * tied + 4 * other};
  };
  const auto pipeline = around_identities({{"tied"}, times(tied)}, {{"tied", "other"}, last});
  for (const int calls : {1, 2}) {
    pipeline.forward_backward({{{values(1)}}}, {1});
    if (is_last() || groups.pipeline().rank() == 0) {
      EXPECT_CLOSE(tied.grad(), values(3 * calls));
    }
    EXPECT_NEAR(sw::clip_grad_norm(model, groups, 100), 5 * calls, 1e-12);
  }
}

TEST_P(PipelineRuns, OutputsMeetTheirOwnLabels) {
  const auto error = [](const Tensors& in, const sw::MicroBatch& batch) {
    return Tensors{(in[0] - batch.tensors[0]).square()};
  };
  const auto pipeline = around_identities({{"w"}, times(parameter("w", 1))}, {{}, error});
  EXPECT_SAME(pipeline.forward_backward({{{values(1)}}, {{values(2)}}, {{values(3)}}}, {3}),
              values(0));
}

TEST_P(PipelineRuns, AnInputMayChangeInPlaceAndAnUnusedOneGivesNoGradient) {
  const Tensor used = parameter("used", 2);
  const Tensor unused = parameter("unused", 1);
  const auto first = [&](const Tensors&, const sw::MicroBatch& batch) {
    return Tensors{batch.tensors[0] * used, unused * 2, used};
  };
  const auto last = [](const Tensors& in, const sw::MicroBatch&) {
    return Tensors{in[0].relu_().sum() + in[2]};
  };
  const auto pipeline = around_identities({{"used", "unused"}, first}, {{}, last});
  EXPECT_CLOSE(pipeline.forward_backward({{{values({-1, 3})}}}, {1}), values(8));
  EXPECT_THAT(sw::full_gradients(model, groups).keys(), testing::ElementsAre("used"));
  EXPECT_CLOSE(gradient("used"), values(4));
}

TEST_P(PipelineRuns, AStageKeepsOnlyTheActivationsThatItsScheduleNeeds) {
  const int stages = groups.pipeline().size();
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> saved;
  int64_t most = 0;
  std::vector<sw::PipelineLayer> layers;
  for (int i = 0; i < stages; ++i) {
    auto linear = model.register_module(c10::str(i), sw::Linear(2, 2));
    const auto forward = [&, linear, i](const Tensors& in, const sw::MicroBatch& batch) {
      const Tensor x = (i == 0 ? batch.tensors[0] : in[0]) * 2;
      saved.push_back(x.storage().getWeakStorageImpl());
      most = std::max(most,
                      std::ranges::count_if(saved, [](const auto& one) { return !one.expired(); }));
      const Tensor y = linear->forward(x);
      return Tensors{i + 1 == stages ? y.sum() : y};
    };
    layers.push_back({{c10::str(i)}, forward});
  }
  model.to(groups.device(), torch::kDouble);
  sw::Pipeline(model, layers, groups)
      .forward_backward(std::vector<sw::MicroBatch>(9, {{random_tensor({3, 2}, 1)}}), {1});
  EXPECT_EQ(most, GetParam() == "1f1b" ? stages - groups.pipeline().rank() : stages);
  EXPECT_TRUE(std::ranges::all_of(saved, [](const auto& one) { return one.expired(); }));
}

TEST_P(PipelineRuns, HooksAndInnerDerivativesSeeWeightGradientsAsWithoutAPipeline) {
  const auto make = [](torch::nn::Module& owner) {
    torch::manual_seed(1);
    sw::Embedding table = owner.register_module(
        "table", sw::Embedding(torch::nn::EmbeddingOptions(7, 6).padding_idx(2)));
    sw::Linear hooked = owner.register_module("hooked", sw::Linear(6, 6));
    sw::Linear head = owner.register_module("head", sw::Linear(6, 7));
    owner.to(doubles().device(), torch::kDouble);
    hooked->weight.register_hook([](const Tensor& gradient) { return gradient * 3; });
    const Forward first = [=](const Tensors&, const sw::MicroBatch& batch) mutable {
      return Tensors{table(batch.tensors[0])};
    };
    const Forward last = [=](const Tensors& in, const sw::MicroBatch& batch) mutable {
      const Tensor x = hooked(in[0]).slice(0, 0, 1);
      const auto summed = torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum);
      const Tensor loss =
          head->cross_entropy(x, batch.tensors[1].slice(0, 0, 1), summed) + head(x).square().sum();
      const Tensor slope =
          torch::autograd::grad({loss}, {head->weight}, {}, /*retain_graph=*/true)[0];
      return Tensors{loss * slope.norm()};
    };
    return std::vector<sw::PipelineLayer>{{{"table"}, first}, {{"hooked", "head"}, last}};
  };
  torch::nn::Module twin;
  const StagedStep step(6, 7, 1);
  const Tensor expected = step.run_plainly(make(twin));
  const auto layers = make(model);
  EXPECT_CLOSE(around_identities(layers[0], layers[1]).forward_backward(step.whole, step.count),
               expected);
  for (const auto& item : twin.named_parameters())
    EXPECT_CLOSE(gradient(item.key()), item->grad()) << item.key();
}

TEST_P(PipelineRuns, SixteenBitStepsAreThoseOfOneStageAndCloseToFloat64) {
  const StagedStep step(3, 7, 1);
  const auto gradients = [&](const sw::ProcessGroupManager& over, const std::string& way) {
    torch::manual_seed(1);
    StagedModel staged({.width = 64, .hidden = 96}, &over);
    const sw::Pipeline pipeline(staged, staged.layers(), over);
    staged.to(torch::kBFloat16);  // so that all ways start from the same values
    staged.to(over.device(), way == "float64"    ? torch::kDouble
                             : way == "autocast" ? torch::kFloat
                                                 : torch::kBFloat16);
    if (way == "float32 gradients") sw::use_float32_gradients(staged);
    const c10::DeviceType device = over.device().type();
    at::autocast::set_autocast_dtype(device, torch::kBFloat16);
    at::autocast::set_autocast_enabled(device, way == "autocast");
    pipeline.forward_backward(step.whole, step.count);
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::clear_cache();
    return sw::full_gradients(staged, over);
  };
  const auto alone = sw::ProcessGroupManager::alone({}, groups.device());
  const auto exact = gradients(alone, "float64");
  for (const std::string way : {"bfloat16", "float32 gradients", "autocast"}) {
    const auto found = gradients(groups, way);
    const auto on_one_stage = gradients(alone, way);
    for (const std::string name : {"up0.weight", "down2.weight", "norm1.bias"}) {
      EXPECT_SAME(found[name], on_one_stage[name]) << way << " " << name;
      EXPECT_EQ(found[name].scalar_type(), way == "bfloat16" ? torch::kBFloat16 : torch::kFloat);
    }
    for (const std::string name : {"up0.weight", "tokens.weight"}) {
      EXPECT_LT(((found[name] - exact[name]).norm() / exact[name].norm()).item<double>(), 0.05)
          << way;
    }
  }
}

TEST_P(PipelineRuns, RandomNumbersAreThoseOfOneStageAndNeverRepeat) {
  const sw::PipelineLayer draws{{}, [](Tensors in, const sw::MicroBatch&) {
                                  in.push_back(torch::rand({}, doubles()));
                                  return in;
                                }};
  const auto two_steps = [&](const sw::ProcessGroupManager& over) {
    torch::manual_seed(5);
    const sw::Pipeline pipeline(model, std::vector(4, draws), over);
    Tensors all;
    for (int step = 0; step < 2; ++step) {
      for (const Tensors& outputs : pipeline.forward({{}, {}}))
        all.push_back(torch::stack(outputs));
    }
    all.push_back(torch::rand({1}, doubles()));
    return torch::cat(all).cpu();
  };
  const Tensor expected = two_steps(sw::ProcessGroupManager::alone({}, groups.device()));
  EXPECT_EQ(std::get<0>(at::_unique(expected)).numel(), 17);
  EXPECT_SAME(two_steps(groups), is_last() ? expected : expected.slice(0, -1));
}

TEST_P(PipelineRuns, ATraceShowsEachMicroBatchsPassesAndWaits) {
  namespace profiler = torch::autograd::profiler;
  StagedModel staged({}, &groups);
  const sw::Pipeline pipeline(staged, staged.layers(), groups);
  staged.to(groups.device());
  const StagedStep step(2, staged.options.vocabulary, 1);
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  profiler::prepareProfiler(config, {profiler::ActivityType::CPU});
  profiler::enableProfiler(config, {profiler::ActivityType::CPU});
  pipeline.forward_backward(step.whole, step.count);
  const Scratch folder;
  profiler::disableProfiler()->save(folder.path() / "trace.json");

  std::stringstream trace;
  trace << std::ifstream(folder.path() / "trace.json").rdbuf();
  const int stage = groups.pipeline().rank();
  const auto has = [&](const char* name) {
    return trace.str().find(c10::str("shardwise::", name, " [stage ", stage, ", micro-batch 1]")) !=
           std::string::npos;
  };
  EXPECT_TRUE(has("forward") && has("backward"));
  EXPECT_EQ(has("wait_for_activations"), stage > 0);
  EXPECT_EQ(has("wait_for_gradients"), !is_last());
  const bool has_linear = stage > 0 || pipeline.layers_by_stage()[0] > 1;
  EXPECT_EQ(has("weight_gradients"), GetParam() == "zero_bubble" && has_linear);
}

}  // namespace
