#pragma once

// For tests on a GPU. gpu_cuda.cpp defines these for a real one, and gpu_simulated.cpp otherwise.

#include <cstdint>
#include <functional>

/// Queues a kernel that takes about this long on the current stream.
void keep_gpu_busy(double seconds);

/// How often `step` makes the host wait for a GPU, in its backward passes too.
int64_t count_host_waits(const std::function<void()>& step);
