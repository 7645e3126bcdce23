#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>

namespace shardwise {

/// Shardwise's collectives for CPU tensors, for code that is written against c10d. It takes the
/// place of a `c10d::ProcessGroupGloo`, and needs no `ProcessGroupManager`.
///
/// All `size` ranks call it with the same store, and it returns once they have. `timeout` is the
/// longest that a rank waits for another. Failed calls throw the errors of `shardwise/errors.h`.
///
///     auto backend = sw::make_c10d_backend(store, rank, size, std::chrono::minutes(10));
///     backend->allreduce(tensors)->wait();
c10::intrusive_ptr<c10d::Backend> make_c10d_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    int rank, int size,
                                                    std::chrono::milliseconds timeout);

}  // namespace shardwise
