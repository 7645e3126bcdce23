#include "layers/tiles/halo.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "parallel/collectives/call_steps.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/halo.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

Tensor new_tile(const Tensor& like, int64_t dim, int64_t length) {
  return at::empty(with_length(like.sizes(), dim, length),
                   like.options().memory_format(format_of(like)));
}

/// Calls `visit(slice of x, slice of packed)`. The slices lie one after another in `packed`.
template <typename Visit>
void for_each_slice(const Tensor& x, int64_t dim, const std::vector<IndexRange>& slices,
                    const Tensor& packed, const Visit& visit) {
  int64_t done = 0;
  for (const auto& [first, count] : slices) {
    visit(x.narrow(dim, first, count), packed.narrow(dim, done, count));
    done += count;
  }
}

struct HaloCall : torch::CustomClassHolder {
  HaloCall(std::shared_ptr<const Halo> halo, bool folds) : halo(std::move(halo)), folds(folds) {}

  std::shared_ptr<const Halo> halo;
  bool folds;
  std::string caller = CallScope::current();
};

}  // namespace

/// `extend` or `fold`. Each is the other's backward.
struct HaloFunction : torch::autograd::Function<HaloFunction> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const c10::intrusive_ptr<HaloCall>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    if (call->folds) return call->halo->add_up(x);
    const Tensor range = call->halo->assemble(x, call->halo->exchange(x));
    return range.is_alias_of(x) ? range.clone(format_of(x)) : range;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto held = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const HaloCall&>(*held);
    const CallScope forward(call.caller);
    const CallScope backward("backward");
    if (!call.folds) return {call.halo->fold(gradients[0]), Tensor()};
    auto linear = std::make_shared<Halo>(*call.halo);
    linear->fill_ = 0;  // a constant has no derivative
    return {linear->extend(gradients[0]), Tensor()};
  }
};

std::vector<int64_t> bounds_of(const Partition& partition) {
  std::vector<int64_t> bounds(partition.sizes().size() + 1);
  std::partial_sum(partition.sizes().begin(), partition.sizes().end(), bounds.begin() + 1);
  return bounds;
}

void require_contiguous(const Split& split) {
  require(segment_count(split) == 1, "dim ", split.dim,
          " is split in segments or stripes; give each rank one run of indices");
}

Halo::Halo(Split split, const std::vector<IndexRange>& wanted, Border border,
           const at::Scalar& fill, const std::string& about)
    : split_(std::move(split)),
      fill_(fill),
      about_(concat("partition ", split_.partition, ", ", about)),
      length_(wanted[split_.group.rank()].count) {
  const int self = split_.group.rank();
  const int ranks = split_.group.size();
  const std::vector<int64_t> bounds = bounds_of(split_.partition);
  std::map<std::pair<int, int>, int64_t> traffic;  // from an owner to a rank
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<HaloPiece> pieces = halo_pieces(bounds, wanted[rank], border);
    std::ranges::stable_sort(pieces, {}, &HaloPiece::owner);
    for (const HaloPiece& piece : pieces) {
      const bool travels = piece.owner != rank && piece.owner != HaloPiece::kNoOwner;
      if (travels) traffic[{piece.owner, rank}] += piece.length;
      if (piece.owner == self && travels) sent_.push_back({piece.source, piece.length});
      if (rank != self) continue;
      if (piece.owner == self) {
        own_.push_back(piece);
      } else {
        (travels ? received_ : fills_).push_back({piece.target, piece.length});
      }
    }
  }
  std::ranges::stable_sort(own_, std::greater(), &HaloPiece::length);
  std::vector<int64_t> sent(ranks), received(ranks);
  int64_t longest = 0;
  for (const auto& [route, length] : traffic) {
    if (route.first == self) sent[route.second] = length;
    if (route.second == self) received[route.first] = length;
    longest = std::max(longest, length);
  }
  plan_ = {split_.dim, split_.dim, Partition::from_sizes(std::move(sent)),
           Partition::from_sizes(std::move(received)), longest};
}

