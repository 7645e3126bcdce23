#pragma once

// The part of LibTorch's class of this name that Shardwise uses.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

// The real header gets these from nccl.h.
#define NCCL_MAJOR 2
#define NCCL_MINOR 28
#define NCCL_PATCH 9

namespace simulated {
class Communicator;
}

namespace c10d {

class ProcessGroupNCCL : public Backend {
 public:
  struct Options : Backend::Options {
    Options() : Backend::Options("nccl", std::chrono::minutes(10)) {}
    static c10::intrusive_ptr<Options> create() { return c10::make_intrusive<Options>(); }
  };
  using WorkPointer = c10::intrusive_ptr<Work>;

  ProcessGroupNCCL(c10::intrusive_ptr<Store> store, int rank, int size,
                   const c10::intrusive_ptr<Options>& options);
  ~ProcessGroupNCCL() override;

  const std::string getBackendName() const override { return "nccl"; }
  void eagerConnectSingleDevice(at::Device device) override;
  ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  WorkPointer allreduce(std::vector<at::Tensor>& tensors,
                        const AllreduceOptions& options = {}) override;
  WorkPointer broadcast(std::vector<at::Tensor>& tensors,
                        const BroadcastOptions& options = {}) override;
  WorkPointer _allgather_base(at::Tensor& out, at::Tensor& in,
                              const AllgatherOptions& options = {}) override;
  WorkPointer _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                                   const ReduceScatterOptions& options = {}) override;
  WorkPointer alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_sizes,
                            std::vector<int64_t>& in_sizes,
                            const AllToAllOptions& options = {}) override;

 private:
  std::shared_ptr<simulated::Communicator> communicator_;
};

}  // namespace c10d
