// One attention layer learns each token's running mean, on sequences that the ranks split. The
// losses are the same on any number of ranks.
//
//   shardwise run -n 3 -- context

#include <shardwise/shardwise.h>

#include <iostream>

namespace sw = shardwise;

int main() try {
  const sw::ProcessGroupManager groups(sw::Layout::from_yaml("parallel: {axes: {context: auto}}"));
  const sw::Group& context = groups.group("context");
  torch::manual_seed(0);

  torch::nn::Module model;
  sw::Linear qkv = model.register_module("qkv", sw::Linear(16, 3 * 32));
  sw::Linear out = model.register_module("out", sw::Linear(32, 16));
  model.to(groups.device());
  sw::share_weights(model, context);  // each rank sees other tokens, so the gradients are summed
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(1e-2));

  const int64_t length = 101;
  const sw::Split tokens = sw::context_split(length, 1, context);
  for (int step = 0; step <= 100; ++step) {
    const torch::Tensor whole = torch::randn({4, length, 16});  // the same on every rank
    const torch::Tensor means = whole.cumsum(1) / torch::arange(1, length + 1).unsqueeze(1);
    const torch::Tensor x = sw::local_part(whole, {tokens}).to(groups.device());
    const torch::Tensor targets = sw::local_part(means, {tokens}).to(groups.device());

    // Three tensors of [batch, 4 heads, this rank's tokens, 8].
    const auto heads = qkv(x).unflatten(2, {12, 8}).transpose(1, 2).chunk(3, 1);
    const torch::Tensor mixed =
        sw::context_parallel_attention(heads[0], heads[1], heads[2], tokens);
    const torch::Tensor errors = (out(mixed.transpose(1, 2).flatten(2)) - targets).square();
    const torch::Tensor loss = sw::mean(errors.sum(), errors.numel(), context);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (groups.world().rank() == 0 && step % 20 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "context: " << error.what() << '\n';
  return 1;
}
