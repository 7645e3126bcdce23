#include "shardwise/errors.h"
#include "shardwise/layers/context_parallel.h"
#include "util/text.h"

namespace shardwise {

// The early stripes are in rank order, so they are one segment. The late ones are in the opposite
// order, so each is a segment of its own.
Split context_split(int64_t length, int64_t dim, const Group& group) {
  if (length < 0) {
    throw Error(detail::concat("context_split: the length is ", length, "; give 0 or more"));
  }
  Split split{dim, Partition::even(length, group.size()), group};
  if (group.size() == 1) return split;
  std::vector<int64_t> early = split.partition.sizes();
  for (int64_t& size : early) size -= size / 2;
  split.segment_partitions.push_back(Partition::from_sizes(early));
  for (int rank = group.size() - 1; rank >= 0; --rank) {
    std::vector<int64_t> late(group.size());
    late[rank] = split.partition.size(rank) - early[rank];
    split.segment_partitions.push_back(Partition::from_sizes(std::move(late)));
  }
  return split;
}

}  // namespace shardwise
