// The promise: every layout trains to the parameters of a stock one-process model.

#include <random>

#include "support/ranks.h"

#include "support/stress.h"

namespace {

namespace nn = torch::nn;

struct Sizes {
  int64_t vocabulary, width, hidden, length, batch;
};

/// The features that a run uses. Each is drawn at random, except `ddp` and `zero`, which take all
/// their values.
/// A draw of `kernels` adds a run, so every layout also meets float64's tolerance.
struct Switches {
  bool ddp, initialize, dropout, recompute, same_graph;
  bool int8;     // for the two Linear layers
  bool kernels;  // float32, at widths that reach the CPU kernels; otherwise float64
  bool lora;     // on the two Linear layers
  int64_t zero;  // from 1, the optimizer is AdamW; otherwise SGD with momentum
};

/// Stock modules only, except for the dropout, whose mask is our own.
struct Twin : nn::Module {
  Twin(const Sizes& n, const Switches& use) : drop(use.dropout ? 0.25 : 0) {
    tokens = register_module("tokens", nn::Embedding(n.vocabulary, n.width));
    position = register_parameter("position", torch::randn({n.length, n.hidden}));
    norm = register_module("norm", nn::LayerNorm(std::vector{n.width}));
    up = register_module("up", nn::Linear(n.width, n.hidden));
    down = register_module("down", nn::Linear(n.hidden, n.width));
    statistics = register_module("statistics", nn::BatchNorm1d(n.width));
    scale = register_parameter("scale", torch::ones({}));
  }

  /// The sum of the losses of the tokens whose target is not -100.
  Tensor loss_sum(const Tensor& ids, const Tensor& targets) {
    Tensor x = tokens(ids);
    const auto apply = [](nn::Linear& layer, const Tensor& input) {
      const auto own = layer->named_parameters();
      if (!own.contains("lora_a")) return layer(input);
      return layer(input) + 1.5 * torch::linear(torch::linear(input, own["lora_a"]), own["lora_b"]);
    };
    x = x + drop(apply(down, torch::gelu(apply(up, norm(x)) + position, "tanh")));
    x = statistics(x.transpose(1, 2)).transpose(1, 2);
    const Tensor logits = torch::linear(x * scale, tokens->weight);
    return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {},
                                     at::Reduction::Sum);
  }

  sw::Dropout drop;
  nn::Embedding tokens{nullptr};
  nn::LayerNorm norm{nullptr};
  nn::Linear up{nullptr}, down{nullptr};
  nn::BatchNorm1d statistics{nullptr};
  Tensor position, scale;
};

/// The batch is split over data, the sequence over h, and the hidden layer over tensor.
struct Parallel : nn::Module, sw::Sharded {
  Parallel(const Sizes& n, const Switches& use, const sw::ProcessGroupManager& groups)
      : recomputes(use.recompute),
        h(groups.group("h")),
        samples{{0, sw::Partition::even(n.batch, groups.data().size()), groups.data()},
                {1, sw::Partition::even(n.length, h.size()), h}},
        tiles{{0, sw::Partition::even(n.length, h.size()), h},
              {1, sw::Partition::even(n.hidden, groups.tensor().size()), groups.tensor()}} {
    drop = register_module("drop", sw::Dropout(use.dropout ? 0.25 : 0));
    tokens = share("tokens", nn::Embedding(n.vocabulary, n.width));
    position =
        register_parameter("position", sw::local_part(torch::randn({n.length, n.hidden}), tiles));
    norm = share("norm", nn::LayerNorm(std::vector{n.width}));
    up = share("up", sw::ColumnParallelLinear(n.width, n.hidden, groups.tensor()));
    down = share("down", sw::RowParallelLinear(n.hidden, n.width, groups.tensor()));
    statistics = register_module("statistics", sw::SyncBatchNorm(n.width, groups.group("batch")));
    scale = register_parameter("scale", torch::ones({}));
  }

  template <typename Holder>
  sw::SharedWeights<Holder> share(const std::string& name, const Holder& module) {
    return register_module(name, sw::SharedWeights<Holder>(module, h));
  }

  std::map<std::string, sw::Placement> placements() const override { return {{"position", tiles}}; }

