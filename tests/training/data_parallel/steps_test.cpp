// Gradients of different steps are never averaged, whatever happens in backward.

#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

enum class Throw { Never, OnTheLoss, BeforeAnyGradient, Midway, AtTheEnd };
constexpr std::array kThrows = {Throw::OnTheLoss, Throw::BeforeAnyGradient, Throw::Midway,
                                Throw::AtTheEnd};

/// A model whose gradients are the number of the step, on every rank.
class Trainer {
 public:
  Trainer(const std::string& yaml, bool uses_ddp, bool takes_mean)
      : groups_(test_layout(yaml)), takes_mean_(takes_mean) {
    if (uses_ddp) ddp_.emplace(model_, groups_, /*bucket_bytes=*/8);
  }

  /// "right", "wrong", "threw" or the message of an `sw::Error`.
  std::string step(int number, Throw when = Throw::Never) try {
    const auto at = [when](Throw place, const Tensor& x) {
      if (place == when)
        x.register_hook([](const Tensor&) { throw std::runtime_error("planted"); });
      return x;
    };
    model_.zero_grad();
    Tensor y = at(Throw::AtTheEnd, values({number}).requires_grad_() * 1);
    y = at(Throw::Midway,
           sw::reduce_from(sw::copy_to(y, tensor()), tensor()) / tensor().size() * first_);
    y = at(Throw::BeforeAnyGradient, y * last_).sum();
    at(Throw::OnTheLoss, takes_mean_ ? sw::mean(y, 1, groups_.data()) : y).backward();
    if (logs_loss) sw::all_reduce(y.detach(), groups_.data());
    if (!ddp_) sw::sync_gradients(model_, groups_);
    return first_.grad().item<double>() == number && last_.grad().item<double>() == number
               ? "right"
               : "wrong";
  } catch (const sw::Error& error) {
    return error.what();
  } catch (const std::runtime_error&) {
    return "threw";
  }

  const sw::ProcessGroupManager& groups() const { return groups_; }
  const nn::Module& model() const { return model_; }

  bool logs_loss = false;

 private:
  const sw::Group& tensor() const { return groups_.tensor(); }

  sw::ProcessGroupManager groups_;
  bool takes_mean_;
  nn::Module model_;
  Tensor first_ = model_.register_parameter("first", values({1}));
  Tensor last_ = model_.register_parameter("last", values({1}));
  std::optional<sw::DistributedDataParallel> ddp_;
};

class Steps : public OnEachGroup {
 protected:
  // The count of failed passes is the process's. A new manager clears it for the other tests.
  void TearDown() override { const sw::ProcessGroupManager afresh(test_layout()); }
};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Steps);
INSTANTIATE_ON(Steps, std::vector<std::string>(world().size() > 1 ? 1 : 0, "world"));

TEST_P(Steps, AfterAllRanksThrowAtAnyPlacesTheStepsAreRight) {
  // Nested passes, on the CPU and on the device under test, must not disturb the counting.
  const auto sine = [](const Tensor& x) { return x.sin(); };
  const Tensor on_cpu = sw::recompute(sine, torch::ones({1}, torch::kDouble).requires_grad_());
  sw::recompute(sine, on_cpu.to(doubles())).sum().backward();
  for (const bool uses_ddp : {false, true}) {
    Trainer trainer("{}", uses_ddp, /*takes_mean=*/false);
    ASSERT_EQ(trainer.step(1), "right");
    for (const Throw first : kThrows) {
      for (const Throw others : kThrows) {
        EXPECT_EQ(trainer.step(2, rank == 0 ? first : others), "threw");
        EXPECT_EQ(trainer.step(3), "right");
        EXPECT_EQ(trainer.step(4), "right");
      }
    }
  }
}

void expect_only_errors_after_a_throw(Trainer& trainer, Throw when) {
  ASSERT_EQ(trainer.step(1), "right");
  const bool throws = world().rank() == 0;
  if (throws) {
    ASSERT_EQ(trainer.step(2, when), "threw");
  }
  for (int step = throws ? 3 : 2; step < 6; ++step) {
    EXPECT_THAT(trainer.step(step), Mentions("backward() threw on rank 0"));
  }
}

TEST_P(Steps, AfterOneRankThrowsEveryStepIsAnError) {
  for (const Throw when : {Throw::OnTheLoss, Throw::BeforeAnyGradient, Throw::Midway}) {
    for (const int kind : {0, 1, 2, 3}) {
      SCOPED_TRACE(c10::str("place ", static_cast<int>(when), ", kind ", kind));
      Trainer trainer(kind == 3 ? "{tensor: auto}" : "{}", /*uses_ddp=*/kind > 0,
                      /*takes_mean=*/kind == 2);
      expect_only_errors_after_a_throw(trainer, when);
      sw::barrier(group);
    }
  }
}

