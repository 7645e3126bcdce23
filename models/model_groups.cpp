#include "model_groups.h"

#include "shardwise/errors.h"

namespace shardwise::models::detail {
namespace {

/// More than one means that the groups share an axis.
int64_t ranks_in_both(const Group& one, const Group& other) {
  if (one.size() == 1 || other.size() == 1) return 1;  // `Group{}` does not know its world rank
  return std::ranges::count_if(
      one.ranks(), [&](int rank) { return std::ranges::binary_search(other.ranks(), rank); });
}

}  // namespace

Group context_group_of(const ModelOptions& options, const ProcessGroupManager& groups) {
  if (options.context_group.empty()) return {};
  const Group& context = groups.group(options.context_group);
  for (const Group* taken : {&groups.data(), &groups.pipeline(), &groups.tensor()}) {
    if (ranks_in_both(context, *taken) == 1) continue;
    throw ConfigError(c10::str("CausalLM: the context group '", context.name(), "' includes `",
                               taken->name(), "`; give it an axis of its own, as in ",
                               "`axes: {context: 2}`"));
  }
  return context;
}

Group expert_group_of(const ModelOptions& options, const Group& context,
                      const ProcessGroupManager& groups) {
  const Group& experts = groups.group(options.expert_group);
  if (ranks_in_both(experts, groups.tensor()) * ranks_in_both(experts, context) == experts.size())
    return experts;
  throw ConfigError(c10::str("CausalLM: the expert group '", experts.name(), "' has an axis along ",
                             "which the model does not divide its tokens; give `tensor`, the ",
                             "context group, or a named group of both"));
}

}  // namespace shardwise::models::detail
