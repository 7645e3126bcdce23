// The promise, inside one sample: a model with tiles, a split context and experts trains on every
// layout as it does in one process. The layers' own tests compare that with the stock operators.

#include "support/draws.h"
#include "support/shared_folder.h"
#include "support/stress.h"

namespace {

namespace nn = torch::nn;

struct SampleSwitches {
  int64_t batch, height, width, experts, window;
  bool recompute, dropout, ddp, int8, resumes;
};

/// Classifies an image and a sequence. `h` and `w` split the image, `h` the sequence too, and
/// `tensor` the heads. The experts are over `h`.
struct SampleModel : nn::Module {
  SampleModel(const SampleSwitches& use, const sw::ProcessGroupManager& groups)
      : use(use),
        groups(groups),
        drop(register_module("drop", sw::Dropout(use.dropout ? 0.2 : 0))) {
    const sw::Group &h = groups.group("h"), &tensor = groups.tensor();
    const auto options = nn::Conv2dOptions(2, 4, 3).stride({2, 1}).padding(2).bias(false);
    conv = register_module("conv", sw::Conv2d(options, groups.group("tiles")));
    norm = register_module("norm", sw::SyncBatchNorm(4, groups.group("pixels")));
    text = register_module("text", std::make_shared<nn::Module>());
    qkv = text->register_module(
        "qkv", sw::ColumnParallelLinear(
                   sw::ColumnParallelLinearOptions(4, 24).pieces(2).segments({2, 1, 1}), tensor));
    out = text->register_module(
        "out", sw::RowParallelLinear(sw::RowParallelLinearOptions(12, 4).pieces(2), tensor));
    router = text->register_module("router", sw::Linear(4, use.experts));
    up = text->register_module("up", sw::ExpertLinear(use.experts, nn::LinearOptions(4, 5), h));
    down = text->register_module("down", sw::ExpertLinear(use.experts, nn::LinearOptions(5, 4), h));
    head = register_module("head", sw::Linear(4, 3));
    if (use.int8) sw::quantize(*this, {"text.up", "text.down"});
    sw::fully_shard(*this, groups);
    sw::share_weights(text, h);
    to(groups.device(), torch::kDouble);
  }

  sw::Split even(int64_t dim, int64_t length, const char* name) const {
    return {dim, sw::Partition::even(length, groups.group(name).size()), groups.group(name)};
  }

  Tensor image_features(const Tensor& images) {
    const sw::Placement tiles = {even(0, use.batch, "data"), even(2, use.height, "h"),
                                 even(3, use.width, "w")};
    const sw::Placement hidden = conv->output_placement(tiles);
    const Tensor x = drop(norm(conv(sw::local_part(images, tiles), tiles)).tanh(), hidden);
    return sw::global_average_pool(pool(x, hidden), pool->output_placement(hidden));
  }

  /// The mean over the tokens, and the balancing loss.
  std::pair<Tensor, Tensor> text_features(const Tensor& sequences) {
    const sw::Split tokens = sw::context_split(sequences.size(1), 1, groups.group("h"));
    const sw::Placement own = {even(0, use.batch, "data"), tokens};
    const int64_t keys = qkv->local_pieces();
    const auto heads = qkv(sw::local_part(sequences, own))
                           .unflatten(2, {4 * keys, 3})
                           .transpose(1, 2)
                           .split_with_sizes({2 * keys, keys, keys}, 1);
    const Tensor mixed = sw::context_parallel_attention(heads[0], heads[1], heads[2], tokens,
                                                        {.window = use.window});
    const Tensor x = drop(out(mixed.transpose(1, 2).flatten(2)), own);
    const Tensor probabilities = router(x.flatten(0, 1)).softmax(1);
    const auto [weights, choices] = probabilities.topk(2);
    const Tensor y =
        sw::route_to_experts(x.flatten(0, 1), choices, weights, use.experts, tokens.group,
                             [&](const Tensor& rows, const auto& counts) {
                               return down(up(rows, counts).tanh(), counts);
                             });
    return {sw::reduce_from(y.view(x.sizes()).sum(1), tokens.group) / sequences.size(1),
            sw::load_balancing_loss(probabilities, choices, groups.group("tokens"))};
  }

  Tensor loss(int64_t seed) {
    const auto features = [this](const Tensor& images, const Tensor& sequences) {
      const auto [mean, balance] = text_features(sequences);
      return std::pair(image_features(images) + mean, balance);
    };
    const Tensor images = random_tensor({use.batch, 2, use.height, use.width}, seed);
    const Tensor sequences = random_tensor({use.batch, use.height, 4}, seed + 1);
    const auto [x, balance] =
        use.recompute ? sw::recompute(features, images, sequences) : features(images, sequences);
    const Tensor targets = sw::split_to(random_tensor({use.batch, 3}, seed + 2), 0, groups.data());
    return sw::mean((head(x) - targets).square().sum(), x.size(0), groups.data()) + balance;
  }

