// Jobs in which nothing goes wrong.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "scenarios/scenario.h"

namespace {

void check_sum(const sw::Group& group, int64_t length, int64_t salt) {
  const auto pattern = torch::arange(length, torch::kInt).remainder_(1000).add_(salt);
  const auto x = pattern + group.ranks()[group.rank()];
  const int ranks = std::accumulate(group.ranks().begin(), group.ranks().end(), 0);
  TORCH_CHECK(sw::all_reduce_(x, group).equal(pattern.mul_(group.size()).add_(ranks)), "wrong sum");
}

// ROUNDS [LENGTH]
SCENARIO(sums) {
  const sw::ProcessGroupManager groups(layout);
  const int64_t length = arguments.size() > 1 ? std::stoll(arguments[1]) : 100;
  const auto salt = sw::broadcast_(torch::tensor(getpid()), 0, groups.world()).item<int64_t>();
  for (int round = 0; round < std::stoi(arguments.at(0)); ++round) {
    check_sum(groups.tensor(), length, salt + round);
    check_sum(groups.model(), length, -salt - round);
    check_sum(groups.data(), length, round);
  }
  say("exact on rank ", groups.world().rank(), " of ", groups.world().size(), " with tensor on ",
      groups.tensor().backend(), " and data on ", groups.data().backend());
}

SCENARIO(idle) {
  const sw::ProcessGroupManager groups(layout);
  sw::barrier(groups.world());
  say("process ", getpid(), " is ready");
  pause();
}

int count_network_sockets() {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_storage address{};
    socklen_t length = sizeof(address);
    const int descriptor = std::stoi(entry.path().filename());
    if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length) != 0) continue;
    count += address.ss_family == AF_INET || address.ss_family == AF_INET6 ? 1 : 0;
  }
  return count;
}

SCENARIO(sockets) {
  const sw::ProcessGroupManager groups(layout);
  say("sockets at start ", count_network_sockets());
  sw::barrier(groups.tensor());
  say("sockets after one group ", count_network_sockets());
  sw::barrier(groups.tensor());  // so that no peer has closed its end before that count
}

// Rank 0, which serves the store, ends before the other group has connected.
SCENARIO(late_group) {
  const sw::ProcessGroupManager groups(layout);
  if (groups.data().rank() == 1) sleep(2);
  check_sum(groups.tensor(), 10, 0);
  say("exact");
}

SCENARIO(managers_in_turn) {
  for (int turn = 0; turn < 4; ++turn) check_sum(sw::ProcessGroupManager(layout).world(), 10, turn);
  say("exact");
}

// The first attempt fails after its groups have left their keys in torchrun's store.
SCENARIO(restart) {
  const sw::ProcessGroupManager groups(layout);
  const std::string attempt = std::getenv("TORCHELASTIC_RESTART_COUNT");
  check_sum(groups.world(), 10, 0);
  if (attempt == "0" && groups.world().rank() == 1) _exit(3);
  check_sum(groups.world(), 10, 1);
  say("exact on attempt ", attempt);
}

// Prints how far a tensor- and data-parallel step is from the one-process step.
SCENARIO(step) {
  const sw::ProcessGroupManager groups(layout);
  const auto gradients = [](const sw::ProcessGroupManager& over) {
    torch::manual_seed(0);
    torch::nn::Sequential model(sw::ColumnParallelLinear(5, 13, over.tensor()), torch::nn::Tanh(),
                                sw::RowParallelLinear(13, 3, over.tensor()));
    model->to(torch::kDouble);
    const auto x = sw::split_to(torch::randn({8, 5}, torch::kDouble), 0, over.data());
    model->forward(x).square().mean().backward();
    sw::sync_gradients(model, over);
    std::vector<torch::Tensor> flat;
    for (const auto& item : sw::full_gradients(model, over)) flat.push_back(item->flatten());
    return torch::cat(flat);
  };
  const auto difference = gradients(groups) - gradients(sw::ProcessGroupManager::alone());
  sw::barrier(groups.world());
  say("difference ", difference.abs().max().item<double>(), " with tensor on ",
      groups.tensor().backend(), " and data on ", groups.data().backend());
}

}  // namespace
