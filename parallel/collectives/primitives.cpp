#include "shardwise/parallel/primitives.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <array>

#include "parallel/collectives/all_to_all.h"
#include "parallel/collectives/arguments.h"
#include "parallel/collectives/point_to_point.h"
#include "parallel/collectives/replicated_inputs.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

enum class Kind {
  Copy,
  Reduce,
  Split,
  Gather,
  AllGather,
  ReduceScatter,
  AllReduce,
  AllToAll,
  Shift
};

struct PrimitiveInfo {
  std::string_view name;
  Kind backward;
};

const PrimitiveInfo& primitive_info(Kind kind) {
  static constexpr std::array<PrimitiveInfo, 9> kPrimitives = {{
      {"copy_to", Kind::Reduce},
      {"reduce_from", Kind::Copy},
      {"split_to", Kind::Gather},
      {"gather_from", Kind::Split},
      {"all_gather_with_grad", Kind::ReduceScatter},
      {"reduce_scatter_with_grad", Kind::AllGather},
      {"all_reduce_with_grad", Kind::AllReduce},
      {"all_to_all_with_grad", Kind::AllToAll},
      {"shift_with_grad", Kind::Shift},
  }};
  return kPrimitives.at(static_cast<size_t>(kind));
}

/// One call of a primitive. It records all shard lengths, so backward need not all-gather them.
struct PrimitiveOp : torch::CustomClassHolder {
  PrimitiveOp(Kind kind, const Group& group, int64_t dim, OptionalPartition partition,
              std::optional<AllToAllPlan> plan = {})
      : kind(kind),
        group(group),
        dim(dim),
        partition(std::move(partition)),
        plan(std::move(plan)),
        caller(CallScope::current()) {}

  Kind kind;
  Group group;
  int64_t dim;  // or a shift's offset
  OptionalPartition partition;
  std::optional<AllToAllPlan> plan;
  std::string caller;  // the forward pass's `CallScope`, which backward enters again

  Tensor run(const Tensor& x) const {
    switch (kind) {
      case Kind::Copy:
        return x;
      case Kind::Reduce:
      case Kind::AllReduce:
        return shardwise::all_reduce(x, group);
      case Kind::Split: {
        const Tensor part =
            x.narrow(dim, partition->offset(group.rank()), partition->size(group.rank()));
        return at::empty(part.sizes(), x.options().memory_format(format_of(x))).copy_(part);
      }
      case Kind::Gather:
      case Kind::AllGather:
        return shardwise::all_gather(x, dim, group, partition);
      case Kind::ReduceScatter:
        return shardwise::reduce_scatter(x, dim, group, partition);
      case Kind::Shift:
        return shardwise::shift(x, static_cast<int>(dim), group);
      case Kind::AllToAll:
        break;
    }
    return group.communicator().run("all_to_all", value_bytes(x),
                                    [&](CallContext& call) { return all_to_all(call, x, *plan); });
  }
};

Tensor apply(const c10::intrusive_ptr<PrimitiveOp>& op, const Tensor& x);

struct PrimitiveFunction : torch::autograd::Function<PrimitiveFunction> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const c10::intrusive_ptr<PrimitiveOp>& op) {
    context->saved_data["op"] = c10::IValue::make_capsule(op);
    return op->run(x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto op =
        c10::static_intrusive_pointer_cast<PrimitiveOp>(context->saved_data["op"].toCapsule());
    const CallScope forward(op->caller);
    const CallScope backward("backward");
    std::optional<AllToAllPlan> plan;
    if (op->plan) plan = op->plan->reversed();
    const int64_t dim = op->kind == Kind::Shift ? -op->dim : op->dim;
    return {
        detail::apply(c10::make_intrusive<PrimitiveOp>(primitive_info(op->kind).backward, op->group,
                                                       dim, op->partition, std::move(plan)),
                      gradients[0]),
        Tensor()};
  }
};

Tensor apply(const c10::intrusive_ptr<PrimitiveOp>& op, const Tensor& x) {
  if (op->group.size() == 1) return x;
  if (!x.requires_grad() || !c10::GradMode::is_enabled()) return op->run(x);
  return PrimitiveFunction::apply(x, op);
}

