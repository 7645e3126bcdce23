// Shardwise's side of bench/compare. compare/peer_models.py has the same models and inputs.
//
//   bench_worker LAYOUT SOCKET

#include <c10/core/CachingDeviceAllocator.h>

#include <shardwise/models/causal_lm.h>
#include "sample_workloads.h"
#include "seeded.h"
#include "worker_protocol.h"

namespace {

namespace sw = shardwise;
using Json = nlohmann::json;
using torch::Tensor;

Workload collective(const Json& request, const sw::ProcessGroupManager& groups) {
  const sw::Group& world = groups.world();
  const std::string name = request.at("work");
  const int64_t rows =
      request.at("rows").get<int64_t>() / (name == "all_gather" ? world.size() : 1);
  const Tensor flat =
      (torch::arange(rows * 1024) % 1021 * (world.rank() + 1)).to(groups.device(), torch::kFloat);
  // With `dim` 1, each rank's part holds the same values as with `dim` 0, but as a block of
  // columns, so the checksums of the two agree.
  const int64_t dim = request.value("dim", 0);
  const int64_t parts = dim == 0 || name == "all_gather" ? 1 : world.size();
  const int64_t width = dim == 0 ? 1024 : request.at("part_width").get<int64_t>();
  const Tensor x = flat.view({parts, -1, width}).transpose(0, 1).flatten(1).contiguous();
  const sw::OptionalPartition partition =
      sw::Partition::even(x.size(dim) * (name == "all_gather" ? world.size() : 1), world.size());

  std::function<Tensor()> call = [=] { return sw::all_reduce_(x, world); };
  if (name == "all_gather") call = [=] { return sw::all_gather(x, dim, world, partition); };
  if (name == "reduce_scatter") call = [=] { return sw::reduce_scatter(x, dim, world, partition); };
  const Tensor out = torch::cat(call().split(width, 1)).flatten().to(torch::kCPU, torch::kDouble);
  const auto check = out.dot((torch::arange(out.numel()) % 13).to(torch::kDouble)).item<double>();
  x.zero_();  // sums of zeros never overflow
  return {call, {check}};
}

sw::models::CausalLM seeded_model(const sw::models::Config& config,
                                  const sw::ProcessGroupManager& groups) {
  const sw::SkipInit skip;
  sw::models::CausalLM model(config, groups);
  const auto fill = [](const Tensor& local, const Tensor& whole, const sw::Placement& placement) {
    if (local.numel() == 0) return;  // as on another stage
    local.detach().copy_(sw::local_part(whole, placement)).mul_(0.02);
  };
  fill(model->tokens->weight, seeded_normal({config.vocabulary, config.width}, 1),
       model->tokens->placements().at("weight"));
  fill(model->positions->weight, seeded_normal({config.context, config.width}, 2),
       model->positions->placements().at("weight"));
  if (!config.tied) {
    fill(model->head->weight, seeded_normal({config.vocabulary, config.width}, 6),
         model->head->placements().at("weight"));
  }
  int64_t seed = 10;
  for (const auto& module : model->modules()) {
    auto* linear = module->as<sw::Linear>();
    if (linear == nullptr || !linear->bias.defined()) continue;  // the head
    const int64_t out = linear->options.out_features();
    auto placements = linear->placements();
    fill(linear->weight, seeded_normal({out, linear->options.in_features()}, seed++),
         placements["weight"]);
    fill(linear->bias, seeded_normal({out}, seed++), placements["bias"]);
  }
  model->to(groups.device());
  return model;
}

sw::models::Config config_of(const Json& request) {
  sw::models::Config config = sw::models::Config::gpt2();
  config.vocabulary = request.at("vocabulary");
  config.blocks = request.at("blocks");
  config.width = request.at("width");
  config.tied = request.value("tied", true);
  config.hidden = 4 * config.width;
  config.heads = config.key_value_heads = config.width / config.head_width;
  return config;
}

/// One token through the blocks, by the steps that generation uses. Each call returns its output.
std::function<Tensor()> token_by_inference_steps(const sw::models::CausalLM& model,
                                                 const Tensor& x) {
  namespace inference = sw::inference;
  const auto first = model->blocks->ptr<sw::models::BlockImpl>(0);
  const auto row = [&](int64_t width) { return torch::empty({1, width}, x.options()); };
  const Tensor in = x.view({1, -1}), y = row(x.numel()), branch = row(x.numel());
  const Tensor qkv = row(first->attention->qkv->weight.size(0)), attended = row(qkv.numel() / 3);
  const Tensor hidden = row(first->mlp->up->weight.size(0));
  const auto parts = qkv.chunk(3, 1);
  const Tensor keys = row(attended.numel()).view({1, -1, 1, model->config.head_width});
  const Tensor values = torch::empty_like(keys);
  return [=, result = y.view_as(x)] {
    inference::copy(y, in);
    for (const auto& module : *model->blocks) {
      const auto& block = *module->as<sw::models::Block>();
      const auto normalize = [&](const auto& norm) {
        inference::normalize(branch, y, norm->weight, norm->bias, norm->options);
      };
      normalize(block.attention_norm);
      inference::linear(qkv, branch, *block.attention->qkv);
      inference::attend(attended, parts[0], parts[1], parts[2], keys, values, {{0, 0, 1}},
                        {.scale = block.attention->scale});
      inference::linear(branch, attended, *block.attention->out);
      inference::add(y, branch);
      normalize(block.mlp_norm);
      inference::linear(hidden, branch, *block.mlp->up);
      inference::activate(hidden, hidden, block.mlp->activation);
      inference::linear(branch, hidden, *block.mlp->down);
      inference::add(y, branch);
    }
    return result;
  };
}

/// "token" is a forward pass through the blocks, and "blocks" has the backward pass too.
Workload blocks(const Json& request, const sw::ProcessGroupManager& groups) {
  const sw::models::CausalLM model = seeded_model(config_of(request), groups);
  const bool trains = request.at("work") == "blocks";
  const Tensor x =
      seeded_normal({request.at("batch"), request.at("length"), model->config.width}, 3)
          .to(groups.device())
          .requires_grad_(trains);
  const Tensor upstream = seeded_normal(x.sizes(), 4).to(groups.device());
  std::vector<Tensor> leaves = sw::parameters(model);
  leaves.push_back(x);
  std::function<Tensor()> call = [=] {
    const c10::InferenceMode inference(!trains);
    Tensor y = x;
    for (const auto& block : *model->blocks) y = block->as<sw::models::Block>()->forward(y, {});
    if (!trains) return y;
    for (const Tensor& leaf : leaves) leaf.mutable_grad().reset();
    y.backward(upstream);
    return y.detach();
  };
  if (!trains && x.is_cpu() && !request.value("plain_forward", false)) {
    call = token_by_inference_steps(model, x);
  }
  const Tensor y = call();
  return {call,
          {(y * upstream).sum().item<double>(), y.norm().item<double>(),
           trains ? x.grad().norm().item<double>() : 0}};
}

/// A request with an `adapter` trains that, on the published model that it names. One with
/// `micro_batches` goes through the pipeline, on any number of stages.
Workload step(const Json& request, const sw::ProcessGroupManager& groups) {
  const sw::models::CausalLM model =
      request.contains("adapter")
          ? sw::models::from_pretrained(request.at("adapter").get<std::string>(), groups)
          : seeded_model(config_of(request), groups);
  const Tensor ids = torch::randint(model->config.vocabulary,
                                    {request.at("batch"), request.at("length").get<int64_t>() + 1},
                                    at::detail::createCPUGenerator(5), torch::kLong);
  const auto optimizer =
      std::make_shared<sw::AdamW>(sw::parameters(model), torch::optim::AdamWOptions(1e-4));
  optimizer->shard_state(model, groups);
  std::vector<sw::models::TokenBatch> micro_batches;
  std::shared_ptr<sw::DistributedDataParallel> ddp;
  if (request.contains("micro_batches")) {
    for (const Tensor& rows : ids.chunk(request.at("micro_batches")))
      micro_batches.push_back({rows.slice(1, 0, -1), rows.slice(1, 1)});
  } else {
    ddp = std::make_shared<sw::DistributedDataParallel>(model, groups);
  }
  const auto call = [model, ids, micro_batches, optimizer, ddp, &groups] {
    const Tensor loss = ddp ? model.ptr()->loss(ids) : model.ptr()->forward_backward(micro_batches);
    ddp ? loss.backward() : sw::sync_gradients(model, groups);
    const double norm = sw::clip_grad_norm(model, groups, 1.0);
    optimizer->step();
    optimizer->zero_grad();
    return std::pair{loss.item<double>(), norm};
  };
  const auto [first_loss, norm] = call();
  return {call, {first_loss, norm, call().first}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("start this with ./run bench");
  const sw::MemoryPool pool;
  const sw::ProcessGroupManager groups(sw::Layout::from_yaml(argv[1]));
  const c10::Device device = groups.device();
  const auto prepare = [&](const Json& request) {
    Workload workload = request.contains("rows")       ? collective(request, groups)
                        : request.contains("sample")   ? split_sample(request, groups)
                        : request.at("work") == "step" ? step(request, groups)
                                                       : blocks(request, groups);
    if (device.is_cuda()) at::getDeviceAllocator(device.type())->resetPeakStats(device.index());
    return workload;
  };
  const auto synchronize = [&] {
    if (device.is_cuda()) torch::cuda::synchronize(device.index());
    sw::barrier(groups.world());
  };
  const auto peak_bytes = [&] {
    if (device.is_cpu()) return status_bytes("VmHWM");
    std::ignore = torch::empty({1}, device);  // starts the allocator
    return at::getDeviceAllocator(device.type())
        ->getDeviceStats(device.index())
        .allocated_bytes[0]
        .peak;
  };
  serve_driver(argv[2], groups.world().rank(), prepare, synchronize, peak_bytes);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench: %s\n", error.what());
  return 1;
}
