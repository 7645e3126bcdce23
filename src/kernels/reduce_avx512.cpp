// The build compiles this file, and no other, for avx512.
#include "kernels/reduce_body.h"

namespace shardwise::detail {

Kernel find_avx512_kernel(Element element, ReduceOp op) { return find_kernel(element, op); }

}  // namespace shardwise::detail
