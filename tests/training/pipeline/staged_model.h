#pragma once

// A small language model of five layers, from stock modules or from split ones. Its layers pass a
// mask without a gradient and a skip connection, and tensors are tied across two and three layers.

#include "support/ranks.h"

using Tensors = std::vector<Tensor>;

struct StagedOptions {
  int64_t vocabulary = 7, width = 6, hidden = 5;
  double dropout = 0;
  bool recompute = false;
  bool sequence_parallel = false;
};

/// Without `groups` it is the twin: stock modules only, except for the dropout.
struct StagedModel : torch::nn::Module {
  static constexpr int kBlocks = 3;
  static constexpr int kLayers = kBlocks + 2;

  StagedModel(const StagedOptions& options, const sw::ProcessGroupManager* groups)
      : options(options),
        sequence(groups != nullptr && options.sequence_parallel ? groups->tensor() : sw::Group()) {
    groups != nullptr ? build_split(groups->tensor()) : build_stock();
    gain = register_parameter("gain", torch::full({}, 0.9));
    offset = register_buffer("offset", torch::randn(options.width));
    drop = register_module("drop", sw::Dropout(options.dropout));
  }

  /// A micro-batch's tensors are the ids and the targets.
  std::vector<sw::PipelineLayer> layers() {
    const auto first = [this](const Tensors&, const sw::MicroBatch& batch) {
      const Tensor& ids = batch.tensors[0];
      const Tensor x = embed(ids) + offset;
      return Tensors{dropped(x, batch), sw::split_to(ids, 1, sequence).ne(0).unsqueeze(2), x * x};
    };
    std::vector<sw::PipelineLayer> all = {{{"tokens", "offset", "drop"}, first}};
    for (int i = 0; i < kBlocks; ++i) {
      const auto forward = [this, i](const Tensors& in, const sw::MicroBatch& batch) {
        const auto block = [this, i, batch](const Tensor& x, const Tensor& mask) {
          const Tensor y = downs[i](torch::tanh(ups[i](norms[i](x))));
          return x + sw::copy_to(gain, sequence) * dropped(y, batch) * mask;
        };
        return Tensors{options.recompute ? sw::recompute(block, in[0], in[1]) : block(in[0], in[1]),
                       in[1], in[2]};
      };
      all.push_back(
          {{c10::str("norm", i), c10::str("up", i), c10::str("down", i), "gain"}, forward});
    }
    const auto last = [this](const Tensors& in, const sw::MicroBatch& batch) {
      return Tensors{loss_sum(0.3 * in[0] + 0.1 * in[2], batch.tensors[1])};
    };
    all.push_back({{"head"}, last});
    return all;
  }

  StagedOptions options;
  sw::Group sequence;
  std::function<Tensor(const Tensor&)> embed;
  std::vector<std::function<Tensor(const Tensor&)>> norms, ups, downs;
  std::function<Tensor(const Tensor&, const Tensor&)> loss_sum;
  Tensor gain, offset;
  sw::Dropout drop{nullptr};

 private:
  template <typename Holder>
  std::function<Tensor(const Tensor&)> add(const std::string& name, Holder module) {
    register_module(name, module);
    return [module](const Tensor& x) mutable { return module(x); };
  }

  Tensor dropped(const Tensor& x, const sw::MicroBatch& batch) {
    return drop(x, {{1, sw::Partition::even(batch.tensors[0].size(1), sequence.size()), sequence}});
  }

  void build_stock() {
    namespace nn = torch::nn;
    const nn::Embedding tokens(options.vocabulary, options.width);
    embed = add("tokens", tokens);
    const auto add_linear = [&](const std::string& name, int64_t in, int64_t out) {
      return [layer = register_module(name, nn::Linear(in, out))](const Tensor& x) {
        const Tensor y = torch::linear(x, layer->weight, layer->bias);
        const auto own = layer->named_parameters();
        if (!own.contains("lora_a")) return Tensor(y);
        return y + 1.5 * torch::linear(torch::linear(x, own["lora_a"]), own["lora_b"]);
      };
    };
    for (int i = 0; i < kBlocks; ++i) {
      norms.push_back(add(c10::str("norm", i), nn::LayerNorm(std::vector{options.width})));
      ups.emplace_back(add_linear(c10::str("up", i), options.width, options.hidden));
      downs.emplace_back(add_linear(c10::str("down", i), options.hidden, options.width));
    }
    const nn::Linear draws(nn::LinearOptions(options.width, options.vocabulary).bias(false));
    register_module("head", std::make_shared<nn::Module>())
        ->register_parameter("weight", tokens->weight);
    loss_sum = [tokens](const Tensor& x, const Tensor& targets) {
      return torch::cross_entropy_loss(torch::linear(x, tokens->weight).flatten(0, 1),
                                       targets.flatten(), {}, at::Reduction::Sum);
    };
  }

