#include "launch/rendezvous.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "shardwise/errors.h"
#include "transport/store_barrier.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// A generation's verdict is one of these letters, followed by any error's text.
constexpr char kGo = 'G';
constexpr char kClosed = 'C';
constexpr char kWrong = 'W';
constexpr char kAbsent = 'A';

StorePtr generation_keys(const StorePtr& store, int64_t generation) {
  return c10::make_intrusive<c10d::PrefixStore>(concat("shardwise/", generation), store);
}

std::string never_came(const std::vector<int>& absent, const Arrival& arrival) {
  return concat(absent.empty() ? "a rank" : name_ranks(absent), " of ", arrival.size,
                " did not arrive within ", arrival.timeout_seconds,
                " s; check that every rank starts and makes its ProcessGroupManager");
}

std::string first_difference(const std::string& leaders, const Arrival& arrival) {
  std::istringstream theirs(leaders);
  std::istringstream ours(arrival.settings);
  std::string their_line;
  std::string our_line;
  while (their_line == our_line && (theirs || ours)) {
    if (!std::getline(theirs, their_line)) their_line = "nothing more";
    if (!std::getline(ours, our_line)) our_line = "nothing more";
  }
  return concat("the ranks were given different layouts: rank 0 has `", their_line, "` where rank ",
                arrival.rank, " has `", our_line, "`; give all the same layout");
}

std::vector<std::string> finished_keys(int size, const std::vector<int>& absent = {}) {
  std::vector<std::string> keys;
  for (int rank = 1; rank < size; ++rank) {
    if (!std::binary_search(absent.begin(), absent.end(), rank)) {
      keys.push_back(concat("finished/", rank));
    }
  }
  return keys;
}

/// One rank's way through the generations. It blocks, so it runs on a courier.
class Meeting {
 public:
  Meeting(StorePtr store, Arrival arrival)
      : store_(std::move(store)), me_(std::move(arrival)), deadline_(me_.timeout_seconds) {}

  void hold() {
    if (me_.rank == 0) return lead();
    int64_t generation = std::max<int64_t>(1, store_->add(kCounter, 0));
    while (!follow(generation)) ++generation;
    if (verdict[0] != kGo) keys->set(concat("finished/", me_.rank), "");
  }

  StorePtr keys;
  std::shared_ptr<Board> board;
  std::string verdict;

 private:
  static constexpr const char* kCounter = "shardwise/generation";

  void lead() {
    const int64_t generation = store_->add(kCounter, 1);
    generation_keys(store_, generation - 1)->compareSet("verdict", "", std::string(1, kClosed));
    keys = generation_keys(store_, generation);
    const std::string segment = Segment::random_name();
    keys->set("open", concat(segment, " ", me_.size, "\n", me_.settings));

    RollCall roll(*keys, "roll", me_.size);
    roll.take_seat(0);
    sign_in(roll, segment, me_.size, me_.settings);
    const bool complete = roll.await_all(deadline_);
    const std::vector<int> absent = complete ? std::vector<int>{} : roll.absentees();
    if (keys->check({"problem"})) {
      verdict = kWrong + keys->get_to_str("problem");
    } else {
      verdict = complete ? std::string(1, kGo) : kAbsent + never_came(absent, me_);
    }
    keys->set("verdict", verdict);
    if (verdict[0] != kGo) await_keys(*keys, finished_keys(me_.size, absent), Deadline(1));
  }

  /// False if `generation` turns out to be an earlier one.
  bool follow(int64_t generation) {
    board.reset();
    keys = generation_keys(store_, generation);
    if (!await_keys(*keys, {"open"}, deadline_)) {
      verdict =
          kAbsent + never_came({0}, me_) + " (it may also have given up, or count fewer ranks)";
      return true;
    }
    const std::string notice = keys->get_to_str("open");
    std::string segment;
    int size = 0;
    std::istringstream(notice) >> segment >> size;
    RollCall roll(*keys, "roll", size);
    if (me_.rank >= size || keys->check({"verdict"}) || !roll.take_seat(me_.rank)) return false;

    sign_in(roll, segment, size, notice.substr(notice.find('\n') + 1));
    verdict = await_keys(*keys, {"verdict"}, deadline_)
                  ? keys->get_to_str("verdict")
                  : kAbsent + never_came(roll.absentees(), me_);
    return verdict[0] != kClosed;
  }

