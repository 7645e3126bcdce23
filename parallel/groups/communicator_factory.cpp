#include "parallel/groups/communicator_factory.h"

#include "config/validation.h"
#include "shardwise/parallel/collectives.h"
#include "transport/c10d/c10d_transport.h"
#include "transport/c10d/gloo_connection.h"
#include "transport/shm/shm_transport.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr const char* kNoRoom = "no room";

}  // namespace

Connector::Connector(const Layout& layout, const Members& world, int model_size, c10::Device device,
                     bool use_nccl)
    : layout_(layout),
      model_size_(model_size),
      device_(device),
      nccl_(use_nccl ? make_nccl_hub(world, device, layout.share_gpus) : nullptr) {}

bool Connector::can_share_memory(const Members& members) const {
  const auto& board = members.job->board;
  return layout_.backend != "gloo" && board && board->has_all(members.ranks);
}

std::string Connector::offer(const Members& members) const {
  const auto region = reserve_region(*members.job->board, members.size());
  return region ? concat(region->offset, " ", region->capacity) : kNoRoom;
}

std::unique_ptr<Transport> Connector::host_transport(const std::string& name,
                                                     const Members& members,
                                                     const std::string& offer) const {
  Region region{};
  if (std::istringstream(offer) >> region.offset >> region.capacity) {
    return make_shm_transport(members, region);
  }
  const bool short_of_room = offer == kNoRoom || !members.job->board;
  if (layout_.backend == "shm") {
    reject(layout_, "backend",
           concat("`backend: shm` cannot serve group '", name, "': ",
                  short_of_room ? "/dev/shm is full or missing" : "its ranks are not on one host",
                  "; write `backend: auto`"));
  }
  if (short_of_room && layout_.backend != "gloo") {
    TORCH_WARN("group '", name, "' uses Gloo, which is slower, because /dev/shm is full or ",
               "missing; make room there (in Docker, with --shm-size)");
  }
  return make_c10d_transport(make_gloo_link(members), members.rank, members.size(),
                             layout_.reduce_in_float32);
}

std::shared_ptr<Channel> Connector::connect(const std::string& name, const Members& members,
                                            const std::string& offer,
                                            std::shared_ptr<Tally> tally) const {
  Channel::Parts parts{.name = name,
                       .members = members,
                       .device = device_,
                       .check_calls = layout_.check_calls,
                       .host = host_transport(name, members, offer),
                       // A group spans all of `data`, the slowest axis, or none of it.
                       .copies = (members.ranks.back() - members.ranks.front()) / model_size_ + 1,
                       .connector = shared_from_this(),
                       .tally = std::move(tally)};
  if (nccl_) {
    parts.nccl = make_c10d_transport(make_nccl_link(nccl_, members, *parts.host), members.rank,
                                     members.size(), layout_.reduce_in_float32);
  }
  parts.overlap = layout_.overlap && (parts.nccl || parts.host->name() != "shm");
  return std::make_shared<Channel>(std::move(parts));
}

Group open_sibling(const Group& group, const std::string& name) {
  const Connector& connector = group.channel().connector();
  Members members = group.channel().members();
  members.key += concat("/", group.channel().next_number("channel"));
  const bool offers = members.rank == 0 && connector.can_share_memory(members);
  const auto offer = all_gather_object(offers ? connector.offer(members) : "", group).front();
  return Group(connector.connect(name, members, offer.toStringRef(), group.channel().tally()));
}

}  // namespace shardwise::detail