  Tensor loss_sum(const Tensor& ids, const Tensor& targets) {
    const auto block = [this](const Tensor& x) {
      const Tensor y = x + drop(down(sw::gelu_tanh(up(norm(x)) + position)));
      return statistics(y.transpose(1, 2)).transpose(1, 2);
    };
    const sw::DropoutScope scope(samples);
    const Tensor x = recomputes ? sw::recompute(block, tokens(ids)) : block(tokens(ids));
    const Tensor logits = torch::linear(x * sw::copy_to(scale, h), tokens->weight);
    return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {},
                                     at::Reduction::Sum);
  }

  bool recomputes;
  sw::Group h;
  sw::Placement samples, tiles;
  sw::Dropout drop{nullptr};
  sw::SharedWeights<nn::Embedding> tokens{nullptr};
  sw::SharedWeights<nn::LayerNorm> norm{nullptr};
  sw::SharedWeights<sw::ColumnParallelLinear> up{nullptr};
  sw::SharedWeights<sw::RowParallelLinear> down{nullptr};
  sw::SyncBatchNorm statistics{nullptr};
  Tensor position, scale;
};

/// Ten steps with clipping and two micro-batches, side by side with the twin.
void train_both(const sw::ProcessGroupManager& groups, const Sizes& n, const Switches& use) {
  torch::manual_seed(1);
  Twin twin(n, use);
  torch::manual_seed(1);
  Parallel model(n, use, groups);
  if (use.initialize) {
    const auto fill = [](const std::string&, const Tensor& whole) {
      if (whole.dim() == 2) nn::init::xavier_normal_(whole);
    };
    torch::manual_seed(2);
    for (const auto& item : twin.named_parameters()) fill(item.key(), *item);
    torch::manual_seed(2);
    sw::initialize(model, fill);
  }
  if (use.int8) {
    sw::quantize(model, {"up", "down"});
    for (const Tensor& weight : {twin.up->weight, twin.down->weight}) {
      const Tensor scales = weight.detach().abs().amax(1, true) / 127;
      const Tensor codes = (weight.detach() / scales).round().to(torch::kDouble);
      weight.set_requires_grad(false).set_data(codes * scales.to(torch::kDouble));
    }
  }
  sw::fully_shard(model, groups);
  if (use.lora) {
    torch::manual_seed(3);
    sw::add_lora(model, {{"up", 2, 3}, {"down", 2, 3}});
    torch::manual_seed(3);
    for (const Tensor& parameter : twin.parameters()) parameter.set_requires_grad(false);
    for (nn::Linear layer : {twin.up, twin.down}) {
      layer->register_parameter(
          "lora_a",
          nn::init::kaiming_uniform_(torch::empty({2, layer->weight.size(1)}), std::sqrt(5)));
      layer->register_parameter("lora_b", torch::zeros({layer->weight.size(0), 2}));
    }
  }
  twin.to(groups.device(), torch::kDouble);
  model.to(groups.device(), use.kernels ? torch::kFloat : torch::kDouble);
  const auto is_right = [&](const Tensor& ours, const Tensor& exact) {
    if (!use.kernels || !ours.is_floating_point()) return is_close(ours, exact);
    return is_close(ours.to(torch::kDouble), exact, 2e-5 * (1 + exact.abs().max().item<double>()));
  };
  sw::sync_parameters(model, groups);
  std::optional<sw::DistributedDataParallel> ddp;
  if (use.ddp) {
    ddp.emplace(model, groups,
                sw::DistributedDataParallelOptions().bucket_bytes(200).same_graph(use.same_graph));
  }
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.5);
  torch::optim::SGD twin_sgd(twin.parameters(), options);
  torch::optim::SGD sgd(sw::parameters(model), options);
  // With a large eps, the update still shows a wrong scale of the gradient.
  const auto adam_options = torch::optim::AdamWOptions(0.02).eps(0.1);
  torch::optim::AdamW twin_adam(twin.parameters(), adam_options);
  sw::AdamW adam(sw::parameters(model), adam_options);
  adam.shard_state(model, groups);
  using Optimizer = torch::optim::Optimizer;
  Optimizer& twin_optimizer = use.zero > 0 ? static_cast<Optimizer&>(twin_adam) : twin_sgd;
  Optimizer& optimizer = use.zero > 0 ? static_cast<Optimizer&>(adam) : sgd;
  const auto mine = [&](const Tensor& x) {
    return sw::split_to(sw::split_to(x, 0, groups.data()), 1, groups.group("h"));
  };

  for (int step = 0; step < 10; ++step) {
    const Tensor ids = torch::randint(n.vocabulary, {2, n.batch, n.length}).to(groups.device());
    Tensor targets = torch::randint(n.vocabulary, ids.sizes());
    targets.masked_fill_(torch::rand(ids.sizes()) < 0.3, -100).view(-1)[0] = 0;
    const auto count = targets.ne(-100).sum().item<int64_t>();
    targets = targets.to(groups.device());
    twin_optimizer.zero_grad();
    optimizer.zero_grad();
    for (int micro = 0; micro < 2; ++micro) {
      torch::manual_seed(2 * step + micro);
      const Tensor expected = twin.loss_sum(ids[micro], targets[micro]) / count;
      expected.backward();
      torch::manual_seed(2 * step + micro);
      std::optional<sw::DistributedDataParallel::NoSync> guard;
      if (ddp && micro == 0) guard.emplace(ddp->no_sync());
      const Tensor loss = sw::mean(model.loss_sum(mine(ids[micro]), mine(targets[micro])),
                                   sw::StepCount{count}, groups.group("batch"));
      loss.backward();
      EXPECT_TRUE(is_right(loss, expected));
    }
    if (!ddp) sw::sync_gradients(model, groups);
    const double expected_norm = nn::utils::clip_grad_norm_(twin.parameters(), 1e300);
    const double scale = std::min(1.0, 0.5 / (expected_norm + 1e-6));
    for (const Tensor& parameter : twin.parameters()) {
      if (parameter.requires_grad()) parameter.grad().mul_(scale);
    }
    EXPECT_NEAR(sw::clip_grad_norm(model, groups, 0.5), expected_norm,
                use.kernels ? 2e-5 * expected_norm : 1e-10);
    twin_optimizer.step();
    optimizer.step();
  }

  auto state = sw::full_state(model, groups);
  for (const std::string name : {"up.weight", "down.weight"}) {
    if (use.int8)
      state[name] = state[name] * state[name + "_scale"].to(state["scale"].dtype()).unsqueeze(1);
  }
  for (const auto& item : twin.named_parameters())
    EXPECT_TRUE(is_right(state[item.key()], *item)) << item.key();
  for (const auto& item : twin.named_buffers())
    EXPECT_TRUE(is_right(state[item.key()], *item)) << item.key();
  EXPECT_NO_THROW(sw::check_replicas(model, groups));
}