  void sign_in(RollCall& roll, const std::string& segment, int size, const std::string& settings) {
    board = Board::attach(segment, me_.rank, size);
    std::string problem = me_.problem;
    // Rank 0 has no settings to compare if it has a problem, and reports that itself.
    if (problem.empty() && !settings.empty() && settings != me_.settings) {
      problem = first_difference(settings, me_);
    }
    if (problem.empty() && !me_.claim.empty() && keys->add("claim/" + me_.claim, 1) > 1) {
      problem = me_.claim_conflict;
    }
    if (!problem.empty()) keys->compareSet("problem", "", problem);
    roll.answer();
  }

  StorePtr store_;
  Arrival me_;
  Deadline deadline_;
};

}  // namespace

Rendezvous::Rendezvous(const StorePtr& store, const Arrival& arrival) : arrival_(arrival) {
  Segment::remove_abandoned();
  const auto meeting = std::make_shared<Meeting>(store, arrival);
  attend([meeting] { meeting->hold(); });
  const std::string text = meeting->verdict.substr(1);
  if (meeting->verdict[0] == kWrong) throw ConfigError(text);
  if (meeting->verdict[0] == kAbsent) {
    throw PeerError(concat("start-up (rank ", arrival.rank, "): ", text));
  }

  if (meeting->board) meeting->board->segment().remove_name();
  job_ = std::make_shared<Job>();
  job_->rank = arrival.rank;
  job_->store = meeting->keys;
  job_->board = meeting->board;
  job_->health = std::make_shared<Health>(arrival.timeout_seconds, meeting->board);
  job_->calls = std::make_shared<CallLog>(meeting->board, arrival.rank);
}

void Rendezvous::publish(const std::string& key, const std::string& value) {
  attend([store = job_->store, key, value] { store->set(key, value); });
}

std::string Rendezvous::fetch(const std::string& key, int from) {
  const auto value = std::make_shared<std::string>();
  attend(
      [store = job_->store, key, value, late = job_->health->timeout(std::vector{from}),
       deadline = Deadline(arrival_.timeout_seconds)] {
        if (!await_keys(*store, {key}, deadline)) throw Stall(late.what());
        *value = store->get_to_str(key);
      },
      {from});
  return *value;
}

void Rendezvous::finish() {
  if (arrival_.rank != 0) {
    publish(concat("finished/", arrival_.rank), "");
  } else {
    await_finished();
  }
  // Only now: nothing waits on this connection any more, so `set` cannot block.
  job_->health->announce_with([store = job_->store](const std::string& cause) {
    try {
      store->set(kFailureKey, cause);
    } catch (const std::exception&) {
      return;  // the others will find the store gone as well
    }
  });
}

void Rendezvous::await_finished() {
  // A courtesy, and short: a rank that died on the way is named by the first call that needs it.
  attend([store = job_->store, keys = finished_keys(arrival_.size),
          deadline = Deadline(std::min(arrival_.timeout_seconds, 10.0))] {
    while (!store->check(keys) && !deadline.passed()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
}

void Rendezvous::attend(std::function<void()> errand, const std::vector<int>& awaited) {
  const Deadline deadline(arrival_.timeout_seconds + kStoreGraceSeconds);
  std::optional<Watch> watch;
  if (!awaited.empty()) watch.emplace(*job_->health);
  const auto give_up = [&](const std::string& reason) {
    const std::string text = concat("start-up (rank ", arrival_.rank, "): ", reason);
    if (job_) job_->health->fail(text);
    throw PeerError(text);
  };
  try {
    courier_.run(std::move(errand), [&] {
      if (watch) watch->check(awaited);
      if (deadline.passed()) throw std::runtime_error("no answer");
    });
  } catch (const Stall& stall) {
    give_up(stall.what());
  } catch (const std::exception& error) {
    give_up("lost the store, which rank 0 or the launcher serves (" + first_line(error) + ")");
  }
}

}  // namespace shardwise::detail
