#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// Where an operator on CUDA tensors behaves otherwise than its CPU kernel does.
namespace simulated {

/// Whether `op` accepts the CPU tensor `x` as `argument`, beside CUDA tensors.
bool accepts_cpu_tensor(const c10::OperatorHandle& op, const c10::Argument& argument,
                        const at::Tensor& x);

/// Whether the host must wait for the stream to run `op` on these arguments.
bool needs_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Throws where CUDA's kernel would fail, and the CPU's would not.
void check_kernel_exists(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace simulated
