#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace simulated {

/// A CPU tensor over the bytes of the dense device tensor `x`.
at::Tensor host_view(const at::Tensor& x);

/// The dense tensors that hold the data of `x`: itself, or its indices and values.
std::vector<at::Tensor> dense_parts(const at::Tensor& x);

/// Takes one operator's tensors to the CPU and its results back, without copying. Tensors that are
/// the same, or share memory, on one side do so on the other too.
class HostViews {
 public:
  explicit HostViews(c10::Device device) : device_(device) {}

  at::Tensor to_host(const at::Tensor& x);
  at::Tensor to_device(const at::Tensor& result);
  /// Gives `x` the shape and memory that the operator has given its view.
  void update(const at::Tensor& x);

 private:
  c10::Storage device_storage(const c10::Storage& host);

  c10::Device device_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;  // on the device, on the host
  std::vector<c10::Storage> storages_;                      // on the device
};

}  // namespace simulated
