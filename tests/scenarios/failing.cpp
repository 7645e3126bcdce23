// Jobs in which one rank goes wrong.

#include <unistd.h>

#include <csignal>
#include <thread>

#include "scenarios/scenario.h"

void go_wrong(const std::string& how) {
  if (how == "kill") raise(SIGKILL);
  if (how == "stop") raise(SIGSTOP);
  if (how == "exit") _exit(0);
  if (how == "throw") throw std::runtime_error("the disk is on fire");
  if (how == "sleep") pause();
}

namespace {

// HOW RANK WHEN: that rank goes wrong before the "first" call on its tensor group, or a "later"
// one.
SCENARIO(fault) {
  const sw::ProcessGroupManager groups(layout);
  const auto x = torch::ones({4}, groups.device());
  if (arguments.at(2) == "later") {
    sw::all_reduce(x, groups.tensor()).cpu();
    sw::barrier(groups.world());
  }
  if (groups.world().rank() == std::stoi(arguments.at(1))) return go_wrong(arguments.at(0));
  sw::all_reduce(x, groups.tensor()).cpu();
  sw::barrier(groups.world());
}

// Rank 1 throws with a call in its queue that rank 0 will never make.
SCENARIO(throw_with_queued_call) {
  const sw::ProcessGroupManager groups(layout);
  sw::barrier(groups.data());
  if (groups.world().rank() == 0) return sw::barrier(groups.world());
  sw::all_reduce_async(torch::ones({4}), groups.data());  // on the CPU, so that it is queued
  go_wrong("throw");
}

// Each of two ranks waits for the other, in a group of its own choice.
SCENARIO(crossed_groups) {
  const sw::ProcessGroupManager groups(layout);
  sw::barrier(groups.world());
  sw::RowParallelLinear layer(groups.tensor().size(), 2, groups.tensor());
  layer->to(groups.device());
  const auto x = torch::ones({1}, groups.device());
  layer(x);
  if (groups.world().rank() + 1 == groups.world().size()) return sw::barrier(groups.world());
  layer(x);
}

// HOW: rank 2 goes wrong while rank 0 is sending to it and rank 1 is receiving from it.
SCENARIO(fault_between_two) {
  const sw::ProcessGroupManager groups(layout);
  const sw::Group& world = groups.world();
  sw::barrier(world);
  if (world.rank() == 0) return sw::send(torch::ones({1 << 20}, groups.device()), 2, world);
  if (world.rank() == 1) return void(sw::recv(2, world));
  go_wrong(arguments.at(0));
}

// CALL: each of three ranks waits for the next. All are in a "send" or a "recv", or else rank 0 is
// in a "barrier" or an "async" all-reduce. With "late" there is no cycle, since rank 0 only sleeps.
SCENARIO(cycle_of_waits) {
  const sw::ProcessGroupManager groups(layout);
  const sw::Group& world = groups.world();
  const std::string& call = arguments.at(0);
  const int next = (world.rank() + 1) % 3;
  const auto x = torch::ones({1}, groups.device());
  if (call == "send") return sw::send(x, next, world);
  if (world.rank() == 0 && call == "barrier") return sw::barrier(world);
  if (world.rank() == 0 && call == "async") return void(sw::all_reduce_async(x, world).wait());
  if (world.rank() == 0 && call == "late") {
    sleep(2);
    return sw::send(x, 2, world);
  }
  sw::recv(next, world).cpu();
  if (world.rank() == 2) sw::send(x, 1, world);
}

// HOW: rank 1 goes wrong in the middle of a backward pass that, except on shm, has buckets in
// flight.
SCENARIO(fault_in_backward) {
  const sw::ProcessGroupManager groups(layout);
  torch::nn::Linear first(4, 4);
  torch::nn::Sequential model(first, torch::nn::Linear(4, 4));
  model->to(groups.device());
  const auto x = torch::ones({4}, groups.device());
  const sw::DistributedDataParallel ddp(
      model, groups, sw::DistributedDataParallelOptions().bucket_bytes(1).same_graph(true));
  model->forward(x).sum().backward();
  if (groups.world().rank() == 1) {
    first->weight.register_hook([&](const torch::Tensor&) { go_wrong(arguments.at(0)); });
  }
  model->forward(x).sum().backward();
}

SCENARIO(abort_from_a_thread) {
  const sw::ProcessGroupManager groups(layout);
  sw::barrier(groups.world());
  sw::barrier(groups.data());
  if (groups.world().rank() == 1) return sw::barrier(groups.data());
  const std::jthread aborter([&] {
    usleep(300'000);
    groups.abort();
  });
  try {
    sw::barrier(groups.world());
  } catch (const sw::PeerError& error) {
    say("first: ", error.what());
  }
  sw::barrier(groups.data());
}

// Whichever thread comes second is refused, and only then does rank 1 let the first one finish.
SCENARIO(two_threads) {
  const sw::ProcessGroupManager groups(layout);
  const auto enter = [&] {
    try {
      sw::barrier(groups.world());
      say("one thread passed");
    } catch (const sw::Error& error) {
      say("refused: ", error.what());
      sw::barrier(groups.data());
    }
  };
  if (groups.world().rank() == 1) {
    sw::barrier(groups.data());
    return sw::barrier(groups.world());
  }
  const std::jthread other(enter);
  enter();
}

}  // namespace
