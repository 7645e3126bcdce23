#include "parallel/collectives/windows.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// The values in one window, over all ranks' parts. A GPU needs more to keep its links busy.
int64_t window_values(const Tensor& x) {
  return (x.is_cpu() ? int64_t{8} << 20 : int64_t{128} << 20) / x.element_size();
}

/// Calls `visit(box, values before it)` for the views of `x` that make up `count` of its values,
/// from number `first` on in row-major order.
template <typename Visit>
void for_each_box(const Tensor& x, int64_t first, int64_t count, int64_t done, const Visit& visit) {
  if (count == 0) return;
  if (x.dim() <= 1 || x.is_contiguous()) return visit(x.view(-1).narrow(0, first, count), done);
  const int64_t row = x.numel() / x.size(0);
  const int64_t head = std::min(count, (row - first % row) % row);
  const int64_t rows = (count - head) / row;
  const int64_t tail = count - head - rows * row;
  const int64_t first_row = (first + head) / row;
  if (head > 0) for_each_box(x[first / row], first % row, head, done, visit);
  if (rows > 0) visit(x.narrow(0, first_row, rows), done + head);
  if (tail > 0) for_each_box(x[first_row + rows], 0, tail, done + count - tail, visit);
}

/// The values from `first` on of each of several parts, at most `length` of each.
class Window {
 public:
  Window(Parts parts, int64_t first, int64_t length) : parts_(std::move(parts)), first_(first) {
    for (const Tensor& part : parts_)
      counts_.push_back(std::clamp<int64_t>(part.numel() - first, 0, length));
  }

  SplitSizes split() const { return {0, counts_}; }

  /// A flat tensor for the values: a view of them if that is possible, or else new memory.
  Tensor buffer() const {
    if (is_view()) return parts_[0].view(-1).narrow(0, first_, counts_[0]);
    return new_like(parts_[0], {c10::sum_integers(counts_)});
  }

  Tensor read() const {
    Tensor flat = buffer();
    if (!is_view()) pair_up(flat, [](const Tensor& box, const Tensor& slot) { slot.copy_(box); });
    return flat;
  }

  /// It copies nothing if `flat` is the view that `buffer` gave.
  void write(const Tensor& flat) const {
    if (is_view() && flat.is_alias_of(parts_[0])) return;
    pair_up(flat, [](const Tensor& box, const Tensor& slot) { box.copy_(slot); });
  }

 private:
  bool is_view() const { return parts_.size() == 1 && counts_[0] > 0 && is_dense(parts_[0]); }

  template <typename Copy>
  void pair_up(const Tensor& flat, const Copy& copy) const {
    int64_t offset = 0;
    for (size_t i = 0; i < parts_.size(); ++i) {
      for_each_box(parts_[i], first_, counts_[i], offset, [&](const Tensor& box, int64_t done) {
        copy(box, flat.narrow(0, done, box.numel()).view(box.sizes()));
      });
      offset += counts_[i];
    }
  }

  Parts parts_;
  int64_t first_;
  std::vector<int64_t> counts_;
};

int64_t longest_of(const Parts& parts) {
  return std::ranges::max(parts, {}, &Tensor::numel).numel();
}

/// Calls `send(fingerprint, first, length)` for each window of `parts` parts, the longest of which
/// has `values` values. Only the first window compares the ranks' calls, so there is one even
/// without values.
template <typename Send>
void for_each_window(const CallContext& call, const Tensor& like, int64_t values, int parts,
                     const Send& send) {
  const int64_t length = std::max<int64_t>(1024, window_values(like) / parts);
  for (int64_t first = 0; first == 0 || first < values; first += length) {
    send(first == 0 ? call.fingerprint() : kUnchecked, first, length);
  }
}

}  // namespace

bool is_large(const Tensor& x, int64_t values) { return values > 2 * window_values(x); }

bool needs_windows(CallContext& call, const Tensor& x, int64_t values, const WireFormat* wire,
                   bool is_all_reduce) {
  if (!is_large(x, values)) return false;
  if (wire != nullptr && !wire->is_direct()) return true;
  const Transport& transport = call.transport_for(x);
  if (is_all_reduce ? transport.all_reduce_copies(x, wire->op()) : transport.copies()) return true;
  // The ranks' strides may differ, and asking costs little beside a call of this size.
  const bool is_plain = is_dense(x) && format_of(x) == at::MemoryFormat::Contiguous;
  return std::ranges::count(gather_number(call, is_plain ? 1 : 0), 0) > 0;
}

Tensor new_result(const Tensor& like, at::IntArrayRef shape, at::MemoryFormat format) {
  if (format == at::MemoryFormat::Contiguous) return new_like(like, shape);
  return at::empty(shape, like.options().memory_format(format));
}

void all_reduce_in_windows(CallContext& call, const WireFormat& wire, const Tensor& in,
                           const Tensor& out) {
  for_each_window(call, in, in.numel(), 1, [&](Fingerprint call_id, int64_t first, int64_t length) {
    const Window target({out}, first, length);
    const Tensor values = wire.encode(Window({in}, first, length).read());
    // The caller's input stays as it is, unless it is the output too.
    const Tensor sums = in.is_same(out) || !values.is_alias_of(in) ? values
                        : wire.is_direct() ? target.buffer()
                                           : new_like(values, values.sizes());
    call.transport_for(in).all_reduce(call_id, values, sums, wire.op());
    target.write(wire.decode(sums));
  });
}

void reduce_scatter_in_windows(CallContext& call, const WireFormat& wire, const Parts& in,
                               const Tensor& out) {
  const auto send = [&](Fingerprint call_id, int64_t first, int64_t length) {
    const Window source(in, first, length);
    const Window target({out}, first, length);
    const Tensor values = wire.encode(source.read());
    const Tensor sums = wire.is_direct() ? target.buffer() : new_like(values, target.split().sizes);
    call.transport_for(out).reduce_scatter(call_id, values, source.split(), sums, wire.op());
    target.write(wire.decode(sums));
  };
  for_each_window(call, out, longest_of(in), call.size(), send);
}

void all_gather_in_windows(CallContext& call, const Tensor& in, const Parts& out) {
  const auto send = [&](Fingerprint call_id, int64_t first, int64_t length) {
    const Window target(out, first, length);
    const Tensor flat = target.buffer();
    call.transport_for(in).all_gather(call_id, Window({in}, first, length).read(), flat,
                                      target.split());
    target.write(flat);
  };
  for_each_window(call, in, longest_of(out), call.size(), send);
}

void all_to_all_in_windows(CallContext& call, const Parts& in, const Parts& out, int64_t longest) {
  const auto send = [&](Fingerprint call_id, int64_t first, int64_t length) {
    const Window source(in, first, length);
    const Window target(out, first, length);
    const Tensor flat = target.buffer();
    call.transport_for(flat).all_to_all(call_id, source.read(), source.split(), flat,
                                        target.split());
    target.write(flat);
  };
  for_each_window(call, out[0], longest, call.size(), send);
}

void broadcast_in_windows(CallContext& call, const Tensor& x, int root) {
  for_each_window(call, x, x.numel(), 1, [&](Fingerprint call_id, int64_t first, int64_t length) {
    const Window window({x}, first, length);
    const Tensor flat = call.rank() == root ? window.read() : window.buffer();
    call.transport_for(x).broadcast(call_id, flat, root);
    if (call.rank() != root) window.write(flat);
  });
}

}  // namespace shardwise::detail
