#include "sample_workloads.h"

#include <shardwise/models/causal_lm.h>
#include "../examples/resnet/resnet.h"
#include "seeded.h"

namespace {

namespace sw = shardwise;
namespace nn = torch::nn;
using Json = nlohmann::json;
using torch::Tensor;

/// Makes a request's tensors.
struct Inputs {
  /// This rank's part of seeded values, which needs a gradient.
  Tensor part(at::IntArrayRef shape, int64_t seed, const sw::Placement& placement) const {
    const auto format = is_image ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    return sw::local_part(seeded_normal(shape, seed).contiguous(format), placement)
        .to(device)
        .requires_grad_();
  }
  sw::Split even(int64_t dim, int64_t length) const {
    return {dim, sw::Partition::even(length, group.size()), group};
  }
  /// Gives each matrix and filter seeded values that keep the activations' scale.
  void fill(nn::Module& model) const {
    int64_t seed = 10;
    sw::initialize(model, [&](const std::string&, const Tensor& whole) {
      if (whole.dim() == 1) return;
      whole.copy_(seeded_normal(whole.sizes(), seed++)).div_(std::sqrt(whole[0].numel()));
    });
    model.to(device);
  }

  sw::Group group;
  c10::Device device;
  bool is_image;
};

/// The checksums are the norms of the output and of the first leaf's gradient, over `shares`.
Workload forward_and_backward(const std::function<Tensor()>& forward, const Tensor& upstream,
                              const std::vector<Tensor>& leaves, const sw::Group& shares) {
  const auto call = [=] {
    for (const Tensor& leaf : leaves) leaf.mutable_grad().reset();
    const Tensor y = forward();
    y.backward(upstream.detach());
    return y.detach();
  };
  const auto norm = [&](const Tensor& part) {
    return sw::all_reduce(part.square().sum(torch::kDouble), shares).sqrt().item<double>();
  };
  const double output = norm(call());
  return {call, {output, norm(leaves[0].grad())}};
}

Workload attention(const Json& request, const Inputs& in) {
  const std::vector<int64_t> shape = {1, request.at("heads"), request.at("length"), 64};
  const sw::Split tokens = sw::context_split(shape[2], 2, in.group);
  const std::vector qkv = {in.part(shape, 1, {tokens}), in.part(shape, 2, {tokens}),
                           in.part(shape, 3, {tokens})};
  return forward_and_backward(
      [=] { return sw::context_parallel_attention(qkv[0], qkv[1], qkv[2], tokens); },
      in.part(shape, 4, {tokens}), qkv, in.group);
}

Workload context_blocks(const Json& request, const Inputs& in) {
  const auto config = sw::models::Config::gpt2();
  const nn::ModuleList blocks;
  torch::manual_seed(0);
  for (int64_t depth = 0; depth < request.at("blocks"); ++depth)
    blocks.ptr()->push_back(sw::models::Block(config, depth, sw::Group(), sw::Group(), 0));
  blocks.ptr()->to(in.device);
  sw::share_weights(blocks, in.group);
  const std::vector<int64_t> shape = {1, request.at("length"), config.width};
  const sw::Split tokens = sw::context_split(shape[1], 1, in.group);
  const Tensor x = in.part(shape, 1, {tokens});
  std::vector<Tensor> leaves = sw::parameters(blocks);
  leaves.insert(leaves.begin(), x);
  const auto forward = [=] {
    Tensor y = x;
    for (const auto& block : *blocks)
      y = block->as<sw::models::Block>()->forward(y, {{}, {}, {tokens}, tokens});
    return y;
  };
  return forward_and_backward(forward, in.part(shape, 2, {tokens}), leaves, in.group);
}

Workload resnet18(const Json& request, const Inputs& in) {
  const auto model = std::make_shared<resnet::ResNet18>(resnet::TileGroups{in.group, in.group});
  in.fill(*model);
  model->head->bias.detach().zero_();
  model->use_channels_last();
  const int64_t size = request.at("size");
  const sw::Placement tiles = {in.even(2, size)};
  const resnet::Tile image{in.part({1, 3, size, size}, 1, tiles).detach(), tiles};
  return forward_and_backward([=] { return model->forward(image); },
                              seeded_normal({1, 1000}, 2).to(in.device), sw::parameters(model),
                              sw::Group());
}

Workload convolution(const Json& request, const Inputs& in) {
  const int64_t size = request.at("size"), channels = request.at("channels");
  const sw::Conv2d layer(nn::Conv2dOptions(channels, channels, 3).padding(1).bias(false), in.group);
  in.fill(*layer.ptr());
  layer->weight.set_data(layer->weight.contiguous(at::MemoryFormat::ChannelsLast));
  const sw::Placement tiles = {in.even(2, size)};
  const Tensor x = in.part({1, channels, size, size}, 1, tiles);
  Workload work = forward_and_backward([=] { return layer.ptr()->forward(x, tiles); },
                                       in.part({1, channels, size, size}, 2, tiles),
                                       {x, layer->weight}, in.group);
  work.check.back() = layer->weight.grad().norm().item<double>();  // DTensor loses the input's
  return work;
}

Workload experts(const Json& request, const Inputs& in) {
  sw::models::Config config{
      .width = request.at("width"), .activation = "silu", .gated = true, .mlp_bias = false};
  config.experts = {request.at("experts"), request.at("top"), request.at("hidden")};
  const sw::models::Mixture mixture(config, in.group, sw::Group());
  // Expert by expert, since whole weights would stay in the pool and count as this rank's memory.
  const auto fill = [](const Tensor& weight, int64_t seed) {
    weight.detach().copy_(seeded_normal(weight.sizes(), seed)).div_(std::sqrt(weight.size(1)));
  };
  fill(mixture->router->weight, 3);
  const sw::Partition owners = sw::Partition::even(config.experts->count, in.group.size());
  for (int64_t i = 0, own = owners.size(in.group.rank()); i < own; ++i) {
    const int64_t seed = 10 + 2 * (owners.offset(in.group.rank()) + i);
    fill(mixture->up->weight.chunk(own)[i], seed);
    fill(mixture->down->weight.chunk(own)[i], seed + 1);
  }
  mixture.ptr()->to(in.device);
  sw::share_weights(mixture, in.group);
  const std::vector<int64_t> shape = {1, request.at("length"), config.width};
  const sw::Placement tokens = {in.even(1, shape[1])};
  const Tensor x = in.part(shape, 1, tokens);
  std::vector<Tensor> leaves = sw::parameters(mixture);
  leaves.insert(leaves.begin(), x);
  return forward_and_backward([=] { return mixture.ptr()->forward(x, {}).first; },
                              in.part(shape, 2, tokens), leaves, in.group);
}

}  // namespace

Workload split_sample(const Json& request, const sw::ProcessGroupManager& groups) {
  const std::map<std::string, Workload (*)(const Json&, const Inputs&)> all = {
      {"attention", attention},
      {"blocks", context_blocks},
      {"resnet", resnet18},
      {"convolution", convolution},
      {"experts", experts}};
  return all.at(request.at("sample"))(request,
                                      {groups.model(), groups.device(), request.contains("size")});
}