  SampleSwitches use;
  sw::ProcessGroupManager groups;
  sw::Dropout drop;
  sw::Conv2d conv{nullptr};
  sw::SyncBatchNorm norm{nullptr};
  sw::MaxPool2d pool{nn::MaxPool2dOptions(3).stride(2).padding(1)};
  std::shared_ptr<nn::Module> text;
  sw::ColumnParallelLinear qkv{nullptr};
  sw::RowParallelLinear out{nullptr};
  sw::Linear router{nullptr}, head{nullptr};
  sw::ExpertLinear up{nullptr}, down{nullptr};
};

std::shared_ptr<SampleModel> seeded_sample_model(const SampleSwitches& use,
                                                 const sw::ProcessGroupManager& groups) {
  torch::manual_seed(1);
  return std::make_shared<SampleModel>(use, groups);
}

struct SampleTraining {
  SampleTraining(const SampleSwitches& use, const sw::ProcessGroupManager& groups)
      : groups(groups),
        model(seeded_sample_model(use, groups)),
        // With a large eps, the update still shows a wrong scale of the gradient.
        optimizer(sw::parameters(model), torch::optim::AdamWOptions(0.02).eps(0.1)) {
    sw::sync_parameters(model, groups);
    optimizer.shard_state(model, groups);
    if (use.ddp) ddp.emplace(model, groups);
  }

  /// Returns the loss and the norm.
  Tensor step(int64_t seed) {
    torch::manual_seed(seed);
    optimizer.zero_grad();
    const Tensor loss = model->loss(3 * seed);
    loss.backward();
    if (!ddp) sw::sync_gradients(model, groups);
    const double norm = sw::clip_grad_norm(model, groups, 0.5);
    optimizer.step();
    return values({loss.item<double>(), norm});
  }

  sw::ProcessGroupManager groups;
  std::shared_ptr<SampleModel> model;
  sw::AdamW optimizer;
  std::optional<sw::DistributedDataParallel> ddp;
};

sw::Layout some_sample_layout(Draws& draw) {
  std::array<int, 4> sizes = {1, 1, 1, 1};
  for (int left = world().size(), factor = 2; left > 1; ++factor) {
    for (; left % factor == 0; left /= factor)
      sizes.at(std::max<int64_t>(0, draw.between(-1, 3))) *= factor;
  }
  return test_layout(
      c10::str("{axes: {h: ", sizes[0], ", w: ", sizes[1], "}, tensor: ", sizes[2],
               ", data: ", sizes[3], ", zero: ", draw.between(0, 3),
               ", groups: {tiles: [h, w], pixels: [data, h, w], tokens: [data, h]}}"));
}

TEST(EveryLayout, SplitSamplesTrainToTheOneProcessParameters) {
  Draws draw(world().size());
  const SharedFolder folder;
  const int rounds = is_stress_run() ? 40 : world().size() > 4 ? 3 : 8;
  for (int round = 0; round < rounds; ++round) {
    // Small enough that some ranks get no samples, tiles, tokens, heads or experts.
    const SampleSwitches use{draw.between(1, 4), draw.between(1, 9), draw.between(1, 6),
                             draw.between(2, 5), draw.between(0, 3), draw.coin(),
                             draw.coin(),        draw.coin(),        draw.between(0, 3) == 0,
                             draw.coin()};
    SCOPED_TRACE(c10::str("round ", round));
    const sw::ProcessGroupManager groups(some_sample_layout(draw));
    const auto report =
        sw::verify([&](const auto& over) { return seeded_sample_model(use, over); },
                   [](SampleModel& model, const auto&) { return model.loss(0); }, groups);
    EXPECT_TRUE(report.ok()) << report;

    SampleTraining twin(use, sw::ProcessGroupManager::alone(groups.layout(), groups.device()));
    auto run = std::make_unique<SampleTraining>(use, groups);
    for (int step = 0; step < 4; ++step) {
      EXPECT_CLOSE(run->step(step), twin.step(step));
      if (!use.resumes || step != 1) continue;
      sw::save(folder.path(), run->model, run->optimizer, run->groups);
      run =
          std::make_unique<SampleTraining>(use, sw::ProcessGroupManager(some_sample_layout(draw)));
      sw::load(folder.path(), run->model, run->optimizer, run->groups);
    }
    const auto expected = sw::full_state(twin.model, twin.groups);
    for (const auto& item : sw::full_state(run->model, run->groups))
      EXPECT_CLOSE(*item, expected[item.key()]) << item.key();
    EXPECT_NO_THROW(sw::check_replicas(run->model, run->groups));
  }
}

}  // namespace
