// Runs Shardwise's layers in a group of one rank, and the equivalent torch::nn layers.
// bench/compare uses callgrind to count the instructions in each call of `measured`.

#include <shardwise/shardwise.h>

namespace sw = shardwise;
namespace nn = torch::nn;

extern "C" [[gnu::noinline]] void measured(const std::function<void()>& pass) {
  for (int i = 0; i < 10; ++i) pass();
}

int main() {
  at::set_num_threads(1);
  const auto groups = sw::ProcessGroupManager::alone();
  for (const auto& [width, tokens] : {std::pair{64, 8}, {256, 32}}) {
    torch::manual_seed(0);
    nn::Sequential stock(nn::Embedding(100, width), nn::Linear(width, 4 * width), nn::GELU(),
                         nn::Linear(4 * width, width));
    torch::manual_seed(0);
    nn::Sequential ours(sw::Embedding(100, width, groups.tensor()),
                        sw::ColumnParallelLinear(width, 4 * width, groups.tensor()), nn::GELU(),
                        sw::RowParallelLinear(4 * width, width, groups.tensor()));
    const auto ids = torch::randint(100, {tokens});
    TORCH_CHECK(ours->forward(ids).allclose(stock->forward(ids), 1e-4, 1e-5), "the results differ");
    for (const bool trains : {false, true}) {
      std::printf("%s, width %d, %d tokens\n", trains ? "forward and backward" : "forward", width,
                  tokens);
      for (nn::Sequential model : {ours, stock}) {
        const auto pass = [&] {
          const c10::InferenceMode inference(!trains);
          const auto y = model->forward(ids);
          if (trains) y.sum().backward();
        };
        measured(pass);  // warm-up, which is not counted
        measured(pass);
      }
    }
  }
}