  void build_split(const sw::Group& tensor) {
    namespace nn = torch::nn;
    const auto dim = options.sequence_parallel ? std::optional<int64_t>(1) : std::nullopt;
    const sw::Embedding tokens(nn::EmbeddingOptions(options.vocabulary, options.width), tensor,
                               dim);
    embed = add("tokens", tokens);
    const auto column = [&](int64_t out) {
      return sw::ColumnParallelLinearOptions(options.width, out).sequence_dim(dim);
    };
    const auto row = sw::RowParallelLinearOptions(options.hidden, options.width).sequence_dim(dim);
    for (int i = 0; i < kBlocks; ++i) {
      norms.push_back(add(
          c10::str("norm", i),
          sw::SharedWeights<nn::LayerNorm>(nn::LayerNorm(std::vector{options.width}), sequence)));
      ups.push_back(
          add(c10::str("up", i), sw::ColumnParallelLinear(column(options.hidden), tensor)));
      downs.push_back(add(c10::str("down", i), sw::RowParallelLinear(row, tensor)));
    }
    auto head = register_module(
        "head", sw::ColumnParallelLinear(column(options.vocabulary).bias(false), tensor));
    head->tie_weight(tokens);
    loss_sum = [head](const Tensor& x, const Tensor& targets) mutable {
      return head->cross_entropy(x, targets,
                                 nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum));
    };
  }
};

/// One step's micro-batches, of unequal sizes and lengths, and with some targets left out.
struct StagedStep {
  StagedStep(int micro_batches, int64_t vocabulary, int64_t seed) {
    const auto generator = at::detail::createCPUGenerator(seed);
    const auto draw = [&](int64_t end, at::IntArrayRef shape) {
      return torch::randint(end, shape, generator);
    };
    for (int i = 0; i < micro_batches; ++i) {
      const Tensor ids =
          draw(vocabulary, {1 + draw(4, {}).item<int64_t>(), 1 + draw(4, {}).item<int64_t>()});
      const Tensor targets =
          draw(vocabulary, ids.sizes()).masked_fill(draw(4, ids.sizes()) == 0, -100);
      if (i == 0) targets[0][0] = 0;
      count.count += targets.ne(-100).sum().item<int64_t>();
      whole.push_back({{ids.to(doubles().device()), targets.to(doubles().device())}});
    }
  }

  std::vector<sw::MicroBatch> share_of(const sw::Group& data) const {
    std::vector<sw::MicroBatch> shares;
    for (const sw::MicroBatch& batch : whole) {
      const sw::Placement rows = {
          {0, sw::Partition::even(batch.tensors[0].size(0), data.size()), data}};
      shares.push_back(
          {{sw::local_part(batch.tensors[0], rows), sw::local_part(batch.tensors[1], rows)}, rows});
    }
    return shares;
  }

  /// The step in plain LibTorch: one graph of all micro-batches, and one backward pass.
  Tensor run_plainly(const std::vector<sw::PipelineLayer>& layers) const {
    Tensors sums;
    for (const sw::MicroBatch& batch : whole) {
      Tensors values;
      for (const sw::PipelineLayer& layer : layers) values = layer.forward(values, batch);
      sums.push_back(values[0]);
    }
    const Tensor loss = torch::stack(sums).sum() / count.count;
    loss.backward();
    return loss.detach();
  }

  std::vector<sw::MicroBatch> whole;
  sw::StepCount count{0};
};

/// A manager in which each rank is a stage.
inline sw::ProcessGroupManager all_stages(const std::string& schedule = "1f1b") {
  return sw::ProcessGroupManager(
      test_layout("{pipeline: auto, pipeline_schedule: " + schedule + "}"));
}
