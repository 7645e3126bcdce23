#include "transport/shm/shm_transport.h"

#include <ATen/Parallel.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>
#include <unistd.h>

#include <thread>

#include "kernels/element_of.h"
#include "shardwise/errors.h"
#include "transport/shm/algorithms.h"
#include "util/threads.h"

namespace shardwise::detail {
namespace {

using Blocks = c10::SmallVector<Block, 8>;

std::byte* bytes_of(const at::Tensor& x) { return static_cast<std::byte*>(x.data_ptr()); }

Block whole_block(const at::Tensor& x) { return Block::flat(bytes_of(x), x.nbytes()); }

Blocks split_blocks(const at::Tensor& x, SplitSizes split) {
  Blocks parts(split.sizes.size());
  if (x.numel() == 0) return parts;
  const size_t rows = c10::multiply_integers(x.sizes().slice(0, split.dim));
  const size_t unit = c10::multiply_integers(x.sizes().slice(split.dim + 1)) * x.itemsize();
  std::byte* start = bytes_of(x);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    parts[rank] = {start, rows, split.sizes[rank] * unit, x.size(split.dim) * unit};
    start += parts[rank].row_bytes;
  }
  return parts;
}

Mapping map_region(const Members& members, Region region) {
  Mapping mapping = members.job->registry->segment().map(
      region.offset, ShmBuffers::bytes_for(members.size(), region.capacity));
  if (!mapping) throw Error("cannot map shared memory; raise `ulimit -v`, or use `backend: gloo`");
  return mapping;
}

/// LibTorch's threads, where they have cores to themselves. Otherwise a round would wait for
/// threads that are not running. Each other thread of the program would also get a pool of its own.
CopyThreads libtorch_threads(size_t ranks_on_host) {
  const auto cores =
      static_cast<size_t>(sysconf(_SC_NPROCESSORS_ONLN));  // a rank may be pinned to fewer
  const auto count = [=, owner = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != owner) return 1;
    return ranks_on_host * at::get_num_threads() <= cores ? at::get_num_threads() : 1;
  };
  return {count, run_on_threads};
}

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Members& members, Region region)
      : job_(members.job),
        offset_(region.offset),
        mapping_(map_region(members, region)),
        buffers_(mapping_.get(), region.capacity, members.rank, members.ranks, *job_->detector),
        algorithms_(buffers_, libtorch_threads(members.job->registry->ranks().size())) {}

  ~ShmTransport() override {
    if (buffers_.leave()) job_->registry->segment().release(offset_, mapping_.get_deleter().bytes);
  }

  std::string name() const override { return "shm"; }

  bool shares_memory() const override { return true; }
  bool gathers_in_place() const override { return true; }
  Clock::duration waited() const override { return buffers_.waited(); }
  void checked_barrier(Fingerprint fingerprint) override { buffers_.exchange(fingerprint); }

  void all_reduce(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  ReduceOp op) override {
    algorithms_.all_reduce(fingerprint, whole_block(in), bytes_of(out), kernel(in, op));
  }

  void reduce_scatter(Fingerprint fingerprint, const at::Tensor& in, SplitSizes split,
                      const at::Tensor& out, ReduceOp op) override {
    const Blocks parts = split_blocks(in, split);
    algorithms_.reduce_scatter(fingerprint, parts, bytes_of(out), kernel(in, op));
  }

  void all_gather(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  SplitSizes split) override {
    const Blocks parts = split_blocks(out, split);
    algorithms_.all_gather(fingerprint, whole_block(in), parts);
  }

  void all_to_all(Fingerprint fingerprint, const at::Tensor& in, SplitSizes in_split,
                  const at::Tensor& out, SplitSizes out_split) override {
    const Blocks sent = split_blocks(in, in_split);
    const Blocks received = split_blocks(out, out_split);
    algorithms_.all_to_all(fingerprint, sent, received);
  }

  void broadcast(Fingerprint fingerprint, const at::Tensor& x, int root) override {
    Blocks parts(buffers_.size());
    parts[root] = whole_block(x);
    algorithms_.all_gather(fingerprint, parts[buffers_.rank()], parts);
  }

 private:
  Kernel kernel(const at::Tensor& x, ReduceOp op) const {
    return kernels_.find(element_of(x.scalar_type()), op);
  }

  std::shared_ptr<Job> job_;
  size_t offset_;
  Mapping mapping_;
  ShmBuffers buffers_;
  ShmAlgorithms algorithms_;
  KernelSet kernels_ = kernel_sets().front();
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Members& members, Region region) {
  return std::make_unique<ShmTransport>(members, region);
}

}  // namespace shardwise::detail
