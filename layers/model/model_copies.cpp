#include "layers/model/model_copies.h"

#include "layers/model/module_walk.h"
#include "shardwise/layers/dropout.h"

namespace shardwise::detail {

void tell_dropouts_their_copy(ModuleRef model, const Group& data) {
  const auto copy = data.size() > 1 ? std::make_shared<ModelCopy>() : nullptr;
  if (copy) copy->index = data.rank();
  for_each_module(model.get(), [&](const std::string&, const torch::nn::Module& module) {
    const auto* dropout = dynamic_cast<const DropoutImpl*>(&module);
    if (dropout == nullptr) return;
    auto& known = const_cast<DropoutImpl*>(dropout)->model_copy();
    // An earlier record is kept if it is right, because it knows whether the warning was given.
    if (!known || !copy || known->index != copy->index) known = copy;
  });
}

}  // namespace shardwise::detail
