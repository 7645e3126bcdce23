// Jobs that save, and whose saves are interrupted.

#include <fcntl.h>
#include <sys/syscall.h>

#include <fstream>
#include <set>

#include "scenarios/scenario.h"
#include "training/checkpoint/checkpoint_model.h"

namespace {

namespace fs = std::filesystem;

/// Called before each write, sync, rename and removal. It returns the error to fail with, or 0.
std::function<int(const char*)> before_file_call;

bool is_failed(const char* call) {
  const auto hook = std::exchange(before_file_call, nullptr);  // it may use files itself
  const int error = hook ? hook(call) : 0;
  before_file_call = hook;
  if (error != 0) errno = error;
  return error != 0;
}

}  // namespace

// These take the place of the C library's, in all of this program.
extern "C" {
ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  if (is_failed("write")) return -1;
  // As a real write may, it takes only a part.
  return syscall(SYS_pwrite64, descriptor, bytes, count > 4096 ? count - 1000 : count, offset);
}
int fsync(int descriptor) {
  return is_failed("sync") ? -1 : static_cast<int>(syscall(SYS_fsync, descriptor));
}
int rename(const char* from, const char* to) noexcept {
  return is_failed("rename") ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
int unlink(const char* path) noexcept {
  if (before_file_call && access(path, F_OK) == 0 && is_failed("removal")) return -1;
  return unlinkat(AT_FDCWD, path, 0);
}
}

namespace {

/// A model and an optimizer whose every value tells which save it is from.
class Stamped {
 public:
  Stamped(const sw::ProcessGroupManager& groups, int64_t width)
      : groups_(groups),
        model_(sw::ColumnParallelLinear(width, width, groups.tensor()),
               sw::RowParallelLinear(width, width, groups.tensor())),
        optimizer_(sw::parameters(model_), torch::optim::SGDOptions(0.1).momentum(0.5)) {
    model_->forward(torch::ones({width})).sum().backward();
    optimizer_.step();
  }

  void save(const fs::path& folder, int64_t stamp) {
    for (const torch::Tensor& tensor : tensors()) tensor.fill_(stamp);
    sw::save(folder, model_, optimizer_, groups_, {{"stamp", stamp}});
  }
  int64_t load(const fs::path& folder) {
    for (const torch::Tensor& tensor : tensors()) tensor.fill_(-1);
    const int64_t stamp = sw::load(folder, model_, optimizer_, groups_).at("stamp").toInt();
    for (const torch::Tensor& tensor : tensors())
      TORCH_CHECK(tensor.eq(stamp).all().item<bool>(), "the checkpoint is not whole");
    return stamp;
  }
  /// Saves, and checks that the folder then holds nothing else.
  void save_cleanly(const fs::path& folder, int64_t stamp) {
    save(folder, stamp);
    TORCH_CHECK(load(folder) == stamp, "another checkpoint was loaded");
    std::set<std::string> ids;
    for (const auto& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().stem();
      if (name != "model.safetensors.index" && name != "notes")
        ids.insert(name.substr(name.rfind('-')));
      TORCH_CHECK(name[0] != '.', name, " was left");
    }
    TORCH_CHECK(ids.size() == 1, "files of another save were left");
    sw::barrier(groups_.world());
  }

 private:
  std::vector<torch::Tensor> tensors() {
    std::vector<torch::Tensor> all;
    for (const auto& parameter : sw::parameters(model_)) {
      all.push_back(parameter.detach());
      all.push_back(dynamic_cast<torch::optim::SGDParamState&>(
                        *optimizer_.state().at(parameter.unsafeGetTensorImpl()))
                        .momentum_buffer());
    }
    return all;
  }