TEST(EveryLayout, TrainsToTheOneProcessParameters) {
  std::mt19937 random(world().size());
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random() % (most - least + 1));
  };
  const int ranks = world().size();
  for (int data = 1; data <= ranks; ++data) {
    for (int tensor = 1; tensor <= ranks; ++tensor) {
      if (ranks % (data * tensor) != 0) continue;
      // Except on shm, a group of many ranks on a few cores is slow, so ./run stress takes those.
      const int widest = std::max({data, tensor, ranks / (data * tensor)});
      const bool is_slow = ranks > 4 && widest > 3 && world().backend() != "shm";
      const int64_t first_with_ddp = between(0, 1);
      for (int64_t run = 0; run < (data > 1 ? 4 : 2); ++run) {
        const bool ddp = (run + first_with_ddp) % 2 == 0;
        const int64_t zero = data > 1 ? run : 0;
        const std::string yaml = c10::str("{data: ", data, ", tensor: ", tensor, ", zero: ", zero,
                                          ", axes: {h: auto}, groups: {batch: [data, h]}}");
        Switches use{ddp,
                     between(0, 1) == 1,
                     between(0, 1) == 1,
                     between(0, 1) == 1,
                     between(0, 1) == 1,
                     between(0, 3) == 0,
                     between(0, 2) == 0,
                     between(0, 2) == 0,
                     zero};
        // Small enough that some ranks get no samples, tokens or hidden units.
        Sizes n{between(3, 11), between(3, 6), between(1, 13), between(3, 9), between(2, 9)};
        if (zero == 1) n.hidden += 5500;  // stage 1 leaves small parameters alone
        SCOPED_TRACE(c10::str(yaml, " ddp ", ddp, " lora ", use.lora, " initialize ",
                              use.initialize, " dropout ", use.dropout, " recompute ",
                              use.recompute, " same_graph ", use.same_graph, " int8 ", use.int8,
                              " hidden ", n.hidden, " length ", n.length, " batch ", n.batch));
        if (is_slow && !is_stress_run()) continue;
        const sw::ProcessGroupManager groups(test_layout(yaml));
        const bool adds_float32 = std::exchange(use.kernels, false);
        train_both(groups, n, use);
        if (!adds_float32) continue;
        SCOPED_TRACE("the wider run in float32");
        use.kernels = true;
        n.width += 64;
        n.hidden += 512 * tensor;
        train_both(groups, n, use);
      }
    }
  }
}

}  // namespace
