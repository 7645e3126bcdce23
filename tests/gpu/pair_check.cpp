// Compares a column and a row layer with a one-process float64 computation on the CPU. It is the
// first thing to run on a GPU, so it needs nothing but the library.
//
//   shardwise run -n 2 -- pair_check 'parallel: {tensor: auto, backend: nccl, device: cuda}'

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/layers/linear.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/process_group_manager.h"

namespace {

namespace sw = shardwise;
using at::Tensor;

constexpr int64_t kIn = 96;
constexpr int64_t kHidden = 251;  // a prime, so the shards are uneven
constexpr int64_t kOut = 80;

void require(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

/// Values that float32 holds exactly, so that both computations start from the same ones.
Tensor random_tensor(at::IntArrayRef shape, int64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kFloat).div(8).to(at::kDouble);
}

/// A tensor of the parallel computation, and the whole one that it must agree with.
struct Twins {
  std::string name;
  Tensor local;
  Tensor whole;
  sw::Placement placement = {};
};

/// The largest error of the output and the gradients, relative to each one's largest element.
double check_pair(const sw::ProcessGroupManager& groups, at::ScalarType dtype, double tolerance) {
  const c10::Device device = groups.device();
  sw::ColumnParallelLinear column(kIn, kHidden, groups.tensor());
  sw::RowParallelLinear row(kHidden, kOut, groups.tensor());
  column->to(device, dtype);
  row->to(device, dtype);

  const Tensor x = at::empty({3, 7, kIn}, at::device(device).dtype(dtype)).requires_grad_();
  const std::vector<Twins> leaves = {
      {"input", x, random_tensor(x.sizes(), 1)},
      {"column weight", column->weight, random_tensor({kHidden, kIn}, 2),
       column->placements()["weight"]},
      {"column bias", column->bias, random_tensor({kHidden}, 3), column->placements()["bias"]},
      {"row weight", row->weight, random_tensor({kOut, kHidden}, 4), row->placements()["weight"]},
      {"row bias", row->bias, random_tensor({kOut}, 5)}};
  for (const Twins& leaf : leaves) {
    leaf.local.detach().copy_(sw::local_part(leaf.whole, leaf.placement));
    leaf.whole.requires_grad_();
  }

  const Tensor y = row(at::gelu(column(x)));
  const Tensor hidden = at::gelu(at::linear(leaves[0].whole, leaves[1].whole, leaves[2].whole));
  const Tensor stock_y = at::linear(hidden, leaves[3].whole, leaves[4].whole);
  const Tensor upstream = random_tensor(stock_y.sizes(), 6);
  y.backward(upstream.to(device, dtype));
  stock_y.backward(upstream);

  std::vector<Twins> results = {{"output", y.detach(), stock_y.detach()}};
  for (const Twins& leaf : leaves) {
    results.push_back(
        {leaf.name + "'s gradient", leaf.local.grad(), leaf.whole.grad(), leaf.placement});
  }
  double largest = 0;
  for (const auto& [name, local, whole, placement] : results) {
    const Tensor expected = sw::local_part(whole, placement);
    require(local.defined() && local.device() == device && local.sizes() == expected.sizes(),
            c10::str("the ", name, " is not a ", expected.sizes(), " tensor on ", device));
    const auto error =
        ((local.cpu().to(at::kDouble) - expected).abs().max() / whole.abs().max()).item<double>();
    require(error <= tolerance,  // false for NaN
            c10::str("in ", dtype, ", the ", name, " is off by ", error, ", over ", tolerance));
    largest = std::max(largest, error);
  }
  return largest;
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 2, "give one argument: a layout in YAML, which names its backend and device");
  const sw::Layout layout = sw::Layout::from_yaml(argv[1]);
  require(layout.backend != "auto" && layout.device != "auto",
          "the layout must name the backend and the device to check");
  const sw::ProcessGroupManager groups(layout);
  const sw::Group& group = groups.tensor();
  require(group.size() > 1, "the tensor group needs 2 or more ranks");
  require(group.backend() == layout.backend,
          "the backend is " + group.backend() + ", and not " + layout.backend);
  const c10::Device asked(layout.device);
  require(asked.has_index() ? groups.device() == asked : groups.device().type() == asked.type(),
          "the device is " + groups.device().str() + ", and not " + layout.device);

  const double in_float64 = check_pair(groups, at::kDouble, 1e-12);
  const double in_float32 = check_pair(groups, at::kFloat, 1e-5);
  sw::barrier(groups.world());  // every rank has passed
  if (groups.world().rank() == 0) {
    std::printf(
        "pair_check: %d ranks on %s over %s agree with one process; rank 0's largest relative "
        "error is %.1e in float64 and %.1e in float32\n",
        group.size(), layout.device.c_str(), layout.backend.c_str(), in_float64, in_float32);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "pair_check: %s\n", error.what());
  return 1;
}
