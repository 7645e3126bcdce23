// Calls that are alike in all but who makes them.

#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

class CallScopes : public OnEachGroup {
 protected:
  /// The last rank takes `second` where the others take `first`.
  template <typename Thing, typename Use>
  std::string crossed(const Thing& first, const Thing& second, Use use) {
    std::string message = error_of<sw::MismatchError>([&] { use(is_last ? second : first); });
    EXPECT_NO_THROW(use(first));
    return message;
  }
  template <typename Layer>
  std::string crossed_layers(const std::function<Layer()>& make, const Tensor& input) {
    const Layer first = make();
    const Layer second = make();
    for (Layer layer : {first, second}) layer->to(input.device(), torch::kDouble);
    return crossed(first, second, [&](Layer layer) { layer(input).sum().backward(); });
  }

  const bool is_last = rank == size - 1;
  const sw::ProcessGroupManager groups{test_layout(world().size() == 4 ? "{tensor: 2}" : "{}")};
  const sw::Group& fresh = groups.group(GetParam());  // no layer has been built on it
  const Tensor x = random_tensor({3, 4}, 1).requires_grad_();
};
WITH_PEERS(CallScopes);

TEST_P(CallScopes, LayersOfOneShapeAreToldApart) {
  using Options = sw::RowParallelLinearOptions;
  EXPECT_THAT(
      crossed_layers<sw::RowParallelLinear>(
          [&] { return sw::RowParallelLinear(Options(4, 4).input_is_parallel(false), fresh); }, x),
      Mentions("RowParallelLinear(4, 4) #1", "RowParallelLinear(4, 4) #2"));
  EXPECT_THAT(crossed_layers<sw::ColumnParallelLinear>(
                  [&] { return sw::ColumnParallelLinear(4, 4, fresh); }, x),
              Mentions("(4, 4) #1 > ", "(4, 4) #2 > ", "backward"));
  EXPECT_THAT(crossed_layers<sw::Embedding>([&] { return sw::Embedding(5, 4, fresh); },
                                            x.detach().gt(0).to(torch::kLong)),
              Mentions("Embedding(5, 4) #1", "Embedding(5, 4) #2"));
  EXPECT_THAT(crossed_layers<sw::SyncBatchNorm>([&] { return sw::SyncBatchNorm(4, fresh); }, x),
              Mentions("SyncBatchNorm(4) #1", "SyncBatchNorm(4) #2"));
  using Shared = sw::SharedWeights<nn::Linear>;
  EXPECT_THAT(
      crossed_layers<Shared>(
          [&] { return Shared(nn::Linear(nn::LinearOptions(4, 4).bias(false)), fresh); }, x),
      Mentions("SharedWeights(weight) #1", "SharedWeights(weight) #2"));
}

TEST_P(CallScopes, SyncingNamesThemWhateverElseARankHasBuilt) {
  if (is_last) std::ignore = sw::ColumnParallelLinear(4, 4, fresh);
  nn::Module model;
  const auto up = model.register_module("up", sw::ColumnParallelLinear(4, 4, fresh));
  const auto gate = model.register_module("gate", sw::ColumnParallelLinear(4, 4, fresh));
  const Tensor scale = model.register_parameter("scale", torch::ones({4}));
  const Tensor shift = model.register_parameter("shift", torch::ones({4}));
  model.to(groups.device(), torch::kDouble);
  sw::sync_parameters(model, groups);
  EXPECT_THAT(crossed(up, gate, [&](const auto& layer) { layer->forward(x).sum().backward(); }),
              Mentions("(4, 4) `up`", "(4, 4) `gate`"));
  EXPECT_THAT(
      crossed(scale, shift, [&](const Tensor& one) { sw::copy_to(one, fresh).sum().backward(); }),
      Mentions("copy_to > `scale`", "copy_to > `shift`"));
}

TEST_P(CallScopes, TheBucketsOfTwoLikeModelsAreToldApart) {
  const sw::ProcessGroupManager copies(test_layout());
  const auto make = [&] {
    nn::Linear model(4, 4);
    model->to(copies.device(), torch::kDouble);
    sw::sync_parameters(model, copies);
    model(x).sum().backward();
    return model;
  };
  const nn::Linear first = make();
  const nn::Linear second = make();
  EXPECT_THAT(error_of<sw::MismatchError>(
                  [&] { sw::sync_gradients(copies.world().rank() == 0 ? first : second, copies); }),
              Mentions("the bucket of `weight`"));
}

TEST_P(CallScopes, AMismatchKeepsItsTypeAcrossNestedBackwardPasses) {
  const auto sum = [&](const Tensor& input) {
    return sw::copy_to(input.narrow(0, 0, is_last ? 1 : 2), fresh).sum();
  };
  EXPECT_THROW(sum(x).backward(), sw::MismatchError);
  EXPECT_THROW(sw::recompute(sum, x).backward(), sw::MismatchError);
}

}  // namespace
