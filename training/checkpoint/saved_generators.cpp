#include "training/checkpoint/saved_generators.h"

#include <ATen/Context.h>

#include "parallel/collectives/rng_state.h"
#include "training/checkpoint/all_ranks.h"
#include "training/checkpoint/slice_reader.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr const char* kCopiesName = "random.copies";

std::string generator_name(c10::Device device) { return concat("random.", device.type()); }

}  // namespace

void add_generators(const ProcessGroupManager& groups, SaveContents& contents) {
  for (const c10::Device device : {c10::Device(c10::kCPU), groups.device()}) {
    at::Tensor& saved = contents.extras[generator_name(device)];
    if (saved.defined()) continue;
    const at::Tensor all = gather_from_all_ranks(generator_state(device), groups);
    saved = all.equal(all[0].expand_as(all)) ? all.narrow(0, 0, 1) : all;
  }
  contents.extras[kCopiesName] = at::scalar_tensor(groups.data().size(), at::kLong);
}

GeneratorLoader::GeneratorLoader(const SafetensorsReader& state,
                                 const ProcessGroupManager& groups) {
  choose(state, c10::kCPU, groups);
  if (!groups.device().is_cpu() && state.tensors().contains(generator_name(groups.device()))) {
    choose(state, groups.device(), groups);
  }
}

void GeneratorLoader::choose(const SafetensorsReader& state, c10::Device device,
                             const ProcessGroupManager& groups) try {
  const at::Tensor all = read_whole(state, generator_name(device));
  const auto copies = read_whole(state, kCopiesName).item<int64_t>();
  TORCH_CHECK(all.dim() == 2 && copies > 0, "it has no valid shape");
  const int64_t ranks = all.size(0);
  const int copy = groups.data().rank();
  const bool same_layout = ranks == groups.world().size() && copies == groups.data().size();
  is_exact_ &= ranks == 1 || same_layout;

  const int64_t row = ranks == 1    ? 0
                      : same_layout ? groups.world().rank()
                                    : copy % copies * (ranks / copies);
  at::Generator trial = at::globalContext().defaultGenerator(device).clone();
  trial.set_state(all[row].clone());
  if (ranks > 1 && copy >= copies) {
    const auto options = at::dtype(at::kLong).device(device);
    trial.set_current_seed(at::randint(INT32_MAX, {}, trial, options).item<int64_t>() + copy);
  }
  states_.emplace_back(device, trial.get_state());
} catch (const c10::Error& error) {
  throw CheckpointError("`" + generator_name(device) + "` is damaged: " + first_line(error));
}

void GeneratorLoader::load() const {
  for (const auto& [device, state] : states_) set_generator_state(device, state);
  if (is_exact_) return;
  TORCH_WARN(
      "load: the ranks had different random states, and the layout has changed. Each copy of ",
      "the model resumes from one saved copy's state, or from a new seed.");
}

}  // namespace shardwise::detail
