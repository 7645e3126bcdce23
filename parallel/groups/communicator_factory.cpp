#include "parallel/groups/communicator_factory.h"

#include "config/validation.h"
#include "shardwise/errors.h"
#include "transport/c10d/c10d_transport.h"
#include "transport/c10d/gloo_connection.h"
#include "util/text.h"

namespace shardwise::detail {

CommunicatorFactory::CommunicatorFactory(const Layout& layout, const Members& world, int model_size,
                                         c10::Device device, bool use_nccl)
    : layout_(layout),
      model_size_(model_size),
      device_(device),
      nccl_(use_nccl ? make_nccl_communicators(world, device, layout.share_gpus) : nullptr) {}

bool CommunicatorFactory::can_share_memory(const Members& members) const {
  return layout_.backend != "gloo" && members.count_on_this_host() > 1;
}

std::unique_ptr<Transport> CommunicatorFactory::host_transport(
    const std::string& name, const Members& members, const std::optional<Region>& region) const {
  // A subgroup's ranks on one host have no way to agree that /dev/shm is full, and carry on.
  if (layout_.backend == "gloo" || (members.is_subgroup && members.spans_hosts()))
    return make_gloo_transport(members, layout_.reduce_in_float32);
  const bool short_of_room = lacks_shared_memory(members, region);
  if (layout_.backend == "shm" && (short_of_room || members.spans_hosts())) {
    reject(layout_, "backend",
           concat("`backend: shm` cannot serve group '", name, "': ",
                  short_of_room ? "/dev/shm is full or missing" : "its ranks are not on one host",
                  "; write `backend: auto`"));
  }
  if (short_of_room) {
    TORCH_WARN("group '", name, "' uses Gloo, which is slower, because /dev/shm is full or ",
               "missing; make room there (in Docker, with --shm-size)");
  }
  return make_host_transport(members, region, layout_.reduce_in_float32);
}

std::shared_ptr<Communicator> CommunicatorFactory::connect(
    const std::string& name, const Members& members, const std::optional<Region>& region,
    std::shared_ptr<Counters> counters) const {
  Communicator::Options options{
      .name = name,
      .members = members,
      .device = device_,
      .check_calls = layout_.check_calls,
      .reduce_in_float32 = layout_.reduce_in_float32 && members.size() > 1,
      .host = host_transport(name, members, region),
      .copies = count_copies(members.ranks),
      .factory = shared_from_this(),
      .counters = std::move(counters)};
  if (nccl_ && !members.is_independent) {  // NCCL's calls cannot be ordered independently
    options.nccl = make_c10d_transport(make_nccl_connection(nccl_, name, members, *options.host),
                                       members.rank, members.size(), layout_.reduce_in_float32);
  }
  options.overlap = layout_.overlap && (options.nccl || options.host->name() != "shm");
  return make_process_owned<Communicator>(std::move(options));
}

std::shared_ptr<Communicator> CommunicatorFactory::connect_subgroup(
    const std::string& name, const Members& members, const Communicator& parent) const {
  const bool parent_found_no_room = can_share_memory(parent.members()) && !parent.shares_memory();
  std::optional<Region> region;
  if (can_share_memory(members) && !members.spans_hosts() && !parent_found_no_room) {
    region = find_or_reserve_region(*members.job->registry, members.ranks, members.key);
    if (!region) {
      // Gloo cannot stand in, since its store may have ended after start-up.
      const std::string cause = concat("cannot connect '", name, "': /dev/shm is full; make room ",
                                       "there, or write `backend: gloo`");
      members.job->detector->fail(cause);
      throw PeerError(cause);
    }
  }
  members.job->calls->add_group(name, members.ranks);
  return connect(name, members, region, parent.counters());
}

// It is here so that a communicator can be linked without the factory.
std::shared_ptr<Communicator> Communicator::subgroup(const std::vector<int>& ranks,
                                                     const std::string& purpose) {
  refuse_forked_child("a call");
  Members some = members();
  some.ranks.clear();
  for (const int rank : ranks) some.ranks.push_back(members().ranks[rank]);
  some.rank = static_cast<int>(std::ranges::find(ranks, members().rank) - ranks.begin());
  some.is_subgroup = true;
  const std::string its_name = concat(purpose, " ", join(some.ranks, "-"), " of ", name());
  some.key += "/" + its_name;
  const std::lock_guard lock(subgroups_mutex_);
  auto& found = subgroups_[its_name];
  if (!found) found = factory().connect_subgroup(its_name, some, *this);
  return found;
}

}  // namespace shardwise::detail
