#include "transport/shm/shm_transport.h"

#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include "shardwise/errors.h"
#include "transport/shm/algorithms.h"

namespace shardwise::detail {
namespace {

using Blocks = c10::SmallVector<Block, 8>;

Element element_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kByte:
      return Element::UInt8;
    case at::kChar:
      return Element::Int8;
    case at::kShort:
      return Element::Int16;
    case at::kInt:
      return Element::Int32;
    case at::kLong:
      return Element::Int64;
    case at::kHalf:
      return Element::Half;
    case at::kBFloat16:
      return Element::BFloat16;
    case at::kFloat:
      return Element::Float;
    case at::kDouble:
      return Element::Double;
    case at::kComplexFloat:
      return Element::ComplexFloat;
    case at::kComplexDouble:
      return Element::ComplexDouble;
    default:
      TORCH_INTERNAL_ASSERT(false, "no kernel for ", dtype);
  }
}

std::byte* bytes_of(const at::Tensor& x) { return static_cast<std::byte*>(x.data_ptr()); }

Block whole_block(const at::Tensor& x) { return Block::flat(bytes_of(x), x.nbytes()); }

Blocks cut_blocks(const at::Tensor& x, Cut cut) {
  Blocks parts(cut.sizes.size());
  if (x.numel() == 0) return parts;
  const size_t rows = c10::multiply_integers(x.sizes().slice(0, cut.dim));
  const size_t unit = c10::multiply_integers(x.sizes().slice(cut.dim + 1)) * x.itemsize();
  std::byte* start = bytes_of(x);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    parts[rank] = {start, rows, cut.sizes[rank] * unit, x.size(cut.dim) * unit};
    start += parts[rank].row_bytes;
  }
  return parts;
}

Mapping map_region(const Members& members, Region region) {
  Mapping mapping = members.job->board->segment().map(
      region.offset, Mailboxes::bytes_for(members.size(), region.capacity));
  if (!mapping) throw Error("cannot map shared memory; raise `ulimit -v`, or use `backend: gloo`");
  return mapping;
}

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Members& members, Region region)
      : job_(members.job),
        offset_(region.offset),
        mapping_(map_region(members, region)),
        boxes_(mapping_.get(), region.capacity, members.rank, members.ranks, *job_->health),
        algorithms_(boxes_) {}

  ~ShmTransport() override {
    if (boxes_.leave()) job_->board->segment().release(offset_, mapping_.get_deleter().bytes);
  }

  std::string name() const override { return "shm"; }

  Clock::duration waited() const override { return boxes_.waited(); }
  void meet(Digest digest) override { boxes_.exchange(digest); }

  void all_reduce(Digest digest, const at::Tensor& in, const at::Tensor& out,
                  ReduceOp op) override {
    algorithms_.all_reduce(digest, whole_block(in), bytes_of(out), kernel(in, op));
  }

  void reduce_scatter(Digest digest, const at::Tensor& in, Cut cut, const at::Tensor& out,
                      ReduceOp op) override {
    const Blocks parts = cut_blocks(in, cut);
    algorithms_.reduce_scatter(digest, parts, bytes_of(out), kernel(in, op));
  }

  void all_gather(Digest digest, const at::Tensor& in, const at::Tensor& out, Cut cut) override {
    const Blocks parts = cut_blocks(out, cut);
    algorithms_.all_gather(digest, whole_block(in), parts);
  }

  void all_to_all(Digest digest, const at::Tensor& in, Cut in_cut, const at::Tensor& out,
                  Cut out_cut) override {
    const Blocks sent = cut_blocks(in, in_cut);
    const Blocks received = cut_blocks(out, out_cut);
    algorithms_.all_to_all(digest, sent, received);
  }

  void broadcast(Digest digest, const at::Tensor& x, int root) override {
    Blocks parts(boxes_.size());
    parts[root] = whole_block(x);
    algorithms_.all_gather(digest, parts[boxes_.rank()], parts);
  }

 private:
  Kernel kernel(const at::Tensor& x, ReduceOp op) const {
    return kernels_.find(element_of(x.scalar_type()), op);
  }

  std::shared_ptr<Job> job_;
  size_t offset_;
  Mapping mapping_;
  Mailboxes boxes_;
  ShmAlgorithms algorithms_;
  KernelSet kernels_ = kernel_sets().front();
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Members& members, Region region) {
  return std::make_unique<ShmTransport>(members, region);
}

}  // namespace shardwise::detail
