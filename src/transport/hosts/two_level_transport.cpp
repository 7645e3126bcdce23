// A collective has three steps. The ranks of each host combine their data. Then one rank of each,
// the leader, exchanges it with the other leaders. Last, each leader hands the result to its host.
// So a host sends what one rank would, however many ranks it has, and all get the leaders' bits.
//
// An all-to-all has nothing to combine. Its parts for other hosts go straight to their ranks.

#include "transport/hosts/two_level_transport.h"

#include <c10/util/accumulate.h>

#include <map>

#include "transport/c10d/gloo_connection.h"
#include "transport/parts.h"

namespace shardwise::detail {
namespace {

/// A host that lacks a rank times out first, then the other leaders, then the ranks behind them.
constexpr double kLeaderGraceSeconds = 2;
constexpr double kFollowerGraceSeconds = 5;

/// The most that a leader receives in one round of a reduce-scatter.
constexpr int64_t kRoundBytes = 4 << 20;

class TwoLevelTransport final : public Transport {
 public:
  TwoLevelTransport(const Members& members, std::unique_ptr<Transport> local,
                    bool reduce_in_float32)
      : hosts_(members_by_host(members)),
        rank_(members.rank),
        size_(members.size()),
        host_(host_of(rank_)),
        reduce_in_float32_(reduce_in_float32),
        local_(std::move(local)),
        direct_(make_gloo_transport(members, reduce_in_float32)) {
    Members leaders{members.job, members.key + "/leaders", {}, host_};
    for (const std::vector<int>& host : hosts_) {
      leaders.ranks.push_back(members.ranks[host.front()]);
      host_major_.insert(host_major_.end(), host.begin(), host.end());
    }
    if (rank_ == hosts_[host_].front()) leaders_ = make_gloo_transport(leaders, reduce_in_float32);
  }

  std::string name() const override { return "gloo"; }
  bool shares_memory() const override { return local_->shares_memory(); }
  bool copies() const override { return true; }
  bool all_reduce_copies(const at::Tensor& in, ReduceOp op) const override {
    return direct_->all_reduce_copies(in, op);
  }
  Clock::duration waited() const override {
    return local_->waited() + (direct_ ? direct_->waited() : Clock::duration()) +
           (leaders_ ? leaders_->waited() : Clock::duration());
  }

  // A rank passes on a mismatch by giving the next step a fingerprint that no other rank gives.
  void checked_barrier(Fingerprint fingerprint) override {
    // The first call makes every connection, since the store may end before a later one.
    if (!std::exchange(is_connected_, true)) step(0, [&] { direct_->checked_barrier(kUnchecked); });
    bool agreed = matches([&] { on_host([&] { local_->checked_barrier(fingerprint); }); });
    between_hosts([&] {
      agreed &= matches([&] { leaders_->checked_barrier(agreed ? fingerprint : host_ + 1); });
    });
    from_leader([&] { local_->checked_barrier(agreed ? fingerprint : rank_ + 1); });
    if (!agreed) throw CallMismatch();
  }

  void all_reduce(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  ReduceOp op) override {
    compare(fingerprint);
    if (in.numel() == 0) return;
    const bool widens = summed_dtype(in, op) != in.scalar_type();
    const at::Tensor sums = widens ? widened(in) : out;
    on_host([&] { local_->all_reduce(kUnchecked, widens ? sums : in, sums, step_of(op)); });
    between_hosts([&] {
      if (!widens) {
        leaders_->all_reduce(kUnchecked, out, out, step_of(op));
        return finish(out, op);
      }
      // Each leader rounds one slice, so only partial sums travel in float32.
      const std::vector<int64_t> lengths = even_lengths(in.numel(), std::ssize(hosts_));
      const at::Tensor slice = new_like(in, {lengths[host_]});
      reduce_to_hosts(sums.view(-1), lengths, op, slice);
      leaders_->all_gather(kUnchecked, slice, out.view(-1), {0, lengths});
    });
    from_leader([&] { local_->broadcast(kUnchecked, out, 0); });
  }

