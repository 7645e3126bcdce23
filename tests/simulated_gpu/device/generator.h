#pragma once

#include <ATen/core/Generator.h>

namespace simulated {

/// As a real one, its state is a seed and an offset, and it draws other values than the CPU's
/// generator does from the same seed.
at::Generator make_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);

/// Advances a generator from `make_generator`, and returns a CPU generator for one kernel's draws.
at::Generator next_draws(at::Generator generator);

}  // namespace simulated
