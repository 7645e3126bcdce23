// The ranks go in rounds. In each, every writer is sent one piece, and then all write side by side.
// A rank whose disk has failed goes on sending its parts, so that all reach the next agreement.

#include "training/checkpoint/writer.h"

#include <set>

#include "parallel/groups/call_signature.h"
#include "safetensors/output_file.h"
#include "safetensors/save_folder.h"
#include "training/checkpoint/all_ranks.h"
#include "training/checkpoint/replica_drift.h"
#include "training/checkpoint/save_plan.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// This rank's files. After a failure it does nothing, until `finish` throws that.
class OwnFiles {
 public:
  void open(const std::filesystem::path& folder, const std::string& id, int writer,
            const WriterPlan& plan) {
    for (size_t i = 0; i < files_.size(); ++i) {
      if (plan.headers[i].empty()) continue;
      files_[i].emplace(folder / saved_file_name(id, writer, i == 1)).write(0, plan.headers[i]);
    }
  }

  void write(const Piece& piece, const at::Tensor& values) {
    if (failure_) return;
    try {
      const at::Tensor packed = packed_on_host(piece.tensor->transpose ? values.t() : values);
      files_.at(piece.tensor->is_state ? 1 : 0)->write(piece.offset, bytes_of_packed(packed));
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

 private:
  std::array<std::optional<OutputFile>, 2> files_;
  std::exception_ptr failure_;
};

void write_files(const std::filesystem::path& folder, const std::vector<Outgoing>& tensors,
                 Manifest& manifest, const ProcessGroupManager& groups) {
  std::vector<WriterPlan> plans;
  OwnFiles files;
  size_t rounds = 0;
  on_all_ranks(groups, [&] {
    if (!sees_save(folder, manifest.id)) {
      throw CheckpointError(folder.string() +
                            " is not the folder that rank 0 saves to; give all ranks one folder, "
                            "on a file system that they share");
    }
    plans = plan_writers(tensors, groups.world().size(), manifest);
    for (int writer = 0; writer < std::ssize(plans); ++writer) {
      rounds = std::max(rounds, plans[writer].pieces.size());
      if (plans[writer].rank == groups.world().rank())
        files.open(folder, manifest.id, writer, plans[writer]);
    }
  });
  for (size_t round = 0; round < rounds; ++round) {
    std::pair<const Piece*, at::Tensor> mine;
    for (const WriterPlan& plan : plans) {
      if (round >= plan.pieces.size()) continue;
      const Piece& piece = plan.pieces[round];
      const Caller name(piece.tensor->stored);
      at::Tensor values = gather_window(piece.tensor->source, piece.window, plan.rank, groups);
      if (values.defined()) mine = {&piece, std::move(values)};
    }
    if (mine.first != nullptr) files.write(*mine.first, mine.second);
  }
  on_all_ranks(groups, [&] { files.finish(); });
}

/// Leaves tensors whose replicas differ to the first rank. Returns the warning, if any do.
std::string settle_drift(std::vector<Outgoing>& tensors, const std::vector<ModelTensor>& sources,
                         const ProcessGroupManager& groups) {
  constexpr size_t kMostNamed = 8;
  const std::vector<int> ranks = find_drifted_ranks(sources, groups);
  std::set<std::string> drifted;
  std::vector<std::string> named;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (ranks[i] == 0) continue;
    drifted.insert(sources[i].name());
    if (named.size() < kMostNamed)
      named.push_back(concat("`", sources[i].name(), "` on rank ", ranks[i]));
  }
  for (Outgoing& tensor : tensors) tensor.from_first_rank = drifted.contains(tensor.source.name());
  if (drifted.empty()) return {};
  return concat(
      "the first replica was saved, but others differ from it: ", join(named),
      drifted.size() > kMostNamed ? concat(" and ", drifted.size() - kMostNamed, " more") : "",
      ". check_replicas tells by how much.");
}

}  // namespace

void write_checkpoint(const std::filesystem::path& folder, const SaveContents& contents,
                      const ProcessGroupManager& groups) {
  const bool is_first = groups.world().rank() == 0;
  Manifest manifest = contents.manifest;
  std::vector<Outgoing> tensors;
  on_all_ranks(groups, [&] { tensors = list_outgoing(contents, manifest); });
  std::vector<ModelTensor> sources = contents.weights;
  sources.insert(sources.end(), contents.state.begin(), contents.state.end());
  check_same_model(sources, groups);
  const std::string warning = settle_drift(tensors, sources, groups);

  std::optional<SaveFolder> hold;
  on_all_ranks(groups, [&] {
    if (!is_first) return;
    for (const auto& [name, values] : contents.extras) {
      tensors.push_back(whole_outgoing({{name}, values, {}, false}, name, true));
      tensors.back().from_first_rank = true;
    }
    hold.emplace(folder, contents.is_export);
  });
  manifest.id = first_finding(is_first ? hold->id() : "", groups);
  // After any other error, a rank may still be writing: its files are the next save's to remove.
  try {
    write_files(folder, tensors, manifest, groups);
    on_all_ranks(groups, [&] {
      if (!is_first) return;
      hold->commit(manifest);
      hold->tidy();
      hold.reset();
    });
  } catch (const CheckpointError&) {
    if (hold) hold->tidy();
    throw;
  }
  if (warning.empty()) return;
  TORCH_WARN(Caller::current(), ": ", warning);
}

}  // namespace shardwise::detail
