#include "activation.h"

#include <ATen/ATen.h>

#include "gated_silu.h"
#include "shardwise/errors.h"
#include "shardwise/layers/activations.h"

namespace shardwise::models::detail {

using inference::Activation;

Activation activation_named(const std::string& name) {
  if (name == "silu") return Activation::Silu;
  if (name == "relu") return Activation::Relu;
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::GeluTanh;
  throw ConfigError("CausalLM: the activation `" + name + "` is not supported");
}

at::Tensor activate(const at::Tensor& x, Activation activation, bool gated) {
  if (activation == Activation::Silu) return gated ? gated_silu(x) : at::silu(x);
  if (gated) {
    const auto halves = x.tensor_split(2, -1);
    return activate(halves[0], activation, false) * halves[1];
  }
  if (activation == Activation::Relu) return at::relu(x);
  return activation == Activation::Gelu ? at::gelu(x) : gelu_tanh(x);
}

}  // namespace shardwise::models::detail
