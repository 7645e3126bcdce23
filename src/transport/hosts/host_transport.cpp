#include "transport/hosts/host_transport.h"

#include "transport/c10d/gloo_connection.h"
#include "transport/hosts/two_level_transport.h"
#include "transport/local_transports.h"
#include "transport/shm/shm_transport.h"
#include "util/text.h"

namespace shardwise::detail {

std::string reserve_host_region(const Members& local) {
  const auto region = reserve_region(*local.job->registry, local.size());
  return region ? concat(region->offset, " ", region->capacity) : "no room";
}

std::optional<Region> parse_region(const std::string& text) {
  Region region{};
  if (std::istringstream(text) >> region.offset >> region.capacity) return region;
  return std::nullopt;
}

bool lacks_shared_memory(const Members& members, const std::optional<Region>& region) {
  return !members.job->registry || (!region && members.count_on_this_host() > 1);
}

std::unique_ptr<Transport> make_host_transport(const Members& members,
                                               const std::optional<Region>& region,
                                               bool reduce_in_float32) {
  const auto hosts = std::ssize(members_by_host(members));
  if (hosts == members.size()) return make_gloo_transport(members, reduce_in_float32);
  const Members local = members.on_this_host();
  auto within = local.size() == 1 ? make_single_rank_transport()
                : region          ? make_shm_transport(local, *region)
                                  : make_gloo_transport(local, reduce_in_float32);
  if (hosts == 1) return within;
  return make_two_level_transport(members, std::move(within), reduce_in_float32);
}

}  // namespace shardwise::detail
