// Saves that go wrong, watched from outside.

#include <csignal>
#include <random>
#include <thread>

#include "support/errors.h"
#include "support/job.h"
#include "support/stress.h"

namespace {

TEST(InterruptedSave, AFailureAtEachWriteSyncAndRenameLosesNothing) {
  for (const char* layout : {"{tensor: 2}", "{data: 2, backend: gloo}"}) {
    const Scratch folder;
    const auto outcome = run(launched(2, scenario("save_with_failures", layout, {folder.path()})));
    EXPECT_EQ(outcome.code, 0) << outcome.output;
    EXPECT_THAT(outcome.output,
                Mentions("[rank 0] a write failed on rank 1: refused, with the old",
                         "[rank 0] a sync failed on rank 1: refused, with the old",
                         "[rank 1] a rename failed on rank 0: refused, with the old",
                         "[rank 1] a sync failed on rank 0: refused, with the new",
                         "a removal failed on rank 0: ignored, with the new"));
    EXPECT_THAT(outcome.output,
                testing::Not(testing::ContainsRegex("(write|rename) failed on rank .: ignored")));
  }
}

TEST(InterruptedSave, WhatAKillWouldLeaveAtEachStepIsTheOldOrTheNewCheckpoint) {
  const Scratch folder;
  const auto outcome =
      run(launched(2, scenario("save_with_snapshots", "{tensor: 2}", {folder.path()})));
  ASSERT_EQ(outcome.code, 0) << outcome.output;
  const auto stamps = numbers_after(outcome.output, "snapshot of save ");
  ASSERT_GT(stamps.size(), 10U);
  EXPECT_TRUE(std::ranges::is_sorted(stamps));
  EXPECT_EQ(stamps.front(), 1);
  EXPECT_EQ(stamps.back(), 2);
}

TEST(InterruptedSave, OnRankZeroAloneIsAnErrorAndNoHang) {
  const Scratch folder;
  for (const auto& [then, cause] :
       {std::pair{"leave", "rank 1 left early"}, {"train", "different calls"}}) {
    BareJob job(
        2, scenario("save_alone", "{tensor: 2, timeout_seconds: never}", {folder.path(), then}));
    EXPECT_THAT(job[0].finish(60).output, Mentions("in save", cause));
  }
}

TEST(Stress, SavesKilledAtRandomMomentsLoseNothing) {
  const Scratch folder;
  const std::string notes = folder.write("notes.txt", "mine");
  std::mt19937 random(7);
  double last_saved = 0;
  int interrupted = 0;
  const int kills = stress_count(4, 100);
  for (int round = 0; round <= kills; ++round) {  // the last one only loads what the others left
    const int ranks = 1 + static_cast<int>(random() % 3);
    BareJob job(ranks, scenario("save_for_ever", random() % 2 == 0 ? "{tensor: auto}" : "{}",
                                {folder.path()}));
    EXPECT_THAT(numbers_after(job[0].await_output("cleanly"), "loaded ").at(0),
                testing::AnyOf(last_saved, last_saved + 1));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 80'000));
    const int victim = static_cast<int>(random() % (ranks + 1));  // one rank, or all
    for (int rank = 0; rank < ranks; ++rank) {
      if (victim == rank || victim == ranks) job[rank].signal(SIGKILL);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      for (const double stamp : numbers_after(job[rank].finish(60).output, "saved "))
        last_saved = std::max(last_saved, stamp);
    }
    interrupted += std::ranges::any_of(
                       std::filesystem::directory_iterator(folder.path()),
                       [](const auto& entry) {
                         return entry.path().filename().string().starts_with(".shardwise-save-");
                       })
                       ? 1
                       : 0;
  }
  EXPECT_TRUE(std::filesystem::exists(notes));
  EXPECT_GT(interrupted, 0);
  std::cout << interrupted << " of " << kills + 1
            << " kills came while a save had files under way.\n";
}

}  // namespace
