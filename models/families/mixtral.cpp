#include "families/family.h"

namespace shardwise::models::detail {
namespace {

void read_mixtral(const ConfigFile& file, Config& config) {
  read_llama_shape(file, config);
  config.rope = read_rope(file, config);
  read_uniform_window(file, config, optional_size(file, "sliding_window"));
  config.experts = read_experts(file, config.hidden, /*default_count=*/8);
  refuse_if(file.get<double>("router_jitter_noise", 0) > 0, "a `router_jitter_noise` above 0");
}

TensorNames mixtral_names(const Config& config) {
  return names_with_experts(config, "block_sparse_moe", {"w1", "w3", "w2"});
}

}  // namespace

Family mixtral_family() {
  return {"mixtral",
          {"MixtralForCausalLM"},
          {{"hidden_act", "silu"},
           {"num_key_value_heads", 8},
           {"max_position_embeddings", 131072},
           {"rms_norm_eps", 1e-5},
           {"rope_theta", 1e6},
           {"num_experts_per_tok", 2}},
          read_mixtral,
          mixtral_names};
}

}  // namespace shardwise::models::detail