  sw::ProcessGroupManager groups_;
  torch::nn::Sequential model_;
  torch::optim::SGD optimizer_;
};

// FOLDER: goes on from the folder's checkpoint, and saves until it is killed.
SCENARIO(save_for_ever) {
  const sw::ProcessGroupManager groups(layout);
  Stamped state(groups, 700);
  const fs::path folder = arguments.at(0);
  int64_t stamp = sw::has_checkpoint(folder) ? state.load(folder) : 0;
  say("loaded ", stamp);
  state.save_cleanly(folder, ++stamp);
  say("saved ", stamp, " cleanly");
  while (true) {
    state.save(folder, ++stamp);
    say("saved ", stamp);
  }
}

// FOLDER: on each rank in turn, each file call of a save fails in turn.
SCENARIO(save_with_failures) {
  const sw::ProcessGroupManager groups(layout);
  Stamped state(groups, 40);
  const fs::path folder = arguments.at(0);
  for (int rank = 0; rank < groups.world().size(); ++rank) {
    for (int doomed = 0;; ++doomed) {
      state.save_cleanly(folder, 1);
      std::string failed;
      before_file_call = [&, count = std::make_shared<int>()](const char* call) {
        if (groups.world().rank() != rank || (*count)++ != doomed) return 0;
        failed = call;
        return doomed % 2 == 0 ? ENOSPC : EIO;
      };
      bool refused = false;
      try {
        state.save(folder, 2);
      } catch (const sw::CheckpointError& error) {
        refused = true;
        TORCH_CHECK(std::strstr(error.what(), std::strerror(doomed % 2 == 0 ? ENOSPC : EIO)),
                    error.what());
      }
      before_file_call = nullptr;
      failed = sw::all_gather_object(failed, groups.world())[rank].toStringRef();
      const int64_t stamp = state.load(folder);
      TORCH_CHECK(stamp == 2 || (refused && stamp == 1), "a save was lost");
      if (failed.empty()) break;
      say("a ", failed, " failed on rank ", rank, refused ? ": refused" : ": ignored",
          ", with the ", stamp == 1 ? "old" : "new", " checkpoint");
    }
  }
}

// FOLDER: copies the folder before each of rank 0's file calls, which is what a kill would leave.
SCENARIO(save_with_snapshots) {
  const sw::ProcessGroupManager groups(layout);
  Stamped state(groups, 40);
  const fs::path root = arguments.at(0);
  state.save(root / "live", 1);
  int64_t taken = 0;
  before_file_call = [&](const char*) {
    if (groups.world().rank() == 0) fs::copy(root / "live", root / std::to_string(taken++));
    return 0;
  };
  state.save(root / "live", 2);
  before_file_call = nullptr;
  taken = sw::broadcast_(torch::tensor(taken), 0, groups.world()).item<int64_t>();
  for (int64_t snapshot = 0; snapshot < taken; ++snapshot) {
    const int64_t stamp = state.load(root / std::to_string(snapshot));
    if (groups.world().rank() == 0) say("snapshot of save ", stamp);
    state.save_cleanly(root / std::to_string(snapshot), 3);
  }
}

// FOLDER WIDTH: a small save, then a large one, which may fail.
SCENARIO(save_twice) {
  const sw::ProcessGroupManager groups(layout);
  Stamped small(groups, 10);
  small.save(arguments.at(0), 1);
  try {
    Stamped(groups, std::stoll(arguments.at(1))).save(arguments.at(0), 2);
  } catch (const sw::CheckpointError& error) {
    say(error.what(), ", and save ", small.load(arguments.at(0)), " is kept");
    small.save_cleanly(arguments.at(0), 3);
  }
}

// FOLDER THEN: the other ranks "leave", or go on to "train".
SCENARIO(save_alone) {
  const sw::ProcessGroupManager groups(layout);
  Stamped state(groups, 10);
  if (groups.world().rank() == 0) state.save(arguments.at(0), 1);
  if (arguments.at(1) == "train") sw::all_reduce(torch::ones({4}), groups.tensor());
}

// FOLDER [RECORD]: three steps and a save. RECORD gets this rank's own tensors, for torch.load.
SCENARIO(train_and_save) {
  const sw::ProcessGroupManager groups(layout);
  const auto train = [&](const auto& then) {
    torch::manual_seed(0);
    CheckpointModel model(groups);
    sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(0.05).eps(1e-3));
    model.train_for(3, optimizer, groups);
    then(model, optimizer);
  };
  std::vector<double> later;
  train([&](CheckpointModel& model, sw::AdamW& optimizer) {
    for (int step = 0; step < 3; ++step) {
      model.train_for(1, optimizer, groups);
      later.push_back(model.loss().item<double>());
    }
  });
  train([&](CheckpointModel& model, sw::AdamW& optimizer) {
    sw::save(arguments.at(0), model, optimizer, groups,
             {{"step", 3},
              {"note", "naïve"},
              {"position", std::vector<int64_t>{1, 20}},
              {"later losses", later}});
    if (arguments.size() == 1) return;
    c10::Dict<std::string, torch::Tensor> record;
    for (const auto& item : model.named_parameters()) {
      record.insert(item.key(), item->detach());
      if (optimizer.state().count(item->unsafeGetTensorImpl()) == 0) continue;
      const auto& state =
          dynamic_cast<sw::AdamWParamState&>(*optimizer.state().at(item->unsafeGetTensorImpl()));
      record.insert("optimizer.exp_avg_sq." + item.key(), state.exp_avg_sq());
    }
    for (const auto& item : model.named_buffers()) record.insert(item.key(), *item);
    const auto bytes = torch::pickle_save(record);
    std::ofstream(arguments[1], std::ios::binary).write(bytes.data(), std::ssize(bytes));
  });
}

}  // namespace
