// Each mistake is an error that names it, on every stage, and nothing hangs.

#include "support/warnings.h"
#include "training/pipeline/staged_model.h"

namespace {

class PipelineMistakes : public testing::TestWithParam<std::string> {
 protected:
  PipelineMistakes() { model.to(groups.device()); }

  std::string refusal() const {
    return error_of<sw::ConfigError>([&] { const sw::Pipeline pipeline(model, layers, groups); });
  }
  /// The stages that are not at fault may learn of it only in their next call.
  std::string failure() const {
    return error_of<std::exception>([&] {
      sw::Pipeline(model, layers, groups).forward_backward(batches, count);
      sw::barrier(groups.world());
    });
  }
  /// Runs `extra` before a layer.
  void precede(int index, const std::function<void()>& extra) {
    layers[index].forward = [extra, forward = layers[index].forward](const auto&... arguments) {
      extra();
      return forward(arguments...);
    };
  }

  const sw::ProcessGroupManager groups = all_stages(GetParam());
  const bool is_last = groups.pipeline().rank() + 1 == groups.pipeline().size();
  StagedModel model{{}, &groups};
  std::vector<sw::PipelineLayer> layers = model.layers();
  const StagedStep step{3, 7, 1};
  std::vector<sw::MicroBatch> batches = step.whole;
  sw::StepCount count = step.count;
};
INSTANTIATE_TEST_SUITE_P(Pipeline, PipelineMistakes, testing::Values("zero_bubble"));

class StageMistakes : public PipelineMistakes {};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(StageMistakes);
INSTANTIATE_TEST_SUITE_P(Pipeline, StageMistakes,
                         testing::ValuesIn(std::vector<std::string>(world().size() > 1 ? 1 : 0,
                                                                    "1f1b")));

TEST_P(PipelineMistakes, LayersThatDoNotFitTheModelChangeNothing) {
  layers[1].modules = {"norm0", "up0.weight", "down0"};
  EXPECT_THAT(refusal(), Mentions("no layer names `up0.bias`"));
  layers[1].modules = {"up"};
  EXPECT_THAT(refusal(), Mentions("layer 1 names `up`", "no module"));
  layers[1].forward = nullptr;
  EXPECT_THAT(refusal(), Mentions("layer 1 has no `forward`"));
  layers[2].cost = NAN;
  EXPECT_THAT(refusal(), Mentions("`cost`"));
  layers.clear();
  EXPECT_THAT(refusal(), Mentions("0 layers"));
  for (const Tensor& parameter : model.parameters()) EXPECT_GT(parameter.numel(), 0);
}

TEST_P(PipelineMistakes, ALayersExceptionReachesEveryStage) {
  int calls = 0;
  precede(2, [&] {
    if (++calls == 2) throw std::domain_error("planted");
  });
  const Warnings warnings;
  EXPECT_THAT(failure(), Mentions("planted"));
  if (calls > 0) {
    EXPECT_THAT(warnings.text, Mentions("layer 2 (`norm1`", "threw: planted"));
  }
}

TEST_P(PipelineMistakes, LibTorchsErrorsNameTheLayer) {
  bool has_run = false;
  precede(2, [&] {
    has_run = true;
    torch::ones(2).view({3});
  });
  const std::string text = failure();
  EXPECT_THAT(text, Mentions("shape '[3]'", has_run ? "layer 2 (`norm1`" : "threw in stage"));
}

TEST_P(PipelineMistakes, AnExceptionInBackwardReachesEveryStage) {
  model.named_parameters()["norm1.bias"].register_hook(
      [](const Tensor&) { throw std::domain_error("planted"); });
  EXPECT_THAT(failure(), Mentions("planted"));
}

TEST_P(PipelineMistakes, AnInputThatChangesBeforeItsWeightGradient) {
  const Tensor kept = torch::ones({6}, groups.device());
  const auto forward = layers[3].forward;
  layers[3].forward = [&](Tensors in, const sw::MicroBatch& batch) {
    in[0].register_hook(
        [&](const Tensor&) { kept.add_(1); });  // which runs after the next line's backward
    in[0] = in[0] + model.ups[2](kept).sum();
    return forward(in, batch);
  };
  batches.resize(1);
  EXPECT_THAT(failure(), Mentions("changed in place before zero_bubble"));
}

TEST_P(PipelineMistakes, TheLastLayerMustGiveOneNumber) {
  layers.back().forward = [](const Tensors& in, const sw::MicroBatch&) { return Tensors{in[0]}; };
  EXPECT_THAT(failure(), Mentions("the last layer returned the shape", "sum of the losses"));
}

TEST_P(PipelineMistakes, ThereMustBeMicroBatches) {
  if (is_last) batches.clear();
  EXPECT_THAT(failure(), Mentions("no micro-batches"));
}

TEST_P(PipelineMistakes, AMicroBatchCannotNeedAGradient) {
  batches[1].tensors.push_back(values(1).requires_grad_());
  EXPECT_THAT(failure(), Mentions("micro-batch 1 needs a gradient"));
}

TEST_P(StageMistakes, MoreStagesThanLayers) {
  layers.resize(1);
  EXPECT_THAT(refusal(), Mentions("has only 1 layer;", "fewer stages"));
}

TEST_P(StageMistakes, DifferentNumbersOfMicroBatches) {
  if (is_last) batches.pop_back();
  EXPECT_THAT(failure(), Mentions("different numbers of micro-batches (3 and 2)"));
}

TEST_P(StageMistakes, DifferentCounts) {
  if (is_last) ++count.count;
  EXPECT_THAT(failure(), Mentions("different step counts"));
}

TEST_P(StageMistakes, OneStageEvaluatesWhileTheOthersTrain) {
  const sw::Pipeline pipeline(model, layers, groups);
  EXPECT_THAT(error_of<sw::Error>([&] {
                is_last ? void(pipeline.forward(batches))
                        : void(pipeline.forward_backward(batches, count));
              }),
              Mentions("stage 0 called forward_backward", "called forward;"));
}

// On NCCL, the failure aborts the kernels of calls that have already returned.
TEST_P(StageMistakes, AnAbortedCallNamesTheCause) {
  auto earlier = sw::all_reduce_async(values(1), groups.world());
  sw::barrier(groups.world());
  precede(2, [] { throw std::domain_error("planted"); });
  const Warnings quiet;
  EXPECT_THAT(failure(), Mentions("planted"));
  if (groups.world().backend() == "nccl") {
    EXPECT_THAT(error_of<sw::PeerError>([&] { earlier.wait(); }), Mentions("not valid", "planted"));
  }
}

TEST_P(StageMistakes, DifferentSamples) {
  for (sw::MicroBatch& batch : batches) batch.tensors.push_back(torch::full({2}, is_last));
  EXPECT_THAT(failure(), Mentions("different micro-batches", "groups.data()"));
}

TEST_P(StageMistakes, DifferentLayers) {
  if (is_last) layers.back().modules.emplace_back("offset");
  EXPECT_THAT(failure(), Mentions("different models or layers"));
}

TEST_P(StageMistakes, ALayerThatCallsAnotherStagesModule) {
  precede(0, [&] { model.ups[2](torch::ones({6}, groups.device())); });
  EXPECT_THAT(failure(), Mentions("this is stage 0", "lists it in `modules`"));
}

TEST_P(StageMistakes, ALayerThatReadsAnotherStagesParameter) {
  const auto forward = layers[0].forward;
  layers[0].forward = [&](const Tensors& in, const sw::MicroBatch& batch) {
    Tensors out = forward(in, batch);
    out[0] = out[0] + model.named_parameters()["up2.bias"].sum();
    return out;
  };
  EXPECT_THAT(failure(), Mentions("stage 0 has used `up2.bias`"));
}

TEST_P(StageMistakes, ALayerThatChangesABufferOfTwoStages) {
  layers.back().modules.emplace_back("offset");
  precede(4, [&] { model.offset.add_(1); });
  EXPECT_THAT(failure(), Mentions("has changed `offset`", "copies"));
}

TEST_P(StageMistakes, AParameterThatIsAddedLater) {
  const sw::Pipeline pipeline(model, layers, groups);
  model.register_parameter("late", torch::ones(1));
  EXPECT_THAT(error_of<sw::Error>([&] { pipeline.forward(batches); }),
              Mentions("`late`", "no stage"));
}

TEST_P(StageMistakes, CallsThatMustComeBeforeThePipeline) {
  const sw::Pipeline pipeline(model, layers, groups);
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::parallelize(model, {}, groups); }),
              Mentions("make the Pipeline after parallelize"));
  layers.back().modules.emplace_back("offset");
  EXPECT_THAT(refusal(), Mentions("an earlier Pipeline has put `offset` on stage 0"));
}

TEST_P(StageMistakes, ATensorThatIsSplitOverTheStages) {
  model.register_module("across", sw::ColumnParallelLinear(4, 4, groups.model()));
  layers[0].modules.emplace_back("across");
  EXPECT_THAT(refusal(), Mentions("`across.weight`", "spans the stages"));
}

TEST_P(StageMistakes, StagesThatTheProgramDoesNotUse) {
  const Warnings warnings;
  sw::sync_gradients(model, groups);
  EXPECT_THAT(warnings.text, Mentions("no sw::Pipeline"));
}

TEST_P(StageMistakes, DistributedDataParallel) {
  const sw::ProcessGroupManager copies(test_layout());
  const sw::DistributedDataParallel ddp(model, copies);
  EXPECT_THAT(error_of<sw::ConfigError>(
                  [&] { sw::Pipeline(model, layers, copies).forward_backward(batches, count); }),
              Mentions("DistributedDataParallel", "sync_gradients"));
}

}  // namespace
