"""What is measured. Each suite gives tables of races."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from .contenders import OURS, Field
from .hosts import ADDRESSES, two_hosts
from .job import Contender, Order, start
from .race import Race, race

Table = tuple[str, list[Race]]
Suite = Callable[[Field, int], Iterator[Table]]

SIZES_KIB = [64, 256, 1024, 4096, 16384, 65536, 131072]
BLOCKS = {"work": "blocks", "vocabulary": 128, "blocks": 6, "width": 768, "batch": 4, "length": 128}
STEP = BLOCKS | {"work": "step", "vocabulary": 50257, "blocks": 12}


def run(contenders: list[Contender], orders: dict[str, Order], rounds: int) -> list[Race]:
    with ExitStack() as stack:
        jobs = [stack.enter_context(start(contender)) for contender in contenders]
        return [race(label, order, jobs, rounds) for label, order in orders.items()]


def collectives(field: Field, rounds: int) -> Iterator[Table]:
    def orders(work: str, sizes: list[int]) -> dict[str, Order]:
        # Rows of 4 KiB, and as many for each rank where they are dealt out.
        unit = 1 if work == "all_reduce" else field.ranks
        return {
            f"{size} KiB" if size < 1024 else f"{size // 1024} MiB": {
                "work": work,
                "rows": max(unit, size // 4 // unit * unit),
            }
            for size in sizes
        }

    backend = field.python("Gloo" if field.device == "cpu" else "NCCL", both_ways=False)
    contenders = [field.ours(), *field.open_mpi(), *backend]
    yield "all-reduce", run(contenders, orders("all_reduce", [4, *SIZES_KIB]), rounds)
    inner = replace(field.ours(name="inner dim"), changes={"dim": 1, "part_width": 512})
    for work in ("all_gather", "reduce_scatter"):
        yield work.replace("_", "-"), run([*contenders, inner], orders(work, SIZES_KIB), rounds)


def tensor_parallel(field: Field) -> list[Contender]:
    return [field.ours(), *field.python("Megatron-Core"), *field.python("DTensor")]


def blocks(field: Field, rounds: int) -> Iterator[Table]:
    orders = {
        "one token": BLOCKS | {"work": "token", "batch": 1, "length": 1},
        "forward and backward, 4 x 128 tokens": BLOCKS,
    }
    yield (
        "6 blocks of width 768",
        run([*tensor_parallel(field), field.ours_alone()], orders, rounds),
    )


def steps(field: Field, rounds: int) -> Iterator[Table]:
    yield (
        "a GPT-2 step, tensor parallel",
        run(tensor_parallel(field), {"4 x 128 tokens": STEP}, rounds),
    )
    batch = max(4, field.ranks) // field.ranks * field.ranks
    contenders = [field.ours("data: auto"), *field.python("DistributedDataParallel")]
    yield (
        "a GPT-2 step, data parallel",
        run(contenders, {f"{batch} x 128 tokens": STEP | {"batch": batch}}, rounds),
    )


def growth(field: Field, rounds: int) -> Iterator[Table]:
    small = BLOCKS | {"blocks": 1, "width": 512, "batch": 1}
    sizes = {
        "width 512, 128 tokens": small,
        "ten times the width": small | {"width": 5120},
        "ten times the tokens": small | {"batch": 10},
    }
    races = []
    for ranks, label in [(field.ranks, label) for label in sizes] + [
        (n, next(iter(sizes))) for n in (4, 8) if n != field.ranks and field.device == "cpu"
    ]:
        there = replace(field, ranks=ranks)
        shown = f"{label}, {ranks} ranks" + (" (more than cores)" if there.is_crowded else "")
        # New jobs each time, so that the peak memory is this size's.
        races += run([there.ours(), *there.python("Megatron-Core")], {shown: sizes[label]}, rounds)
    yield "one block, forward and backward", races


def hosts(field: Field, rounds: int) -> Iterator[Table]:
    if field.device != "cpu" or os.geteuid() != 0:
        print("The suite `hosts` is left out: it needs the CPU, and root to make namespaces.\n")
        return
    with two_hosts("1gbit") as prefixes:

        def spread(name: str, layout: str, port: int) -> Contender:
            options = ["--nodes", "2", "--master-addr", ADDRESSES[0], "--master-port", str(port)]
            commands = [
                [
                    *prefix,
                    *field.launcher(1),
                    *options,
                    "--node-rank",
                    str(host),
                    *field.worker(f"backend: gloo, {layout}"),
                ]
                for host, prefix in enumerate(prefixes)
            ]
            return Contender(name, 2, commands)

        races = []
        for label, layout, order in [
            ("2 blocks, tensor parallel", "tensor: 2", BLOCKS | {"blocks": 2}),
            (
                "a step of 2 blocks, data parallel",
                "data: 2",
                STEP | {"blocks": 2, "vocabulary": 1024, "batch": 16},
            ),
        ]:
            both = [
                spread(OURS, layout, 29500),
                spread("no overlap", f"{layout}, overlap: false", 29501),
            ]
            races += run(both, {label: order}, rounds)
    yield "two hosts of one rank, 1 Gbit/s apart", races


SUITES: dict[str, Suite] = {
    suite.__name__: suite for suite in (collectives, blocks, steps, growth, hosts)
}
