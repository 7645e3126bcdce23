#pragma once

#include <memory>
#include <string>

#include "parallel/groups/communicator.h"
#include "shardwise/config/layout.h"
#include "transport/c10d/nccl_connection.h"
#include "transport/hosts/host_transport.h"

namespace shardwise::detail {

/// Chooses each group's transports and makes its communicator.
///
/// A group is set up in two steps. Its first rank on each host calls `reserve_host_region`, and
/// sends the result to the others there. Then all ranks pass it to `connect`.
class CommunicatorFactory : public std::enable_shared_from_this<CommunicatorFactory> {
 public:
  CommunicatorFactory(const Layout& layout, const Members& world, int model_size,
                      c10::Device device, bool use_nccl);

  /// Whether this rank is to share memory with other members.
  bool can_share_memory(const Members& members) const;
  std::shared_ptr<Communicator> connect(
      const std::string& name, const Members& members, const std::optional<Region>& region,
      std::shared_ptr<Counters> counters = std::make_shared<Counters>()) const;

  /// Connects some ranks of `parent`. It waits for none of them, and the others take no part.
  std::shared_ptr<Communicator> connect_subgroup(const std::string& name, const Members& members,
                                                 const Communicator& parent) const;

 private:
  /// How many copies of the model these ranks lie in. They span all of `data`, or none of it.
  int count_copies(const std::vector<int>& ranks) const {
    return ranks.back() / model_size_ - ranks.front() / model_size_ + 1;
  }
  std::unique_ptr<Transport> host_transport(const std::string& name, const Members& members,
                                            const std::optional<Region>& region) const;

  Layout layout_;
  int model_size_;
  c10::Device device_;
  std::shared_ptr<NcclCommunicators> nccl_;
};

}  // namespace shardwise::detail
