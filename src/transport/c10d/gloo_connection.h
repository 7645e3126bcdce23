#pragma once

#include <memory>

#include "transport/c10d/c10d_connection.h"
#include "transport/job.h"
#include "transport/transport.h"

namespace shardwise::detail {

/// Gloo for CPU tensors. It opens no socket until its first use.
class GlooConnection : public C10dConnection {
 public:
  /// For sends and receives, which `run` cannot start. Null before the first use.
  virtual c10::intrusive_ptr<c10d::Backend> backend() const = 0;
};

std::unique_ptr<GlooConnection> make_gloo_connection(const Members& members);
std::unique_ptr<Transport> make_gloo_transport(const Members& members, bool reduce_in_float32);

}  // namespace shardwise::detail
