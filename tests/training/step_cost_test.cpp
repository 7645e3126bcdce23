// What one training step asks of the host on NCCL. A wait for the GPU leaves the GPU idle
// afterwards, and a comparison of calls makes the hosts wait for each other.

#include <ATen/record_function.h>

#include "parallel/groups/communicator.h"
#include "support/gpu.h"
#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

struct Cost {
  int64_t host_waits = 0;
  int64_t nccl_calls = 0;
  int64_t comparisons = 0;

  bool operator==(const Cost&) const = default;
  friend std::ostream& operator<<(std::ostream& stream, const Cost& cost) {
    return stream << cost.host_waits << " host waits, " << cost.nccl_calls << " NCCL calls, "
                  << cost.comparisons << " comparisons";
  }
};

std::atomic<int64_t> nccl_calls = 0;

/// ProcessGroupNCCL gives each call a span in the profiler.
std::unique_ptr<at::ObserverContext> count_nccl_call(const at::RecordFunction& span) {
  if (std::string_view(span.name()).starts_with("nccl:")) ++nccl_calls;
  return nullptr;
}

/// The cost of the second of two calls of `step`. The first connects, and makes the optimizer's
/// state.
Cost cost_of(const std::function<void()>& step, const sw::ProcessGroupManager& groups) {
  const auto comparisons = [&] {
    int64_t count = groups.world().communicator().counters()->comparisons;
    for (const sw::Group& axis : groups.axes())
      count += axis.communicator().counters()->comparisons;
    return count;
  };
  step();
  const int64_t before = comparisons();
  nccl_calls = 0;
  const auto observer = at::addGlobalCallback(
      at::RecordFunctionCallback(count_nccl_call).scopes({at::RecordScope::USER_SCOPE}));
  const int64_t host_waits = count_host_waits(step);
  at::removeCallback(observer);
  return {host_waits, nccl_calls, comparisons() - before};
}

struct Features {
  bool sequence_parallel = false;
  bool recompute = false;
  bool clip = false;
  bool same_graph = false;
};

constexpr int64_t kBlocks = 3;

/// A language model whose blocks are a norm, a column and row pair and dropout.
struct Model : nn::Module {
  Model(const sw::Group& tensor, const Features& use) : recomputes(use.recompute) {
    const auto sequence = use.sequence_parallel ? std::optional<int64_t>(0) : std::nullopt;
    tokens = register_module(
        "tokens", sw::VocabParallelEmbedding(nn::EmbeddingOptions(11, 8), tensor, sequence));
    for (int64_t i = 0; i < kBlocks; ++i) {
      const nn::LayerNorm norm(std::vector<int64_t>{8});
      blocks.push_back(register_module(
          c10::str(i),
          nn::Sequential(sw::SharedWeights<nn::LayerNorm>(norm, sequence ? tensor : sw::Group()),
                         sw::ColumnParallelLinear(
                             sw::ColumnParallelLinearOptions(8, 13).sequence_dim(sequence), tensor),
                         nn::GELU(),
                         sw::RowParallelLinear(
                             sw::RowParallelLinearOptions(13, 8).sequence_dim(sequence), tensor),
                         sw::Dropout(0.1))));
    }
    head = register_module(
        "head",
        sw::ColumnParallelLinear(
            sw::ColumnParallelLinearOptions(8, 11).bias(false).sequence_dim(sequence), tensor));
    head->tie_weight(tokens);
  }

  Tensor loss(const Tensor& ids) {
    Tensor x = tokens(ids);
    for (nn::Sequential& block : blocks) {
      const auto run = [&block](const Tensor& input) { return block->forward(input); };
      x = x + (recomputes ? sw::recompute(run, x) : run(x));
    }
    return head->cross_entropy(x, ids);
  }

  bool recomputes;
  sw::VocabParallelEmbedding tokens{nullptr};
  std::vector<nn::Sequential> blocks;
  sw::ColumnParallelLinear head{nullptr};
};

class StepCost : public OnEachGroup {
 protected:
  static Cost cost(const std::string& layout, const Features& use) {
    const sw::ProcessGroupManager groups(test_layout(layout));
    Model model(groups.tensor(), use);
    model.to(groups.device());
    const sw::DistributedDataParallel ddp(
        model, groups, sw::DistributedDataParallelOptions().same_graph(use.same_graph));
    sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions());
    const Tensor ids = torch::arange(12, groups.device()) % 11;
    const sw::Group& over = use.sequence_parallel ? groups.tensor() : groups.data();
    const int64_t tokens = use.sequence_parallel ? 12 : 12 * over.size();
    const sw::DropoutScope scope({{0, sw::Partition::even(tokens, over.size()), over}});
    return cost_of(
        [&] {
          optimizer.zero_grad();
          model.loss(ids).backward();
          if (use.clip) sw::clip_grad_norm(model, groups, 1e-3);
          optimizer.step();
        },
        groups);
  }
};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(StepCost);
INSTANTIATE_ON(StepCost, std::vector<std::string>(world().backend() == "nccl" ? 1 : 0, "world"));

TEST_P(StepCost, TensorParallel) {
  // One call for the embedding, two for each block and two for the loss.
  constexpr int64_t kCalls = 1 + 2 * kBlocks + 2;
  EXPECT_EQ(cost("{tensor: auto}", {}), (Cost{0, kCalls, kCalls}));
}

TEST_P(StepCost, SequenceParallel) {
  // Each block gathers three times and reduce-scatters twice, and sums the gradients of its norm's
  // two parameters and of the row layer's bias. The embedding makes two calls, and the loss three.
  constexpr int64_t kCalls = 2 + 8 * kBlocks + 3;
  // Before a column layer gathers, the hosts also exchange the lengths of their shards.
  EXPECT_EQ(cost("{tensor: auto}", {.sequence_parallel = true}),
            (Cost{0, kCalls, kCalls + kBlocks + 1}));
}

TEST_P(StepCost, DataParallel) {
  // One bucket. The hosts also agree on which parameters have gradients.
  EXPECT_EQ(cost("{}", {}), (Cost{0, 1, 2}));
  EXPECT_EQ(cost("{}", {.same_graph = true}), (Cost{0, 1, 2}));
}

TEST_P(StepCost, RecomputeAndClippingWaitOnceEach) {
  EXPECT_EQ(cost("{}", {.recompute = true}), (Cost{1, 1, 2}));
  EXPECT_EQ(cost("{}", {.clip = true}), (Cost{1, 1, 3}));
}

}  // namespace
