#pragma once

#include "parallel/collectives/wire_format.h"
#include "parallel/groups/communicator.h"

// Large calls, a few megabytes at a time. Transports take contiguous tensors of a few dtypes, and
// some copy them too. On a large tensor each such copy would cost as much memory as the tensor.
// Here a tensor may have any strides, and only one window of it is ever copied.
namespace shardwise::detail {

/// Whether a call is too large to copy. `values` is the size of its largest tensor, of the dtype of
/// `x`, and must be the same on all ranks.
bool is_large(const at::Tensor& x, int64_t values);

/// Whether the call must go in windows. All ranks get the same answer. `wire` is a reduction's.
bool needs_windows(CallContext& call, const at::Tensor& x, int64_t values,
                   const WireFormat* wire = nullptr, bool is_all_reduce = false);

/// An uninitialized result of the dtype and device of `like`.
at::Tensor new_result(const at::Tensor& like, at::IntArrayRef shape, at::MemoryFormat format);

// Each list of parts has one tensor for each rank.
using Parts = std::vector<at::Tensor>;

/// `out` may be `in`.
void all_reduce_in_windows(CallContext& call, const WireFormat& wire, const at::Tensor& in,
                           const at::Tensor& out);
void reduce_scatter_in_windows(CallContext& call, const WireFormat& wire, const Parts& in,
                               const at::Tensor& out);
void all_gather_in_windows(CallContext& call, const at::Tensor& in, const Parts& out);
/// No rank sends more than `longest` values to any other.
void all_to_all_in_windows(CallContext& call, const Parts& in, const Parts& out, int64_t longest);
void broadcast_in_windows(CallContext& call, const at::Tensor& x, int root);

}  // namespace shardwise::detail
