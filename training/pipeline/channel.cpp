#include "training/pipeline/channel.h"

#include "parallel/collectives/point_to_point.h"

namespace shardwise::detail {
namespace {

constexpr size_t kMaxSendsUnderWay = 2;

Group channel_with(const Group& pipeline, int peer, const std::string& what) {
  return subgroup(pipeline, {std::min(peer, pipeline.rank()), std::max(peer, pipeline.rank())},
                  what);
}

std::string about_micro_batch(int index) { return concat("micro-batch ", index); }

}  // namespace

Sender::Sender(const Group& pipeline, int to, const std::string& what)
    : pair_(channel_with(pipeline, to, what)) {}

void Sender::send(std::vector<at::Tensor> tensors) {
  for (; started_.size() >= kMaxSendsUnderWay; started_.pop_front()) started_.front()->wait();
  int64_t bytes = 0;
  for (at::Tensor& x : tensors) {
    bytes += value_bytes(x);
    // The stage goes on meanwhile, and may read the original on another stream, or overwrite it.
    if (x.defined()) x = x.detach().clone().set_requires_grad(x.requires_grad());
  }
  auto body = [tensors = std::move(tensors), index = sent_++](CallContext& call) {
    return transfer(call, call.rank(), tensors, about_micro_batch(index));
  };
  started_.push_back(pair_.communicator().start("send", {}, std::move(body), bytes));
  started_.back()->throw_if_failed();
}

void Sender::finish() {
  for (; !started_.empty(); started_.pop_front()) started_.front()->wait();
}

Receiver::Receiver(const Group& pipeline, int from, const std::string& what, int count)
    : pair_(channel_with(pipeline, from, what)), count_(count) {
  start_early();
}

void Receiver::start_through(int index) {
  for (int next = taken_ + static_cast<int>(started_.size()); next <= index; ++next) {
    started_.push_back(pair_.communicator().start("recv", {}, [next](CallContext& call) {
      return transfer(call, 1 - call.rank(), {}, about_micro_batch(next));
    }));
  }
}

void Receiver::start_early() {
  if (taken_ < count_ && !pair_.communicator().uses_nccl()) start_through(taken_);
}

std::vector<at::Tensor> Receiver::take() {
  std::vector<at::Tensor> tensors = started_.front()->wait();
  started_.pop_front();
  ++taken_;
  start_early();
  return tensors;
}

}  // namespace shardwise::detail
