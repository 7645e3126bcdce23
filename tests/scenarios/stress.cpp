// Long jobs of seeded, mixed collectives whose every result is checked.

#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include <deque>
#include <fstream>
#include <random>

#include "scenarios/scenario.h"

namespace {

using torch::Tensor;

/// Makes the same series of calls on every rank. Values are whole numbers, so sums are exact.
class Mixer {
 public:
  Mixer(const sw::ProcessGroupManager& groups, uint64_t seed) : random_(seed) {
    groups_ = groups.axes();
    groups_.push_back(groups.world());
    for (const auto& named : groups.layout().groups) groups_.push_back(groups.group(named.first));
  }

  /// If `odd_rank` is in the call's group, it makes another call instead, which all must notice.
  void step(int odd_rank = -1) {
    const sw::Group& group = groups_[random_() % groups_.size()];
    const auto kind = random_() % 7;
    const bool in_background = random_() % 2 == 0;
    root_ = static_cast<int>(random_() % group.size());
    const auto rows = static_cast<int64_t>(random_() % (random_() % 100 == 0 ? 20'000 : 40));
    const auto dtype = random_() % 2 == 0 ? torch::kFloat : torch::kLong;
    base_ = (torch::arange(rows * 3).view({rows, 3}) + static_cast<int64_t>(random_() % 1000))
                .to(dtype);
    if (std::count(group.ranks().begin(), group.ranks().end(), odd_rank) == 0) {
      call(kind, group, in_background);
    } else {
      try {
        if (group.ranks()[group.rank()] == odd_rank) sw::barrier(group);
        call(kind, group, false);
        say("WRONG: a mismatch passed");
      } catch (const sw::MismatchError&) {
        say("mismatch noticed by ", group.ranks()[group.rank()]);
      }
    }
    while (started_.size() > 4) finish_one();
  }

  void finish() {
    while (!started_.empty()) finish_one();
  }

 private:
  static void check(const Tensor& result, const Tensor& expected) {
    if (!result.equal(expected)) say("WRONG: a result differs");
  }
  void finish_one() {
    check(started_.front().first.wait(), started_.front().second);
    started_.pop_front();
  }

  void call(uint64_t kind, const sw::Group& group, bool in_background) {
    std::vector<Tensor> inputs;
    for (const int rank : group.ranks()) inputs.push_back(base_ + 7 * rank);
    const Tensor x = inputs[group.rank()].clone();
    const auto sum = [&] { return torch::stack(inputs).sum(0); };
    const auto mine = [&](const Tensor& whole) {
      return whole.tensor_split(group.size())[group.rank()];
    };
    const auto run = [&](auto now, auto later, const Tensor& expected) {
      if (!in_background) return check(now(), expected);
      started_.emplace_back(later(), expected);
    };
#define BOTH(now, later, ...) \
  [&] { return sw::now(__VA_ARGS__); }, [&] { return sw::later(__VA_ARGS__); }
    switch (kind) {
      case 0:
        return run(BOTH(all_reduce_, all_reduce_async_, x, group), sum());
      case 1:
        return run(BOTH(all_reduce, all_reduce_async, x, group, sw::ReduceOp::Max), inputs.back());
      case 2:
        return run(BOTH(all_gather, all_gather_async, x, 1, group), torch::cat(inputs, 1));
      case 3:
        return run(BOTH(reduce_scatter, reduce_scatter_async, x, 0, group), mine(sum()));
      case 4:
        return run(BOTH(all_to_all, all_to_all_async, x, 0, 1, group), mine(torch::cat(inputs, 1)));
      case 5:
        return run(BOTH(broadcast_, broadcast_async_, x, root_, group), inputs[root_]);
      default:
        return run(BOTH(scatter, scatter_async, x, 0, root_, group), mine(inputs[root_]));
    }
#undef BOTH
  }

  std::mt19937_64 random_;
  std::vector<sw::Group> groups_;
  Tensor base_;
  int root_ = 0;
  std::deque<std::pair<sw::Pending<>, Tensor>> started_;
};

/// Data-parallel steps whose gradient is the step's number.
class Trainer {
 public:
  explicit Trainer(const sw::ProcessGroupManager& groups) : ddp_(model_, groups, 4) {}

  /// If `throws`, backward throws between the two gradients, and the program goes on.
  void step(int number, bool throws) {
    model_.zero_grad();
    const Tensor inner = first_ * number;
    if (throws) inner.register_hook([](const Tensor&) { throw std::domain_error("planted"); });
    try {
      (inner * last_).backward();
    } catch (const std::domain_error&) {
      return;
    }
    if (first_.grad().item<int>() != number || last_.grad().item<int>() != number) {
      say("WRONG: different steps were averaged");
    }
  }

 private:
  torch::nn::Module model_;
  Tensor first_ = model_.register_parameter("first", torch::ones({}));
  Tensor last_ = model_.register_parameter("last", torch::ones({}));
  sw::DistributedDataParallel ddp_;
};

/// The child tries to use its rank's groups, and then outlives the time in which a death must be
/// seen.
void leave_a_child(const sw::ProcessGroupManager& groups) {
  if (fork() != 0) return;
  try {
    sw::barrier(groups.world());
    say("WRONG: a child made a call");
  } catch (const sw::Error&) {
    groups.abort();
  }
  sleep(3);
  _exit(0);
}

// SEED FAULT RANK STEP DELAY: that rank goes wrong at that step. A signal comes DELAY microseconds
// later, whatever the rank is doing by then; step -1 is before start-up.
SCENARIO(faulty_mix) {
  const std::string& fault = arguments.at(1);
  const int victim = std::stoi(arguments.at(2));
  const int fault_step = std::stoi(arguments.at(3));
  const bool is_victim = std::getenv("RANK") == arguments.at(2);
  const auto send_signal = [&] {
    signal_soon(fault == "stop" ? SIGSTOP : SIGKILL, std::stoi(arguments.at(4)));
  };
  say("process ", getpid());
  if (is_victim && fault_step < 0) send_signal();

  const auto last_words = c10::make_scope_exit([] { say_time("groups gone"); });
  const sw::ProcessGroupManager groups(layout);
  Mixer mixer(groups, std::stoull(arguments.at(0)));
  std::optional<Trainer> trainer;
  if (fault.starts_with("backward")) trainer.emplace(groups);
  const bool goes_on = fault == "mismatch" || fault == "suspend" || fault == "backward on all";
  for (int step = 0; !goes_on || step < fault_step + 20; ++step) {
    const bool is_due = step == fault_step;
    mixer.step(is_due && fault == "mismatch" ? victim : -1);
    if (trainer) {
      if (is_due && is_victim) say_time("fault");
      trainer->step(step, is_due && (is_victim || goes_on));
    }
    if (!is_victim || !is_due || fault == "mismatch" || trainer) continue;
    if (fault == "suspend") {
      say("suspend now");
      for (int slept = 0; slept < 25; ++slept) usleep(20'000);
      continue;
    }
    if (fault == "fork") leave_a_child(groups);
    if (fault == "kill" || fault == "stop" || fault == "fork") {
      send_signal();
      continue;
    }
    say_time("fault");
    if (fault == "throw") throw std::runtime_error("planted");
    if (fault == "exit") _exit(0);
    return;
  }
  mixer.finish();
  sw::barrier(groups.world());
}

struct Usage {
  int64_t heap = static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  int64_t descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  int64_t resident = [] {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * getpagesize();
  }();
};

// CALLS: prints how much each rank grew after the first fifth of them.
SCENARIO(soak) {
  const sw::ProcessGroupManager groups(layout);
  const int calls = std::stoi(arguments.at(0));
  Mixer mixer(groups, 1);
  const auto usage_after = [&](int count) {
    for (int step = 0; step < count; ++step) mixer.step();
    mixer.finish();
    sw::barrier(groups.world());
    const Usage usage;
    sw::barrier(groups.world());  // so that no peer has closed a socket before that count
    return usage;
  };
  const Usage early = usage_after(calls / 5);
  const Usage late = usage_after(calls - calls / 5);
  say("grew by: heap ", late.heap - early.heap, " resident ", late.resident - early.resident,
      " descriptors ", late.descriptors - early.descriptors);
}

}  // namespace
