// The build compiles this file, and no other, for avx2.
#include "kernels/reduce_body.h"

namespace shardwise::detail {

Kernel find_avx2_kernel(Element element, ReduceOp op) { return find_kernel(element, op); }

}  // namespace shardwise::detail
