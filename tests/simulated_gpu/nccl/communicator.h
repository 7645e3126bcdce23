#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <optional>

#include "simulated_gpu/device/streams.h"
#include "simulated_gpu/nccl/sockets.h"

namespace simulated {

/// The life of one NCCL communicator under ProcessGroupNCCL: connecting, launching kernels on its
/// own stream, the watchdog's timeout, aborting and shutting down.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// As `Sockets::exchange`. It returns false after an abort.
  using Exchange = std::function<bool(at::TensorList sent, at::TensorList received)>;
  /// A collective's kernel, which gets its tensors as flat CPU tensors.
  using Body = std::function<void(const at::Tensor& in, const at::Tensor& out, const Exchange&)>;

  Communicator(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
               std::chrono::milliseconds timeout);

  void connect(c10::Device device);
  /// Queues `body` and returns at once. `name` and `detail` must be the same on all ranks. Without
  /// `async_op` the kernel goes on the current stream, and the result is null.
  c10::intrusive_ptr<c10d::Work> launch(const char* name, int detail, const at::Tensor& in,
                                        const at::Tensor& out, bool async_op, Body body);

  c10d::ErrorType error() const { return error_; }
  /// Kernels that are queued or running end, and leave their outputs unfinished.
  void abort() { closed_ = true; }
  /// Waits for the kernels, however long they take.
  void shut_down();
  bool is_closed() const { return closed_; }

 private:
  void on_timeout();

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::chrono::milliseconds timeout_;
  int error_handling_;
  std::optional<Sockets> sockets_;
  std::optional<c10::Stream> stream_;
  std::optional<Launch> last_launch_;
  std::atomic<bool> closed_ = false;
  std::atomic<c10d::ErrorType> error_ = c10d::ErrorType::SUCCESS;
};

}  // namespace simulated
