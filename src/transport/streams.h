#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace shardwise::detail {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Makes `waiting` wait, on the device, for all that is now queued on `awaited`.
inline void order_streams(c10::Stream awaited, c10::Stream waiting) {
  c10::Event event(awaited.device_type());
  event.record(awaited);
  event.block(waiting);
}

/// Keeps the caching allocator from reusing `x`'s memory while `stream` may still use it.
inline void mark_used_on(const at::Tensor& x, c10::Stream stream) {
  if (!x.defined() || !x.has_storage() || x.device() != stream.device()) return;
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(x.storage().data_ptr(), stream);
}

}  // namespace shardwise::detail
