// Shardwise's side of bench/compare/generation.py, which describes the requests.
//
//   bench_generate_worker LAYOUT SOCKET

#include <shardwise/models/causal_lm.h>

#include "peaks.h"
#include "worker_protocol.h"

namespace {

namespace sw = shardwise;
using Json = nlohmann::json;
using sw::models::CausalLM;

Workload load(const Json& request, CausalLM& model, const sw::ProcessGroupManager& groups) {
  const std::string weights = request.at("weights");
  model = sw::models::from_pretrained(
      request.at("folder").get<std::string>(), groups,
      {.dtype = weights == "bfloat16" ? at::kBFloat16 : at::kFloat, .int8 = weights == "int8"});
  double bytes = 0;
  for (const auto& parameter : sw::parameters(model))
    bytes += static_cast<double>(parameter.nbytes());
  const auto unread = static_cast<double>(model->config.tied ? 0 : model->tokens->weight.nbytes());
  return {{}, {static_cast<double>(status_bytes("VmHWM")), bytes, bytes - unread}};
}

Workload generation(const Json& request, const CausalLM& model) {
  const auto prompts = request.at("prompts").get<std::vector<std::vector<int64_t>>>();
  const int64_t new_tokens = request.at("new_tokens");
  const auto cache = std::make_shared<sw::models::KvCache>(
      model->make_cache(std::ssize(prompts), std::ssize(prompts[0]) + new_tokens));
  const auto call = [=, is_cached = request.at("work") == "tokens"] {
    if (!is_cached) cache->truncate(0, 0);
    sw::models::Generation running(model, *cache, prompts,
                                   {.max_new_tokens = new_tokens, .ignore_end_tokens = true});
    while (!running.is_done()) running.step();
  };
  call();
  return {call, {static_cast<double>(cache->bytes())}};
}

Workload memory_reads(const Json& request) {
  const at::Tensor values = at::ones({request.at("bytes").get<int64_t>()}, at::kByte);
  return {[values] { read_memory(values.const_data_ptr(), values.nbytes()); }, {}};
}

Workload loss(const Json& request, CausalLM& model) {
  const torch::NoGradGuard no_grad;
  double sum = 0;
  const auto windows = request.at("windows").get<std::vector<std::vector<int64_t>>>();
  for (const auto& ids : windows) sum += model->loss(at::tensor(ids).unsqueeze(0)).item<double>();
  return {{}, {sum / static_cast<double>(windows.size())}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("start this with ./run bench");
  const sw::ProcessGroupManager groups(sw::Layout::from_yaml(argv[1]));
  CausalLM model = nullptr;
  const auto prepare = [&](const Json& request) {
    const std::string work = request.at("work");
    return work == "load"   ? load(request, model, groups)
           : work == "read" ? memory_reads(request)
           : work == "loss" ? loss(request, model)
                            : generation(request, model);
  };
  serve_driver(
      argv[2], groups.world().rank(), prepare, [&] { sw::barrier(groups.world()); },
      [] { return status_bytes("VmHWM"); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench: %s\n", error.what());
  return 1;
}
