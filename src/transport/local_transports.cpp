#include "transport/local_transports.h"

#include <ATen/Functions.h>

namespace shardwise::detail {
namespace {

using at::Tensor;

class SingleRankTransport final : public Transport {
 public:
  std::string name() const override { return "none"; }
  void checked_barrier(Fingerprint) override {}
  void all_reduce(Fingerprint, const Tensor& in, const Tensor& out, ReduceOp) override {
    out.copy_(in);
  }
  void reduce_scatter(Fingerprint, const Tensor& in, SplitSizes, const Tensor& out,
                      ReduceOp) override {
    out.copy_(in);
  }
  void all_gather(Fingerprint, const Tensor& in, const Tensor& out, SplitSizes) override {
    out.copy_(in);
  }
  void all_to_all(Fingerprint, const Tensor& in, SplitSizes, const Tensor& out,
                  SplitSizes) override {
    out.copy_(in);
  }
  void broadcast(Fingerprint, const Tensor&, int) override {}
};

class StagedTransport final : public Transport {
 public:
  StagedTransport(Transport& host, int rank) : host_(host), rank_(rank) {}

  std::string name() const override { return host_.name(); }
  bool copies() const override { return true; }
  void checked_barrier(Fingerprint fingerprint) override { host_.checked_barrier(fingerprint); }

  void all_reduce(Fingerprint fingerprint, const Tensor& in, const Tensor& out,
                  ReduceOp op) override {
    through_host(out, [&](const Tensor& to) { host_.all_reduce(fingerprint, in.cpu(), to, op); });
  }
  void reduce_scatter(Fingerprint fingerprint, const Tensor& in, SplitSizes split,
                      const Tensor& out, ReduceOp op) override {
    through_host(
        out, [&](const Tensor& to) { host_.reduce_scatter(fingerprint, in.cpu(), split, to, op); });
  }
  void all_gather(Fingerprint fingerprint, const Tensor& in, const Tensor& out,
                  SplitSizes split) override {
    through_host(out,
                 [&](const Tensor& to) { host_.all_gather(fingerprint, in.cpu(), to, split); });
  }
  void all_to_all(Fingerprint fingerprint, const Tensor& in, SplitSizes in_split, const Tensor& out,
                  SplitSizes out_split) override {
    through_host(out, [&](const Tensor& to) {
      host_.all_to_all(fingerprint, in.cpu(), in_split, to, out_split);
    });
  }
  void broadcast(Fingerprint fingerprint, const Tensor& x, int root) override {
    if (root == rank_) return host_.broadcast(fingerprint, x.cpu(), root);
    through_host(x, [&](const Tensor& to) { host_.broadcast(fingerprint, to, root); });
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

std::unique_ptr<Transport> make_single_rank_transport() {
  return std::make_unique<SingleRankTransport>();
}

std::unique_ptr<Transport> make_staged_transport(Transport& host, int rank) {
  return std::make_unique<StagedTransport>(host, rank);
}

}  // namespace shardwise::detail
