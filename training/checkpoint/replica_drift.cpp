#include "training/checkpoint/replica_drift.h"

#include "shardwise/parallel/collectives.h"
#include "training/checkpoint/all_ranks.h"

namespace shardwise::detail {

at::Tensor packed_on_host(const at::Tensor& x) {
  return x.detach().resolve_conj().resolve_neg().contiguous().cpu();
}

std::string_view bytes_of_packed(const at::Tensor& packed) {
  return {static_cast<const char*>(packed.data_ptr()), packed.nbytes()};
}

std::vector<int> find_drifted_ranks(const std::vector<ModelTensor>& tensors,
                                    const ProcessGroupManager& groups) {
  std::vector<Replicas> replicas;
  replicas.reserve(tensors.size());
  for (const ModelTensor& entry : tensors) replicas.push_back(entry.replicas(groups));
  const at::Tensor mine = at::zeros({std::ssize(tensors)}, at::kLong);
  on_all_ranks(groups, [&] {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (replicas[i].count() == 1 || !tensors[i].is_here()) continue;
      const size_t hash =
          std::hash<std::string_view>()(bytes_of_packed(packed_on_host(tensors[i].tensor)));
      mine.data_ptr<int64_t>()[i] = static_cast<int64_t>(hash);
    }
  });
  const at::Tensor all = gather_from_all_ranks(mine, groups);
  const auto hashes = all.accessor<int64_t, 2>();

  std::vector<int> drifted(tensors.size());
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    for (int rank = groups.world().size() - 1; rank > 0 && tensors[i].is_here(); --rank) {
      if (!replicas[i].is_held_by(rank)) continue;
      if (hashes[rank][i] != hashes[replicas[i].first_holder(rank)][i]) drifted[i] = rank;
    }
  }
  // Only a stage that holds some state knows how its optimizer has split it.
  all_reduce_(at::from_blob(drifted.data(), {std::ssize(drifted)}, at::kInt), groups.pipeline(),
              ReduceOp::Max);
  return drifted;
}

}  // namespace shardwise::detail
