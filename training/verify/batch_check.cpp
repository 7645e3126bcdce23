#include "training/verify/batch_check.h"

#include <set>

#include "layers/model/model_tensors.h"
#include "parallel/collectives/replicated_inputs.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"
#include "training/checkpoint/replica_drift.h"
#include "util/text.h"

namespace shardwise::detail {

at::Tensor BatchCheck::observe(const std::function<at::Tensor()>& forward) {
  std::set<std::string> used_groups;
  const ReplicatedInputObserver observer([&](const at::Tensor& x, const Group& group) {
    if (x.requires_grad() && x.is_leaf()) return;  // a parameter
    // A later activation may differ through a mistake in the layers before it.
    if (!used_groups.insert(group.name()).second && x.requires_grad()) return;
    const size_t hash = std::hash<std::string_view>()(bytes_of_packed(packed_on_host(x)));
    inputs_.push_back({group, CallScope::current(), static_cast<int64_t>(hash)});
  });
  return forward();
}

std::string BatchCheck::find_difference(const ProcessGroupManager& groups) const {
  std::string finding;
  for (const Group& axis : groups.axes()) {
    if (axis.name() == "data") continue;
    std::vector<const Input*> along;
    std::vector<int64_t> hashes;
    for (const Input& input : inputs_) {
      if (common_ranks(input.group, axis) != axis.size()) continue;
      along.push_back(&input);
      hashes.push_back(input.hash);
    }
    const auto first = all_gather_object(hashes, axis).front().toIntVector();
    const auto odd = std::ranges::mismatch(hashes, first).in1;
    if (!finding.empty() || first.size() != hashes.size() || odd == hashes.end()) continue;
    finding = concat("the ranks of ", axis.name(), " got different batches (the input of ",
                     along[odd - hashes.begin()]->caller, " differs): ", kSameBatchAdvice);
  }
  return first_nonempty(finding, groups);
}

}  // namespace shardwise::detail
