// Jobs whose ranks fork children, or are suspended.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "exec_arguments.h"
#include "scenarios/scenario.h"

// A child has none of its rank's threads, and by design frees none of its groups. So LeakSanitizer,
// which calls this at exit, must check only the rank.
static const pid_t kRanksId = getpid();
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __lsan_is_turned_off() { return getpid() == kRanksId ? 0 : 1; }

namespace {

void say_sum(const sw::Group& group) {
  say("sum ", sw::all_reduce(torch::ones({}), group).item<float>());
}

// HOW RANK: that rank is killed while a child that it made by "fork" or by "spawn" lives on.
SCENARIO(killed_with_a_child) {
  const sw::ProcessGroupManager groups(layout);
  say_sum(groups.world());
  if (groups.world().rank() == std::stoi(arguments.at(1))) {
    pid_t child = 0;
    if (arguments.at(0) == "spawn") {
      const Arguments words = {"sleep", "100"};
      posix_spawnp(&child, "sleep", nullptr, nullptr, shardwise::tools::pointers_to(words).data(),
                   environ);
    } else {
      child = fork();
      if (child == 0) {
        sleep(100);
        _exit(0);
      }
    }
    say("child ", child);
    raise(SIGKILL);
  }
  say_sum(groups.world());
}

// HOW: each rank has a child that ends by "return", "throw", "exit", "abort" or "call", and then
// the ranks go on.
SCENARIO(child_ends) {
  const sw::ProcessGroupManager groups(layout);
  const std::string& how = arguments.at(0);
  const torch::nn::Linear model(2, 2);
  const sw::DistributedDataParallel ddp(model, groups);
  sw::all_reduce_async(torch::ones({}), groups.world()).wait();
  const pid_t child = fork();
  if (child == 0) {
    if (how == "throw") throw std::runtime_error("the child's own error");
    if (how == "exit") std::exit(0);
    if (how == "abort") groups.abort();
    if (how == "call") sw::barrier(groups.world());
    return;
  }
  int status = 0;
  waitpid(child, &status, 0);
  say("the child's status is ", status);
  say_sum(groups.world());
  say_sum(groups.data());
}

// WHEN FOLDER: rank 1 is late for the "start", for a group's "first" call or for a "later" one,
// until the file FOLDER/go exists.
SCENARIO(late_rank) {
  const auto pass = [&](const std::string& point) {
    if (arguments.at(0) != point) return;
    say("at ", point);
    if (std::getenv("RANK") != std::string("1")) return;
    while (!std::filesystem::exists(arguments.at(1) + "/go")) usleep(10'000);
  };
  pass("start");
  const sw::ProcessGroupManager groups(layout);
  pass("first");
  say_sum(groups.world());
  pass("later");
  say_sum(groups.world());
}

}  // namespace