Tensor Halo::transfer(const Tensor& x, const std::vector<IndexRange>& slices,
                      const AllToAllPlan& plan) const {
  Tensor packed = at::empty(with_length(x.sizes(), split_.dim, plan.sent.total()), x.options());
  if (split_.group.size() == 1) return packed;
  for_each_slice(x, split_.dim, slices, packed,
                 [](const Tensor& slice, const Tensor& place) { place.copy_(slice); });
  return split_.group.communicator().run("halo_exchange", value_bytes(packed),
                                         [&](CallContext& call) {
                                           call.signature.contents = about_;
                                           return all_to_all(call, packed, plan);
                                         });
}

// The call is made even if nothing travels, so that it meets a rank with an invalid tile.
Tensor Halo::exchange(const Tensor& x) const { return transfer(x, sent_, *plan_); }

Tensor Halo::assemble(const Tensor& x, const Tensor& received) const {
  const int64_t dim = split_.dim;
  if (!own_.empty() && own_[0].length == length_) return x.narrow(dim, own_[0].source, length_);
  Tensor range = new_tile(x, dim, length_);
  for (const HaloPiece& piece : own_) {
    range.narrow(dim, piece.target, piece.length).copy_(x.narrow(dim, piece.source, piece.length));
  }
  for (const auto& [first, count] : fills_) range.narrow(dim, first, count).fill_(fill_);
  for_each_slice(range, dim, received_, received,
                 [](const Tensor& place, const Tensor& slice) { place.copy_(slice); });
  return range;
}

Tensor Halo::add_up(const Tensor& gradient) const {
  const int64_t dim = split_.dim;
  const Tensor returned =
      plan_->longest > 0 ? transfer(gradient, received_, plan_->reversed()) : Tensor();
  Tensor sum = new_tile(gradient, dim, split_.partition.size(split_.group.rank()));
  // The longest piece is copied, so that most values are written only once.
  const HaloPiece longest = own_.empty() ? HaloPiece{} : own_[0];
  sum.slice(dim, 0, longest.source).zero_();
  sum.slice(dim, longest.source + longest.length).zero_();
  for (const HaloPiece& piece : own_) {
    const Tensor place = sum.narrow(dim, piece.source, piece.length);
    const Tensor slice = gradient.narrow(dim, piece.target, piece.length);
    &piece == own_.data() ? place.copy_(slice) : place.add_(slice);
  }
  for_each_slice(sum, dim, sent_, returned,
                 [](const Tensor& place, const Tensor& slice) { place.add_(slice); });
  return sum;
}

Tensor Halo::extend(const Tensor& x) const {
  return HaloFunction::apply(x, c10::make_intrusive<HaloCall>(shared_from_this(), false));
}

Tensor Halo::fold(const Tensor& gradient) const {
  return HaloFunction::apply(gradient, c10::make_intrusive<HaloCall>(shared_from_this(), true));
}

}  // namespace detail

at::Tensor halo_exchange(const at::Tensor& x, const Split& split, int64_t before, int64_t after,
                         bool periodic) {
  Split checked = split;
  try {
    detail::check_tensor(x);
    checked.dim = detail::wrap_dim(split.dim, x.sizes());
    detail::check_partition_to_join(split.partition, x.size(checked.dim), split.group.rank(),
                                    split.group.size());
    detail::require_contiguous(split);
    detail::require(std::min(before, after) >= 0 && std::max(before, after) <= detail::kMaxHalo,
                    "the halo is ", before, " before and ", after, " after; give 0 to ",
                    detail::kMaxHalo);
    detail::require(!periodic || split.partition.total() > 0 || before + after == 0,
                    "an empty dimension cannot be periodic");
  } catch (const detail::InvalidArgument& invalid) {
    split.group.communicator().fail_call("halo_exchange", invalid.what());
  }
  std::vector<detail::IndexRange> wanted(split.group.size());
  const std::vector<int64_t> bounds = detail::bounds_of(split.partition);
  for (int rank = 0; rank < split.group.size(); ++rank) {
    wanted[rank] = {bounds[rank] - before, before + split.partition.size(rank) + after};
  }
  const auto halo = std::make_shared<detail::Halo>(
      checked, wanted, periodic ? detail::Border::Periodic : detail::Border::Constant, 0,
      detail::concat(before, " before, ", after, " after", periodic ? ", periodic" : ""));
  const detail::CallScope note(detail::gradient_note(x));
  return halo->extend(x);
}

}  // namespace shardwise