  void reduce_scatter(Fingerprint fingerprint, const at::Tensor& in, SplitSizes split,
                      const at::Tensor& out, ReduceOp op) override {
    compare(fingerprint);
    if (in.numel() == 0) return;
    const auto parts = parts_of(in, split);
    const at::Tensor sums = new_like(at::empty({0}, summed_dtype(in, op)), {in.numel()});
    pack(parts_for(parts, host_major_), sums);
    on_host([&] { local_->all_reduce(kUnchecked, sums, sums, step_of(op)); });
    const std::vector<int64_t> lengths = host_lengths(parts);
    const at::Tensor ours = new_like(in, {lengths[host_]});
    between_hosts([&] { reduce_to_hosts(sums, lengths, op, ours); });
    from_leader([&] { local_->broadcast(kUnchecked, ours, 0); });
    const auto own = ours.split_with_sizes(lengths_of(on_this_host(parts)))[local_rank(rank_)];
    out.view(-1).copy_(own);
  }

  void all_gather(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                  SplitSizes split) override {
    compare(fingerprint);
    if (out.numel() == 0) return;
    const auto parts = parts_of(out, split);
    const std::vector<int64_t> lengths = host_lengths(parts);
    const at::Tensor ours = new_like(out, {lengths[host_]});
    on_host([&] {
      local_->all_gather(kUnchecked, in.view(-1), ours, {0, lengths_of(on_this_host(parts))});
    });
    const bool is_in_order =
        std::ranges::is_sorted(host_major_) && parts_are_contiguous(out, split);
    const at::Tensor all = is_in_order ? out.view(-1) : new_like(out, {out.numel()});
    between_hosts([&] {
      if (is_even({0, lengths})) return leaders_->all_gather(kUnchecked, ours, all, {0, lengths});
      // An all-gather would pad each host's values to the longest, and send the padding.
      const auto count = std::ssize(hosts_);
      const at::Tensor repeated = new_like(ours, {count, ours.numel()}).copy_(ours);
      leaders_->all_to_all(kUnchecked, repeated.view(-1), {0, std::vector(count, ours.numel())},
                           all, {0, lengths});
    });
    from_leader([&] { local_->broadcast(kUnchecked, all, 0); });
    if (!is_in_order) unpack(all, parts_for(parts, host_major_));
  }

  void all_to_all(Fingerprint fingerprint, const at::Tensor& in, SplitSizes in_split,
                  const at::Tensor& out, SplitSizes out_split) override {
    compare(fingerprint);
    auto sent = parts_of(in, in_split), received = parts_of(out, out_split);
    on_host([&] { swap_parts(*local_, on_this_host(sent), on_this_host(received)); });
    for (const int member : hosts_[host_]) sent[member] = received[member] = new_like(in, {0});
    step(kLeaderGraceSeconds, [&] { swap_parts(*direct_, sent, received); });
  }

  void broadcast(Fingerprint fingerprint, const at::Tensor& x, int root) override {
    compare(fingerprint);
    const int source = host_of(root);
    if (host_ == source) on_host([&] { local_->broadcast(kUnchecked, x, local_rank(root)); });
    between_hosts([&] { leaders_->broadcast(kUnchecked, x, source); });
    if (host_ != source) from_leader([&] { local_->broadcast(kUnchecked, x, 0); });
  }

 private:
  using Tensors = std::vector<at::Tensor>;

  /// After a failure this rank closes its sockets, which is how the other hosts learn of it.
  template <typename Step>
  void step(double grace_seconds, const Step& run) {
    const GracePeriod grace(grace_seconds);
    try {
      run();
    } catch (const PeerFailure&) {
      leaders_.reset();
      direct_.reset();
      throw;
    }
  }
  template <typename Step>
  void on_host(const Step& run) {
    step(0, run);
  }
  template <typename Step>
  void between_hosts(const Step& run) {
    if (leaders_) step(kLeaderGraceSeconds, run);
  }
  template <typename Step>
  void from_leader(const Step& run) {
    step(kFollowerGraceSeconds, run);
  }

  template <typename Comparison>
  static bool matches(const Comparison& run) try {
    run();
    return true;
  } catch (const CallMismatch&) {
    return false;
  }
  void compare(Fingerprint fingerprint) {
    if (fingerprint != kUnchecked || !is_connected_) checked_barrier(fingerprint);
  }

  int host_of(int member) const {
    const auto has_it = [&](const auto& host) { return std::ranges::binary_search(host, member); };
    return static_cast<int>(std::ranges::find_if(hosts_, has_it) - hosts_.begin());
  }
  /// The rank in `local_` of a member on this host.
  int local_rank(int member) const {
    return static_cast<int>(std::ranges::find(hosts_[host_], member) - hosts_[host_].begin());
  }

