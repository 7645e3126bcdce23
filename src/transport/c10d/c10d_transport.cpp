// c10d backends differ in the dtypes they support, in rounding and in their handling of NaN. So
// data is sent as bytes, and the backend reduces only in the cases where all backends agree.
// Otherwise each rank receives its part from every rank and reduces it locally in rank order, which
// sends no more bytes.
//
// Scratch tensors come from the page pool. The C library reuses large aligned blocks poorly, so a
// call in many windows would grow its heap by many times a window.

#include "transport/c10d/c10d_transport.h"

#include <ATen/Functions.h>

#include <algorithm>

#include "memory/pooled_tensor.h"
#include "transport/parts.h"

namespace shardwise::detail {
namespace {

/// Up to this many bytes over all ranks, an all-reduce is faster as one all-gather and a local
/// reduction than as a reduce-scatter and an all-gather.
constexpr int64_t kGatherLimit = 64 << 10;

/// Views a contiguous tensor as 1-D bytes. Every tensor that a backend gets is detached: the
/// backend may hold on to it, and its autograd graph would then keep the group alive in a cycle.
at::Tensor as_bytes(const at::Tensor& x) {
  return x.detach().as_strided({x.numel()}, {1}).view(at::kByte);
}

/// The parts of `x` one after another, in one dimension.
at::Tensor packed(const at::Tensor& x, SplitSizes split) {
  if (parts_are_contiguous(x, split)) return x.view(-1);
  at::Tensor flat = new_like(x, {x.numel()});
  pack(parts_of(x, split), flat);
  return flat;
}

std::vector<int64_t> part_bytes(const at::Tensor& x, SplitSizes split) {
  const auto unit = x.numel() == 0 ? 0 : static_cast<int64_t>(x.nbytes()) / x.size(split.dim);
  std::vector<int64_t> bytes;
  for (const int64_t size : split.sizes) bytes.push_back(size * unit);
  return bytes;
}

/// Reduces the rows of `rows`, which it may overwrite, into `out`.
void reduce_rows(const at::Tensor& rows, const at::Tensor& out, ReduceOp op) {
  at::Tensor total = widened(rows[0]);
  for (int64_t row = 1; row < rows.size(0); ++row) {
    const at::Tensor next = rows.is_cpu() ? widened(rows[row]) : rows[row];
    if (op == ReduceOp::Min) {
      at::minimum_out(total, total, next);
    } else if (op == ReduceOp::Max) {
      at::maximum_out(total, total, next);
    } else if (op == ReduceOp::Product) {
      total.mul_(next);
    } else {
      total.add_(next);
    }
  }
  if (op == ReduceOp::Mean) total.div_(rows.size(0));
  out.view(-1).copy_(total);
}

class C10dTransport final : public Transport {
 public:
  C10dTransport(std::unique_ptr<C10dConnection> connection, int rank, int size,
                bool reduce_in_float32)
      : connection_(std::move(connection)),
        rank_(rank),
        size_(size),
        reduce_in_float32_(reduce_in_float32) {}

  std::string name() const override { return connection_->name(); }

  bool copies() const override { return true; }
  bool all_reduce_copies(const at::Tensor& in, ReduceOp op) const override {
    return !backend_can_sum(in, op);
  }

  Clock::duration waited() const override { return connection_->waited(); }
  void checked_barrier(Fingerprint fingerprint) override {
    connection_->checked_barrier(fingerprint);
  }

  void all_reduce(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  ReduceOp op) override {
    check_fingerprint(fingerprint);
    if (in.numel() == 0) return;
    if (static_cast<int64_t>(in.nbytes()) * size_ <= kGatherLimit && !prefers_backend_sum(in, op)) {
      const at::Tensor rows = new_like(in, {size_, in.numel()});
      all_gather_bytes(in, rows);
      reduce_rows(rows, out, op);
    } else if (backend_can_sum(in, op)) {
      if (!out.is_same(in)) out.copy_(in);
      connection_->run([tensors = std::vector{out.detach().view(-1)}](
                           c10d::Backend& backend) mutable { return backend.allreduce(tensors); });
      if (op == ReduceOp::Mean) out.div_(size_);
    } else {
      const std::vector<int64_t> sizes = even_lengths(in.numel(), size_);
      const at::Tensor slice = new_like(in, {sizes[rank_]});
      reduce_scatter(kUnchecked, in.view(-1), {0, sizes}, slice, op);
      all_gather(kUnchecked, slice, out.view(-1), {0, sizes});
    }
  }

