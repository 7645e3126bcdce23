#pragma once

// What tests can see of the simulated GPU, beside what gpu.h offers on every GPU.

#include <cstdint>
#include <string>

/// Whether this process runs on the simulated GPU.
bool is_simulated();

/// One of the counters in tests/simulated_gpu/controls.cpp.
int64_t simulated_count(const std::string& name);
