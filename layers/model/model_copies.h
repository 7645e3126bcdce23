#pragma once

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// Tells the model's Dropouts which of `data`'s copies they belong to, so that the copies never
/// share a mask by mistake. It does not communicate.
void tell_dropouts_their_copy(ModuleRef model, const Group& data);

}  // namespace shardwise::detail
