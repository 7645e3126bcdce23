// Measures what a rank holds of a published model, beside what one process holds, and prints the
// largest figures of any rank as JSON.
//
//   shardwise run -n 4 -- bench_model_memory FOLDER [zero3]
//
// The model is split over `tensor`. With `zero3` it is split over `data`, and only loading is
// measured.

#include <malloc.h>

#include <cstdio>

#include <shardwise/models/causal_lm.h>
#include "process_memory.h"

namespace sw = shardwise;

namespace {

int64_t allocated_bytes() {
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

int64_t parameter_bytes(const sw::models::CausalLM& model) {
  int64_t bytes = 0;
  for (const auto& parameter : sw::parameters(model))
    bytes += parameter.numel() * parameter.element_size();
  return bytes;
}

/// What is still allocated after the first block's forward pass on 2 x 256 tokens, with its input.
int64_t activation_bytes(const sw::models::CausalLM& model) {
  const auto block = model->blocks->ptr<sw::models::BlockImpl>(0);
  const int64_t length =
      sw::Partition::even(256, model->sequence.size()).size(model->sequence.rank());
  const auto pass = [&] {
    return block->forward(torch::randn({2, length, model->config.width}, torch::requires_grad()),
                          {});
  };
  pass();  // so that the math library's persistent buffers are not counted
  const int64_t before = allocated_bytes();
  const auto output = pass();
  return allocated_bytes() - before - output.numel() * output.element_size();
}

}  // namespace

int main(int argc, char** argv) try {
  const bool is_zero = argc == 3 && std::string_view(argv[2]) == "zero3";
  if (argc != 2 && !is_zero) throw std::runtime_error("give a model's folder");
  const sw::ProcessGroupManager groups(sw::Layout{
      .tensor = is_zero ? 1 : sw::Layout::kAuto, .device = "cpu", .zero = is_zero ? 3 : 0});
  const int64_t resident = status_bytes("VmRSS");
  const sw::models::CausalLM split =
      sw::models::from_pretrained(argv[1], groups, {.sequence_parallel = true});
  const int64_t loading = status_bytes("VmHWM") - resident;
  const auto most = sw::all_reduce(
      torch::tensor({parameter_bytes(split), loading, is_zero ? 0 : activation_bytes(split)}),
      groups.world(), sw::ReduceOp::Max);
  if (groups.world().rank() != 0) return 0;

  const sw::models::CausalLM whole =
      sw::models::from_pretrained(argv[1], sw::ProcessGroupManager::alone());
  if (is_zero) {
    std::printf("{\"loading at zero 3\": [%ld, %ld]}\n", most[1].item<int64_t>(),
                parameter_bytes(whole));
    return 0;
  }
  std::printf(R"({"parameters": [%ld, %ld], "loading": [%ld, %ld], "activations": [%ld, %ld]})"
              "\n",
              most[0].item<int64_t>(), parameter_bytes(whole), most[1].item<int64_t>(),
              parameter_bytes(whole), most[2].item<int64_t>(), activation_bytes(whole));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench: %s\n", error.what());
  return 1;
}
