// A save runs in rounds. In each, one chunk is gathered on every writer, and then all writers write
// in parallel. A rank whose disk has failed keeps taking part in the gathers, so that all ranks
// reach the next `on_all_ranks`, which reports the error.

#include "training/checkpoint/writer.h"

#include <set>

#include "parallel/groups/call_signature.h"
#include "safetensors/file_writer.h"
#include "safetensors/save_folder.h"
#include "training/checkpoint/all_ranks.h"
#include "training/checkpoint/divergence.h"
#include "training/checkpoint/replica_drift.h"
#include "training/checkpoint/save_plan.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// The files that this rank writes. After a failed write it skips the rest, and `finish` throws.
class RankFiles {
 public:
  void open(const std::filesystem::path& folder, const std::string& id, int writer,
            const WriterPlan& plan) {
    for (size_t i = 0; i < files_.size(); ++i) {
      if (plan.files[i].empty()) continue;
      files_[i].emplace(folder / saved_file_name(id, writer, i == 1), plan.files[i]);
    }
  }

  void write(const Chunk& chunk, const at::Tensor& values) {
    if (failure_) return;
    try {
      const at::Tensor packed = packed_on_host(chunk.item->transpose ? values.t() : values);
      files_.at(chunk.item->is_state ? 1 : 0)
          ->write(chunk.item->stored, chunk.offset, bytes_of_packed(packed));
      divergence.add(chunk.item->source, packed);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  void finish() {
    if (failure_) std::rethrow_exception(failure_);
    for (auto& file : files_) {
      if (file) file->finish();
    }
  }

  DivergenceCheck divergence;

 private:
  std::array<std::optional<SafetensorsWriter>, 2> files_;
  std::exception_ptr failure_;
};

/// Returns what was found in the values that all ranks wrote.
DivergenceCheck write_files(const std::filesystem::path& folder, const std::vector<SaveItem>& items,
                            Manifest& manifest, const ProcessGroupManager& groups) {
  std::vector<WriterPlan> plans;
  RankFiles files;
  size_t rounds = 0;
  on_all_ranks(groups, [&] {
    if (!save_marker_exists(folder, manifest.id)) {
      throw CheckpointError(folder.string() +
                            " is not the folder that rank 0 saves to; give all ranks one folder, "
                            "on a file system that they share");
    }
    plans = plan_writers(items, groups, manifest);
    for (int writer = 0; writer < std::ssize(plans); ++writer) {
      rounds = std::max(rounds, plans[writer].chunks.size());
      if (plans[writer].rank == groups.world().rank())
        files.open(folder, manifest.id, writer, plans[writer]);
    }
  });
  for (size_t round = 0; round < rounds; ++round) {
    std::pair<const Chunk*, at::Tensor> mine;
    for (const WriterPlan& plan : plans) {
      if (round >= plan.chunks.size()) continue;
      const Chunk& chunk = plan.chunks[round];
      const CallScope name(chunk.item->stored);
      at::Tensor values = gather_slice(chunk.item->source, chunk.slice, plan.rank, groups);
      if (values.defined()) mine = {&chunk, std::move(values)};
    }
    if (mine.first != nullptr) files.write(*mine.first, mine.second);
  }
  on_all_ranks(groups, [&] { files.finish(); });
  files.divergence.gather(groups);
  return files.divergence;
}

/// Makes the first replica write the tensors whose replicas differ. Returns a warning if there are
/// any.
std::string assign_drifted_to_first_rank(std::vector<SaveItem>& items,
                                         const std::vector<ModelTensor>& sources,
                                         const ProcessGroupManager& groups) {
  constexpr size_t kMaxNamed = 8;
  const std::vector<int> ranks = find_drifted_ranks(sources, groups);
  std::set<std::string> drifted;
  std::vector<std::string> named;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (ranks[i] == 0) continue;
    drifted.insert(sources[i].name());
    if (named.size() < kMaxNamed)
      named.push_back(concat("`", sources[i].name(), "` on rank ", ranks[i]));
  }
  for (SaveItem& item : items) item.from_first_rank = drifted.contains(item.source.name());
  if (drifted.empty()) return {};
  return concat(
      "the first replica was saved, but others differ from it: ", join(named),
      drifted.size() > kMaxNamed ? concat(" and ", drifted.size() - kMaxNamed, " more") : "",
      ". check_replicas tells by how much.");
}

}  // namespace

void write_checkpoint(const std::filesystem::path& folder, const SaveContents& contents,
                      const ProcessGroupManager& groups) {
  const bool is_first = groups.world().rank() == 0;
  Manifest manifest = contents.manifest;
  std::vector<SaveItem> items;
  on_all_ranks(groups, [&] { items = list_items(contents, manifest); });
  std::vector<ModelTensor> sources = contents.weights;
  sources.insert(sources.end(), contents.state.begin(), contents.state.end());
  check_same_model(sources, groups.axes());
  const std::string warning = assign_drifted_to_first_rank(items, sources, groups);

  std::optional<SaveFolder> locked;
  on_all_ranks(groups, [&] {
    if (!is_first) return;
    for (const auto& [name, values] : contents.extras) {
      items.push_back(whole_item({{name}, values, {}, false}, name, true));
      items.back().from_first_rank = true;
    }
    locked.emplace(folder, contents.is_export);
  });
  manifest.id = first_nonempty(is_first ? locked->id() : "", groups);
  // Clean up only after a `CheckpointError`. After any other error a rank may still be writing, so
  // the next save removes its files.
  try {
    const DivergenceCheck divergence = write_files(folder, items, manifest, groups);
    divergence.record_in(manifest);
    on_all_ranks(groups, [&] {
      if (!is_first) return;
      divergence.check_replaces(locked->committed());
      locked->commit(manifest);
      locked->try_remove_garbage();
      locked.reset();
    });
  } catch (const CheckpointError&) {
    if (locked) locked->try_remove_garbage();
    throw;
  }
  if (warning.empty()) return;
  TORCH_WARN(CallScope::current(), ": ", warning);
}

}  // namespace shardwise::detail