  void reduce_scatter(Fingerprint fingerprint, const at::Tensor& in, SplitSizes split,
                      const at::Tensor& out, ReduceOp op) override {
    check_fingerprint(fingerprint);
    if (in.numel() == 0) return;
    at::Tensor sent = packed(in.detach(), split);
    if (prefers_backend_sum(in, op) && is_even(split)) {
      connection_->run([sent, flat = out.detach().view(-1)](c10d::Backend& backend) mutable {
        return backend._reduce_scatter_base(flat, sent);
      });
      if (op == ReduceOp::Mean) out.div_(size_);
      return;
    }
    const at::Tensor rows = new_like(in, {size_, out.numel()});
    all_to_all_bytes(sent, part_bytes(in, split), rows,
                     std::vector(size_, static_cast<int64_t>(out.nbytes())));
    reduce_rows(rows, out, op);
  }

  void all_gather(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  SplitSizes split) override {
    check_fingerprint(fingerprint);
    if (out.numel() == 0) return;
    if (is_even(split) && parts_are_contiguous(out, split)) return all_gather_bytes(in, out);
    const int64_t pitch = out.numel() / out.size(split.dim) *
                          *std::max_element(split.sizes.begin(), split.sizes.end());
    at::Tensor padded = in;
    if (in.numel() < pitch) {
      padded = new_like(in, {pitch});
      as_bytes(padded).zero_();
      padded.narrow(0, 0, in.numel()).copy_(in.view(-1));
    }
    const at::Tensor flat = new_like(in, {size_ * pitch});
    all_gather_bytes(padded, flat);
    unpack(flat, parts_of(out, split), pitch);
  }

  void all_to_all(Fingerprint fingerprint, const at::Tensor& in, SplitSizes in_split,
                  const at::Tensor& out, SplitSizes out_split) override {
    check_fingerprint(fingerprint);
    const bool direct = parts_are_contiguous(out, out_split);
    const at::Tensor flat = direct ? out : new_like(out, {out.numel()});
    all_to_all_bytes(packed(in, in_split), part_bytes(in, in_split), flat,
                     part_bytes(out, out_split));
    if (!direct) unpack(flat, parts_of(out, out_split));
  }

  void broadcast(Fingerprint fingerprint, const at::Tensor& x, int root) override {
    check_fingerprint(fingerprint);
    if (x.numel() == 0) return;
    connection_->run([tensors = std::vector{as_bytes(x)}, root](c10d::Backend& backend) mutable {
      c10d::BroadcastOptions options;
      options.rootRank = root;
      return backend.broadcast(tensors, options);
    });
  }

 private:
  void check_fingerprint(Fingerprint fingerprint) {
    if (fingerprint != kUnchecked) connection_->checked_barrier(fingerprint);
  }

  bool backend_can_sum(const at::Tensor& x, ReduceOp op) const {
    if (op != ReduceOp::Sum && op != ReduceOp::Mean) return false;
    const auto dtype = x.scalar_type();
    if (dtype == at::kHalf || dtype == at::kBFloat16) return !reduce_in_float32_;
    return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kInt || dtype == at::kLong;
  }

  /// Whether the backend's own sum is the best choice at every size.
  bool prefers_backend_sum(const at::Tensor& x, ReduceOp op) const {
    return connection_->has_reduce_scatter() && backend_can_sum(x, op);
  }

  void all_gather_bytes(const at::Tensor& in, const at::Tensor& out) {
    connection_->run([in = as_bytes(in), out = as_bytes(out)](c10d::Backend& backend) mutable {
      return backend._allgather_base(out, in);
    });
  }

  void all_to_all_bytes(const at::Tensor& in, std::vector<int64_t> sent, const at::Tensor& out,
                        std::vector<int64_t> received) {
    connection_->run([in = as_bytes(in), out = as_bytes(out), sent = std::move(sent),
                      received = std::move(received)](c10d::Backend& backend) mutable {
      return backend.alltoall_base(out, in, received, sent);
    });
  }

  std::unique_ptr<C10dConnection> connection_;
  int rank_;
  int size_;
  bool reduce_in_float32_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(std::unique_ptr<C10dConnection> connection, int rank,
                                               int size, bool reduce_in_float32) {
  return std::make_unique<C10dTransport>(std::move(connection), rank, size, reduce_in_float32);
}

}  // namespace shardwise::detail
