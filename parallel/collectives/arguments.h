#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/partition.h"
#include "util/require.h"

// Checks of a call's arguments, shared by collectives and primitives.
namespace shardwise::detail {

/// `x` must be a defined, dense tensor that has values.
void check_tensor(const at::Tensor& x);
/// `dim` counted from the front.
int64_t wrap_dim(int64_t dim, at::IntArrayRef shape);
/// How to cut `length` over `ranks`: as `given`, which must fit, or else evenly.
Partition partition_to_split(const OptionalPartition& given, int64_t length, int ranks);
/// `given` must have `ranks` lengths, and this rank's must equal `length`.
void check_partition_to_join(const Partition& given, int64_t length, int rank, int ranks);

/// Every value must be from 0 to `count` - 1. On a GPU the check runs there, so that the host need
/// not wait, and a failure is a device-side assertion, as in the stock layers.
void check_indices(const at::Tensor& indices, int64_t count, const char* what);

/// For the scope of a call whose `x` may come from different code on each rank. If only some ranks
/// recorded it for backward, they would wait there for the others.
std::string_view gradient_note(const at::Tensor& x);

/// The memory format for results computed from `x`. It detects channels-last in empty tensors too.
at::MemoryFormat format_of(const at::Tensor& x);

}  // namespace shardwise::detail
