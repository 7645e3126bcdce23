#include "transport/local_transports.h"

#include <ATen/Functions.h>

namespace shardwise::detail {
namespace {

using at::Tensor;

class SoloTransport final : public Transport {
 public:
  std::string name() const override { return "none"; }
  void meet(Digest) override {}
  void all_reduce(Digest, const Tensor& in, const Tensor& out, ReduceOp) override { out.copy_(in); }
  void reduce_scatter(Digest, const Tensor& in, Cut, const Tensor& out, ReduceOp) override {
    out.copy_(in);
  }
  void all_gather(Digest, const Tensor& in, const Tensor& out, Cut) override { out.copy_(in); }
  void all_to_all(Digest, const Tensor& in, Cut, const Tensor& out, Cut) override { out.copy_(in); }
  void broadcast(Digest, const Tensor&, int) override {}
};

class StagedTransport final : public Transport {
 public:
  StagedTransport(Transport& host, int rank) : host_(host), rank_(rank) {}

  std::string name() const override { return host_.name(); }
  void meet(Digest digest) override { host_.meet(digest); }

  void all_reduce(Digest digest, const Tensor& in, const Tensor& out, ReduceOp op) override {
    through_host(out, [&](const Tensor& to) { host_.all_reduce(digest, in.cpu(), to, op); });
  }
  void reduce_scatter(Digest digest, const Tensor& in, Cut cut, const Tensor& out,
                      ReduceOp op) override {
    through_host(out,
                 [&](const Tensor& to) { host_.reduce_scatter(digest, in.cpu(), cut, to, op); });
  }
  void all_gather(Digest digest, const Tensor& in, const Tensor& out, Cut cut) override {
    through_host(out, [&](const Tensor& to) { host_.all_gather(digest, in.cpu(), to, cut); });
  }
  void all_to_all(Digest digest, const Tensor& in, Cut in_cut, const Tensor& out,
                  Cut out_cut) override {
    through_host(
        out, [&](const Tensor& to) { host_.all_to_all(digest, in.cpu(), in_cut, to, out_cut); });
  }
  void broadcast(Digest digest, const Tensor& x, int root) override {
    if (root == rank_) return host_.broadcast(digest, x.cpu(), root);
    through_host(x, [&](const Tensor& to) { host_.broadcast(digest, to, root); });
  }

 private:
  template <typename Fill>
  static void through_host(const Tensor& out, Fill fill) {
    const Tensor staged = at::empty(out.sizes(), out.options().device(at::kCPU));
    fill(staged);
    out.copy_(staged);
  }

  Transport& host_;
  int rank_;
};

}  // namespace

std::unique_ptr<Transport> make_solo_transport() { return std::make_unique<SoloTransport>(); }

std::unique_ptr<Transport> make_staged_transport(Transport& host, int rank) {
  return std::make_unique<StagedTransport>(host, rank);
}

}  // namespace shardwise::detail
