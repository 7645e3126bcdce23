#include "parallel/groups/communicator.h"

#include <ATen/Functions.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "parallel/collectives/arguments.h"
#include "transport/call_report.h"
#include "transport/local_transports.h"

namespace shardwise::detail {

std::shared_ptr<Channel> Channel::solo(const std::string& name, int rank, c10::Device device) {
  return std::make_shared<Channel>(Parts{.name = name,
                                         .members = {nullptr, name, {rank}, 0},
                                         .device = device,
                                         .check_calls = false,
                                         .host = make_solo_transport()});
}

Channel::Channel(Parts parts)
    : parts_(std::move(parts)),
      health_(parts_.members.job ? parts_.members.job->health.get() : nullptr),
      staged_(make_staged_transport(*parts_.host, parts_.members.rank)) {}

Channel::~Channel() {
  // Queued calls may wait for peers that are themselves waiting for this rank.
  if (std::uncaught_exceptions() > 0 && !queue_.is_idle()) {
    health_->fail(threw_exception(members().job->rank));
  }
  queue_.drain();
  parts_.host.reset();  // peers must see that this rank has left before NCCL waits for them
}

std::string Channel::locate(std::string_view operation, const std::string& caller) const {
  const int world_rank = members().ranks[members().rank];
  return concat(operation, caller.empty() ? "" : " in ", caller, " on group '", name(), "' (rank ",
                world_rank, ")");
}

Channel::Entry::Entry(Channel& channel, std::string_view operation) : channel_(channel) {
  // A group of one has no order to keep, so any number of threads may use it.
  if (channel.members().size() > 1 && channel.entered_.exchange(true, std::memory_order_acquire)) {
    throw Error(channel.locate(operation, Caller::current()) +
                ": another thread is in a call on this group, so the ranks cannot agree on the "
                "order; use the group from one thread at a time, or give each its own manager");
  }
}

Channel::Record::Record(Channel& channel, const Call& call, int64_t bytes)
    : channel_(channel), span_(call.operation, channel.name(), bytes) {
  // A failed job's log stays as it was, for the other ranks' reports.
  if (channel.health_ == nullptr || channel.health_->failed()) return;
  ticket_ = channel.members().job->calls->begin(channel.name(), ++channel.calls_, call.operation,
                                                call.caller);
  channel.tally()->calls.fetch_add(1, std::memory_order_relaxed);
  channel.tally()->bytes.fetch_add(bytes, std::memory_order_relaxed);
}

Channel::Record::~Record() {
  if (ticket_ == 0) return;
  if (!channel_.health_->failed()) channel_.members().job->calls->end(ticket_, failed);
  const auto waited = channel_.parts_.host->waited();
  if (waited != channel_.tallied_) {
    channel_.tally()->waited += (waited - std::exchange(channel_.tallied_, waited)).count();
  }
}

int64_t Channel::next_number(const std::string& kind) {
  const std::lock_guard lock(numbers_mutex_);
  return ++numbers_[kind];
}

void Channel::refuse(std::string_view operation, const std::string& problem) {
  run(operation, 0, [&](Exchange&) { throw Refusal(problem); });
  __builtin_unreachable();
}

void Channel::finish_queued() {
  queue_.drain();
  if (!side_stream_is_ahead_) return;
  const c10::impl::VirtualGuardImpl gpu(side_stream_->device_type());
  order_streams(*side_stream_, gpu.getStream(side_stream_->device()));
  side_stream_is_ahead_ = false;
}

std::shared_ptr<Task> Channel::start(std::string_view operation, const at::Tensor& input,
                                     std::function<Task::Tensors(Exchange&)> body) {
  const Entry entry(*this, operation);
  const bool alone = members().size() == 1;
  // Without a tensor (scatter's other ranks), the result may still be on the group's GPU.
  const c10::Device place = input.defined() ? input.device() : device();
  const bool on_gpu = place.is_cuda() && !alone;
  if (on_gpu && (!side_stream_ || side_stream_->device() != place)) {
    finish_queued();
    side_stream_ = c10::impl::VirtualGuardImpl(place.type()).getStreamFromGlobalPool(place);
  }
  auto task = std::make_shared<Task>(input, on_gpu ? side_stream_ : std::nullopt,
                                     on_gpu && parts_.nccl ? health_->failure_flag() : nullptr);
  auto run = [this, task, body = std::move(body), bytes = value_bytes(input),
              call = Call{.operation = operation, .caller = Caller::current()}] {
    task->run([&] { return perform(call, bytes, body); });
  };

  // NCCL needs its kernels launched in one order across all groups, so this thread launches them.
  if (alone || (on_gpu && parts_.nccl)) {
    queue_.drain();
    run();
  } else {
    queue_.push([run = std::move(run), state = at::ThreadLocalState()] {
      const at::ThreadLocalStateGuard guard(state);
      run();
    });
  }
  if (on_gpu) side_stream_is_ahead_ = true;
  return task;
}

Transport& Exchange::transport_for(const at::Tensor& x) const {
  if (x.is_cpu() || size() == 1) return host();
  if (!channel.parts_.nccl) return *channel.staged_;
  require(x.device() == channel.device(), "the tensor is on ", x.device(),
          ", but this rank's device is ", channel.device(), "; move it to groups.device()");
  return *channel.parts_.nccl;
}

void Channel::throw_for_user(Exchange& exchange) {
  Call& call = exchange.call;
  const std::string place = locate(call.operation, call.caller);
  try {
    try {
      try {
        throw;
      } catch (const Refusal& refusal) {
        call.refusal = refusal.what();
        if (parts_.check_calls) parts_.host->meet(call.digest());
      }
    } catch (const Disagreement&) {
      throw MismatchError(place + ": the ranks made different calls.\n" + list_calls(call) +
                          "Every rank of a group must make the same calls in the same order.");
    }
  } catch (const MismatchError&) {
    throw;
  } catch (const Stall& stall) {
    std::string text = place + ": " + stall.what();
    if (const auto* timeout = dynamic_cast<const Timeout*>(&stall)) {
      text += ".\n" + report_calls(members(), timeout->absent);
    }
    health_->fail(text);
    throw PeerError(text);
  } catch (const std::exception& error) {
    // Out of memory, say. This rank may have left the call half made, so none can go on.
    if (health_ != nullptr) health_->fail(place + ": " + first_line(error));
    throw;
  }
  throw Error(place + ": " + call.refusal);
}

std::string Channel::list_calls(const Call& call) {
  constexpr int64_t kRoom = 2048;
  const int size = members().size();
  const at::Tensor mine = at::zeros({1, kRoom}, at::kByte);
  call.describe().copy(static_cast<char*>(mine.data_ptr()), kRoom - 1);
  const at::Tensor all = at::empty({size, kRoom}, at::kByte);
  parts_.host->all_gather(kUnchecked, mine, all, {0, std::vector<int64_t>(size, 1)});

  std::map<int, std::string> calls;
  for (int rank = 0; rank < size; ++rank) {
    calls[members().ranks[rank]] = concat(static_cast<const char*>(all[rank].data_ptr()), "\n");
  }
  return list_by_rank(calls, ": ");
}

}  // namespace shardwise::detail