TEST_P(Steps, AnAsyncCallThatEndsEarlyOnOneRankFakesNoThrow) {
  Trainer trainer("{}", /*uses_ddp=*/false, /*takes_mean=*/false);
  ASSERT_EQ(trainer.step(1, Throw::Midway), "threw");
  // The last rank starts the call late, so the others' next step begins before it has ended.
  if (rank == size - 1) usleep(200'000);
  const auto pending = sw::all_reduce_async(values({1}), trainer.groups().world());
  if (rank == size - 1) pending.wait();
  EXPECT_EQ(trainer.step(2), "right");
}

TEST_P(Steps, ACallOfTheNextStepDoesNotPassForAnAgreementToSkip) {
  Trainer trainer("{}", /*uses_ddp=*/false, /*takes_mean=*/false);
  trainer.logs_loss = true;
  expect_only_errors_after_a_throw(trainer, Throw::Midway);
}

TEST_P(Steps, ARankThatThrewAndWaitsOnAnotherGroupIsNamedAtOnce) {
  for (const int kind : {0, 1, 2}) {
    Trainer trainer(kind == 2 ? "{tensor: auto}" : "{}", /*uses_ddp=*/kind == 1,
                    /*takes_mean=*/false);
    const std::string outcome = trainer.step(1, rank == 0 ? Throw::Midway : Throw::Never);
    const auto vote = [&] { sw::barrier(trainer.groups().world()); };
    EXPECT_THAT(rank == 0 ? error_of<sw::PeerError>(vote) : outcome,
                Mentions("backward() threw on rank 0", "still waits for it"));
    sw::barrier(group);
  }
}

TEST_P(Steps, ATimeoutAfterAThrowSaysSo) {
  const sw::ProcessGroupManager groups(test_layout("{timeout_seconds: 4}"));
  if (rank == 0) {
    const Tensor y = values({1}).requires_grad_() * 2;
    y.register_hook([](const Tensor&) { throw std::runtime_error("planted"); });
    error_of<std::runtime_error>([&] { y.sum().backward(); });
    EXPECT_THAT(error_of<sw::PeerError>([&] { sw::barrier(groups.world()); }),
                Mentions("timed out", "backward() threw on rank 0"));
  }
  sw::barrier(group);
}

TEST_P(Steps, ATensorRankThatThrewAfterItsLastCallIsNoticed) {
  Trainer trainer("{tensor: auto}", /*uses_ddp=*/false, /*takes_mean=*/false);
  ASSERT_EQ(trainer.step(1, Throw::AtTheEnd), "threw");
  ASSERT_EQ(trainer.step(2), "right");
  const Throw on_one = rank == 0 ? Throw::AtTheEnd : Throw::Never;
  trainer.step(3, on_one);
  sw::barrier(trainer.groups().world());  // as a vote on skipping the step would be
  ASSERT_EQ(trainer.step(4), "right");
  trainer.step(5, on_one);
  EXPECT_THAT(trainer.step(6), Mentions("backward() threw on rank 0"));
}

TEST_P(Steps, ARankThatThrewMayStillJoinTheAverageOrTellTheOthers) {
  const sw::ProcessGroupManager groups(test_layout());
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", values({1}));
  const auto backward = [&](bool throws) {
    model.zero_grad();
    const Tensor y = weight * size;
    if (throws) y.register_hook([](const Tensor&) { throw std::runtime_error("planted"); });
    throws ? void(error_of<std::runtime_error>([&] { y.sum().backward(); })) : y.sum().backward();
  };
  backward(rank == 0);
  sw::sync_gradients(model, groups);
  EXPECT_CLOSE(weight.grad(), values({size - 1}));
  backward(rank == 0);
  sw::barrier(groups.world());  // as a vote on skipping the step would be
  backward(false);
  sw::sync_gradients(model, groups);
  EXPECT_CLOSE(weight.grad(), values({size}));
}

TEST_P(Steps, AVoteInOneManagerCountsForAnother) {
  Trainer first("{}", /*uses_ddp=*/false, /*takes_mean=*/false);
  Trainer second("{tensor: auto}", /*uses_ddp=*/false, /*takes_mean=*/false);
  second.step(1, rank == 0 ? Throw::AtTheEnd : Throw::Never);
  sw::barrier(second.groups().world());
  EXPECT_EQ(first.step(2), "right");
  EXPECT_EQ(second.step(2), "right");
}

TEST_P(Steps, ANestedPassThatComesFirstOnOneRankIsPartOfTheOuterOne) {
  const sw::ProcessGroupManager groups(test_layout());
  nn::Module model;
  const Tensor outer = model.register_parameter("outer", values({1}));
  const Tensor inner = model.register_parameter("inner", values({1}));
  const sw::DistributedDataParallel ddp(model, groups, 1);
  for (int step = 1; step <= 2; ++step) {
    model.zero_grad();
    const Tensor y = outer * step;
    y.register_hook([&](const Tensor&) {
      const at::AutoGradMode with_grad(true);
      if (rank == 0) (inner * size).sum().backward();
    });
    y.sum().backward();
    EXPECT_CLOSE(outer.grad(), values({step}));
    EXPECT_CLOSE(inner.grad(), values({1}));
  }
}

TEST_P(Steps, AModuleThatIsReplacedAfterWrappingIsAnError) {
  const sw::ProcessGroupManager groups(test_layout());
  nn::Module on_stack;
  const auto on_heap = std::make_shared<nn::Module>();
  for (nn::Module* model : {&on_stack, on_heap.get()}) {
    auto body = model->register_module("body", nn::Linear(2, 2));
    const auto old_head = model->register_module("head", nn::Linear(2, 1));
    const sw::DistributedDataParallel ddp(*model, groups);
    const auto head = model->replace_module("head", nn::Linear(2, 1));
    EXPECT_THAT(error_of<sw::ConfigError>(
                    [&] { head->forward(body->forward(torch::ones({2}))).backward(); }),
                Mentions("`head", "replaced", "make a new one"));
  }
}

TEST_P(Steps, AnUnusedModuleWhoseHolderIsGoneHasNotBeenReplaced) {
  const sw::ProcessGroupManager groups(test_layout());
  nn::Module model;
  auto body = model.register_module("body", nn::Linear(2, 1));
  auto spare = model.register_module("spare", nn::Linear(2, 1));
  const sw::DistributedDataParallel ddp(model, groups);
  spare.reset();
  body->forward(torch::ones({2})).backward();
  EXPECT_CLOSE(body->bias.grad(), torch::ones({1}));
}

}  // namespace