  static Tensors parts_for(const Tensors& parts, const std::vector<int>& members) {
    Tensors chosen;
    chosen.reserve(members.size());
    for (const int member : members) chosen.push_back(parts[member]);
    return chosen;
  }
  static std::vector<int64_t> lengths_of(const Tensors& parts) {
    std::vector<int64_t> lengths(parts.size());
    std::ranges::transform(parts, lengths.begin(), &at::Tensor::numel);
    return lengths;
  }
  Tensors on_this_host(const Tensors& parts) const { return parts_for(parts, hosts_[host_]); }
  std::vector<int64_t> host_lengths(const Tensors& parts) const {
    std::vector<int64_t> lengths;
    lengths.reserve(hosts_.size());
    for (const auto& host : hosts_)
      lengths.push_back(c10::sum_integers(lengths_of(parts_for(parts, host))));
    return lengths;
  }

  /// An all-to-all of lists that have one tensor for each rank of `transport`.
  static void swap_parts(Transport& transport, const Tensors& sent, const Tensors& received) {
    const auto in_lengths = lengths_of(sent), out_lengths = lengths_of(received);
    const at::Tensor in = new_like(sent[0], {c10::sum_integers(in_lengths)});
    const at::Tensor out = new_like(in, {c10::sum_integers(out_lengths)});
    pack(sent, in);
    transport.all_to_all(kUnchecked, in, {0, in_lengths}, out, {0, out_lengths});
    unpack(out, received);
  }

  /// A host's partial sum of 16-bit floats stays in float32, so that the total is rounded once.
  at::ScalarType summed_dtype(const at::Tensor& x, ReduceOp op) const {
    const bool rounds = op != ReduceOp::Min && op != ReduceOp::Max;
    return rounds && reduce_in_float32_ ? at::toOpMathType(x.scalar_type()) : x.scalar_type();
  }
  /// Hosts differ in size, so a mean is a sum until the end.
  static ReduceOp step_of(ReduceOp op) { return op == ReduceOp::Mean ? ReduceOp::Sum : op; }
  void finish(const at::Tensor& total, ReduceOp op) const {
    if (op == ReduceOp::Mean) total.div_(size_);
  }

  /// Writes this host's part of the result of all hosts' `partial` into `out`. A leader receives
  /// its part from every host, so a long part goes in rounds.
  void reduce_to_hosts(const at::Tensor& partial, at::IntArrayRef lengths, ReduceOp op,
                       const at::Tensor& out) const {
    const int64_t limit =
        std::max<int64_t>(1024, kRoundBytes / partial.element_size() / std::ssize(hosts_));
    const int64_t longest = std::ranges::max(lengths);
    const Tensors parts = partial.split_with_sizes(lengths);
    for (int64_t first = 0; first < longest; first += limit) {
      Tensors pieces;
      std::vector<int64_t> counts;
      for (const at::Tensor& part : parts) {
        pieces.push_back(part.slice(0, first, first + limit));
        counts.push_back(pieces.back().numel());
      }
      at::Tensor sent = longest <= limit ? partial : new_like(partial, {c10::sum_integers(counts)});
      if (longest > limit) at::cat_out(sent, pieces);
      const at::Tensor total = new_like(partial, {counts[host_]});
      leaders_->reduce_scatter(kUnchecked, sent, {0, counts}, total, step_of(op));
      finish(total, op);
      out.slice(0, first, first + limit).copy_(total);
    }
  }

  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_major_;  // all members, one host after another
  int rank_;
  int size_;
  int host_;
  bool reduce_in_float32_;
  bool is_connected_ = false;
  std::unique_ptr<Transport> local_;
  std::unique_ptr<Transport> direct_;   // Gloo between all members
  std::unique_ptr<Transport> leaders_;  // null on the other ranks
};

}  // namespace

std::vector<std::vector<int>> members_by_host(const Members& members) {
  std::vector<std::vector<int>> hosts;
  std::map<int, size_t> places;
  for (int member = 0; member < members.size(); ++member) {
    const auto [place, is_new] =
        places.try_emplace(members.job->host_of(members.ranks[member]), hosts.size());
    if (is_new) hosts.emplace_back();
    hosts[place->second].push_back(member);
  }
  return hosts;
}

std::unique_ptr<Transport> make_two_level_transport(const Members& members,
                                                    std::unique_ptr<Transport> local,
                                                    bool reduce_in_float32) {
  return std::make_unique<TwoLevelTransport>(members, std::move(local), reduce_in_float32);
}

}  // namespace shardwise::detail
