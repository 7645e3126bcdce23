#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <string>

#include "transport/c10d/c10d_connection.h"
#include "transport/job.h"
#include "transport/transport.h"

// nccl_connection.cpp defines these when LibTorch has NCCL, and nccl_absent.cpp when it does not.
namespace shardwise::detail {

bool nccl_is_built();

/// Text that is the same for two ranks exactly when they use the same GPU. Empty if unknown.
std::string gpu_identity(c10::Device device);

/// One rank's NCCL communicators for one job, which are watched and shut down together.
class NcclCommunicators;
std::shared_ptr<NcclCommunicators> make_nccl_communicators(const Members& world, c10::Device device,
                                                           bool share_gpus);

/// NCCL for the CUDA tensors of the group named `group`. It connects on first use. Calls are
/// compared over `host`.
std::unique_ptr<C10dConnection> make_nccl_connection(
    const std::shared_ptr<NcclCommunicators>& communicators, const std::string& group,
    const Members& members, Transport& host);

}  // namespace shardwise::detail
