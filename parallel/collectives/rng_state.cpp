#include "parallel/collectives/rng_state.h"

#include <ATen/Context.h>

#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {

at::Tensor generator_state(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(c10::Device device, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

RngState::RngState(const std::vector<c10::Device>& devices)
    : states_{{c10::kCPU, generator_state(c10::kCPU)}} {
  for (const c10::Device device : devices) {
    const auto is_it = [&](const auto& entry) { return entry.first == device; };
    if (std::none_of(states_.begin(), states_.end(), is_it)) {
      states_.emplace_back(device, generator_state(device));
    }
  }
}

RngState RngState::again() const {
  RngState now = *this;
  for (auto& [device, state] : now.states_) state = generator_state(device);
  return now;
}

void RngState::broadcast(const Group& group) const {
  for (const auto& entry : states_) broadcast_(entry.second, 0, group);
}

void RngState::seed_generators(uint64_t seed) const {
  for (const auto& entry : states_) {
    at::Generator generator = at::globalContext().defaultGenerator(entry.first);
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

void RngState::restore() const {
  for (const auto& [device, state] : states_) set_generator_state(device, state);
}

}  // namespace shardwise::detail
