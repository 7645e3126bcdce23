"""Each call of torch.distributed, as a function of a group, to be compared with Gloo's."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import normal
from torch.distributed import ReduceOp

CALLS = []


def compared(call):
    CALLS.append(call)
    return call


def compare_with_gloo(ranks):
    """Makes every call on a group of `ranks`, blocking and async."""
    ours, gloo = (dist.new_group(ranks, backend=name) for name in ("shardwise", "gloo"))
    if dist.get_rank() not in ranks:
        return
    for call in CALLS:
        expected = list(call(Member(gloo, False)))
        assert expected, call.__name__
        for is_async in (False, True):
            torch.testing.assert_close(
                list(call(Member(ours, is_async))),
                expected,
                rtol=1e-12,
                atol=1e-12,
                msg=lambda text, name=call.__name__: f"{name}: {text}",
            )


class Member:
    def __init__(self, group, is_async):
        self.group, self.is_async = group, is_async
        self.rank, self.size = group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.is_last = self.rank == self.size - 1
        self.seed = 1000 * dist.get_rank()

    def __call__(self, function, *arguments, **options):
        work = function(*arguments, group=self.group, async_op=self.is_async, **options)
        if self.is_async:
            work.wait()

    def values(self, *shape, dtype=torch.float64):
        """Distinct values. Those of other dtypes are small integers, so that no sum is rounded."""
        self.seed += 1
        x = normal(shape, self.seed)
        return x if dtype == torch.float64 else (x * 2).round().abs().clamp(max=3).to(dtype)

    def one_for_each(self, *shape):
        return [self.values(*shape) for _ in range(self.size)]


OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
SHAPES = [(), (0,), (5, 3), (70001,)]


@compared
def all_reduce(member):
    for dtype in FLOATS + INTEGERS:
        for op in OPS + (BITWISE if dtype in INTEGERS else []):
            member(dist.all_reduce, x := member.values(7, dtype=dtype), op)
            yield x
    for shape in SHAPES:
        for op in (ReduceOp.SUM, ReduceOp.AVG):
            member(dist.all_reduce, x := member.values(*shape), op)
            yield x
    member(dist.all_reduce, x := torch.view_as_complex(member.values(4, 2)))
    yield x
    member(dist.all_reduce, x := member.values(9) > 0, ReduceOp.MAX)
    yield x
    member(dist.all_reduce, x := member.values(3).requires_grad_())
    yield x.detach()


@compared
def sparse_all_reduce(member):
    x = member.values(6, 2).index_fill(0, torch.tensor([member.rank, 5]), 0).to_sparse(1)
    member(dist.all_reduce, x)
    yield x.to_dense()


@compared
def coalesced(member):
    member(dist.all_reduce_coalesced, xs := [member.values(3), member.values(2, 2)])
    yield xs
    outputs = [[member.values(3), member.values(2, 2)] for _ in range(member.size)]
    member(dist.all_gather_coalesced, outputs, [member.values(3), member.values(2, 2)])
    yield outputs
    group, xs = member.group, [member.values(member.size, 3), member.values(2 * member.size)]
    gathered = functional.all_gather_into_tensor_coalesced(xs, group)
    scattered = functional.reduce_scatter_tensor_coalesced(xs, "avg", [0, 0], group)
    yield [x + 0 for x in gathered + scattered]


@compared
def rooted(member):
    root = member.ranks[-1]
    for shape in SHAPES:
        member(dist.broadcast, x := member.values(*shape), root)
        yield x
        member(dist.reduce, x := member.values(*shape), root, ReduceOp.MAX)
        yield x * member.is_last  # Gloo leaves scratch values on the other ranks
        gathered = member.one_for_each(*shape) if member.is_last else None
        member(dist.gather, member.values(*shape), gathered, root)
        yield gathered
        parts = member.one_for_each(*shape) if member.is_last else None
        member(dist.scatter, x := member.values(*shape), parts, root)
        yield x
    member(dist.reduce, x := member.values(5, dtype=torch.int32), root, ReduceOp.BXOR)
    yield x * member.is_last


@compared
def all_gather(member):
    for shape in SHAPES:
        member(dist.all_gather, parts := member.one_for_each(*shape), member.values(*shape))
        yield parts
    for rows in (2, 30000):
        whole = member.values(member.size * rows, 3)
        member(dist.all_gather_into_tensor, whole, member.values(rows, 3))
        yield whole
        whole = member.values(member.size * rows, 3)
        member(dist.all_gather_into_tensor, whole, whole.chunk(member.size)[member.rank])
        yield whole


@compared
def reduce_scatter(member):
    for rows in (2, 30000):
        for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN):
            member(dist.reduce_scatter, x := member.values(rows), member.one_for_each(rows), op)
            yield x
            whole = member.values(member.size * rows, 3)
            member(dist.reduce_scatter_tensor, x := member.values(rows, 3), whole, op)
            yield x
    whole = member.values(member.size * 3, dtype=torch.bfloat16)
    member(dist.reduce_scatter_tensor, x := whole.chunk(member.size)[member.rank], whole)
    yield x


@compared
def all_to_all(member):
    x = member.values(2 * member.size, 3)
    member(dist.all_to_all_single, out := torch.empty_like(x), x)
    yield out
    sent = [20000 * ((member.rank + 2 * to) % 3) for to in range(member.size)]
    received = [20000 * ((source + 2 * member.rank) % 3) for source in range(member.size)]
    out = member.values(sum(received), 2)
    member(dist.all_to_all_single, out, member.values(sum(sent), 2), received, sent)
    yield out


@compared
def objects(member):
    group, root = member.group, member.ranks[-1]
    own = {"rank": member.rank, "values": [member.rank] * member.rank}
    dist.all_gather_object(gathered := [None] * member.size, own, group)
    dist.broadcast_object_list(shared := [own], root, group)
    dist.gather_object(
        own, at_root := [None] * member.size if member.is_last else None, root, group
    )
    dist.scatter_object_list(mine := [None], gathered if member.is_last else None, root, group)
    member(dist.barrier)
    yield gathered, shared, at_root, mine


@compared
def point_to_point(member):
    yield member.size
    if member.size == 1:
        return
    group = member.group
    after, before = (member.ranks[(member.rank + step) % member.size] for step in (1, -1))
    x, received = member.values(50000), member.values(50000)
    batch = [
        dist.P2POp(dist.irecv, received, before, group),
        dist.P2POp(dist.isend, x, after, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    yield received
    # Tags pair the messages, whatever their order.
    sent = [member.values(2), member.values(3)]
    works = [dist.isend(one, after, group, tag) for tag, one in enumerate(sent, 1)]
    dist.recv(second := member.values(3), before, group, 2)
    source = dist.recv(first := member.values(2), None, group, 1)
    for work in works:
        work.wait()
    yield first, second, source