/// Checks the arguments of a primitive, and runs it.
Tensor run_primitive(Kind kind, const Tensor& x, const Group& group,
                     std::optional<int64_t> dim = {}, const OptionalPartition& given = {},
                     int offset = 0) {
  const CallScope caller(primitive_info(kind).name);
  // `copy_to` communicates only in backward. There, only the parameter's name can show that two
  // ranks are all-reducing different parameters of the same shape.
  const CallScope parameter(kind == Kind::Copy && x.defined() ? std::string_view(x.name()) : "");
  const bool gathers = kind == Kind::Gather || kind == Kind::AllGather;
  OptionalPartition partition = given;
  try {
    check_tensor(x);
    if (dim) {
      dim = wrap_dim(*dim, x.sizes());
      if (!gathers) partition = partition_to_split(given, x.size(*dim), group.size());
      if (gathers && given)
        check_partition_to_join(*given, x.size(*dim), group.rank(), group.size());
    }
  } catch (const InvalidArgument& invalid) {
    if (kind == Kind::Copy || kind == Kind::Split) {  // no peer waits: forward is local
      throw Error(group.communicator().error_prefix(primitive_info(kind).name, {}) + ": " +
                  invalid.what());
    }
    group.communicator().fail_call(primitive_info(kind).name, invalid.what());
  }
  if (group.size() == 1) return x;
  if (kind == Kind::Copy || kind == Kind::Split) note_replicated(x, group);
  if (gathers && !partition) partition = Partition::of(x, *dim, group);
  return apply(
      c10::make_intrusive<PrimitiveOp>(kind, group, dim.value_or(offset), std::move(partition)), x);
}

}  // namespace

Tensor all_to_all_with_grad(const Tensor& x, AllToAllPlan plan, const Group& group) {
  return detail::apply(
      c10::make_intrusive<PrimitiveOp>(Kind::AllToAll, group, 0, std::nullopt, std::move(plan)), x);
}

}  // namespace detail

using detail::Kind;

at::Tensor copy_to(const at::Tensor& x, const Group& group) {
  return detail::run_primitive(Kind::Copy, x, group);
}

at::Tensor reduce_from(const at::Tensor& x, const Group& group) {
  return detail::run_primitive(Kind::Reduce, x, group);
}

at::Tensor split_to(const at::Tensor& x, int64_t dim, const Group& group,
                    const OptionalPartition& partition) {
  return detail::run_primitive(Kind::Split, x, group, dim, partition);
}

at::Tensor gather_from(const at::Tensor& x, int64_t dim, const Group& group,
                       const OptionalPartition& partition) {
  return detail::run_primitive(Kind::Gather, x, group, dim, partition);
}

at::Tensor all_gather_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                const OptionalPartition& partition) {
  return detail::run_primitive(Kind::AllGather, x, group, dim, partition);
}

at::Tensor reduce_scatter_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                    const OptionalPartition& partition) {
  return detail::run_primitive(Kind::ReduceScatter, x, group, dim, partition);
}

at::Tensor all_reduce_with_grad(const at::Tensor& x, const Group& group) {
  return detail::run_primitive(Kind::AllReduce, x, group);
}

at::Tensor all_to_all_with_grad(const at::Tensor& x, int64_t split_dim, int64_t join_dim,
                                const Group& group, const OptionalPartition& split,
                                const OptionalPartition& joined) {
  const detail::CallScope caller(detail::primitive_info(Kind::AllToAll).name);
  auto plan = group.communicator().run("all_to_all", 0, [&](detail::CallContext& call) {
    return detail::plan_all_to_all(call, x, split_dim, join_dim, split, joined);
  });
  return detail::all_to_all_with_grad(x, std::move(plan), group);
}

Received all_to_all_uneven_with_grad(const at::Tensor& x, int64_t dim, const Partition& sent,
                                     const Group& group) {
  const detail::CallScope caller("all_to_all_uneven_with_grad");
  const detail::CallScope note(detail::gradient_note(x));
  const auto plan = detail::plan_uneven_all_to_all(x, dim, sent, group);
  return {detail::all_to_all_with_grad(x, plan, group), plan.received};
}

at::Tensor shift_with_grad(const at::Tensor& x, int offset, const Group& group) {
  const detail::CallScope note(detail::gradient_note(x));
  return detail::run_primitive(Kind::Shift, x, group, {}, {}, offset % group.size());
}

}  // namespace shardwise
