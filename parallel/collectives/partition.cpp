#include "shardwise/parallel/partition.h"

#include <numeric>

#include "config/validation.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/groups/communicator.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise {

using detail::concat;

Partition Partition::even(int64_t n, int64_t ranks, std::optional<int64_t> pieces) {
  if (n < 0 || ranks < 1 || ranks > detail::kMaxRanks) {
    throw Error(concat("Partition::even: cannot split ", n, " over ", ranks,
                       " ranks; give a length of 0 or more, and 1 to ", detail::kMaxRanks,
                       " ranks"));
  }
  if (pieces && pieces != n && (*pieces < 1 || n % *pieces != 0)) {
    throw Error(concat("Partition::even: ", n, " is not ", *pieces,
                       " equal pieces; give a number of pieces that divides it"));
  }
  const int64_t count = pieces.value_or(n);
  const int64_t piece = n == 0 ? 0 : n / count;
  std::vector<int64_t> sizes(ranks, count / ranks * piece);
  for (int64_t rank = 0; rank < count % ranks; ++rank) sizes[rank] += piece;
  return {std::move(sizes), n};
}

Partition Partition::from_sizes(std::vector<int64_t> sizes) {
  int64_t total = 0;
  bool valid = !sizes.empty();
  for (const int64_t size : sizes) {
    valid = valid && size >= 0 && !__builtin_add_overflow(total, size, &total);
  }
  if (!valid) {
    throw Error(concat("Partition::from_sizes: got [", detail::join(sizes),
                       "]; give one length of 0 or more for each rank"));
  }
  return {std::move(sizes), total};
}

Partition Partition::of(const at::Tensor& x, int64_t dim, const Group& group) {
  return group.communicator().run("Partition::of", 0, [&](detail::CallContext& call) {
    detail::check_tensor(x);
    return detail::partition_to_join(call, std::nullopt, x.size(detail::wrap_dim(dim, x.sizes())));
  });
}

void Partition::check_rank(int64_t rank) const {
  if (rank < 0 || rank >= std::ssize(sizes_)) {
    throw Error(concat("the partition ", *this, " has no rank ", rank,
                       "; give a rank within the group, not a world rank"));
  }
}

int64_t Partition::size(int64_t rank) const {
  check_rank(rank);
  return sizes_[rank];
}

int64_t Partition::offset(int64_t rank) const {
  check_rank(rank);
  return std::accumulate(sizes_.begin(), sizes_.begin() + rank, int64_t{0});
}

std::ostream& operator<<(std::ostream& stream, const Partition& partition) {
  return stream << '[' << detail::join(partition.sizes()) << ']';
}

}  // namespace shardwise
