"""The benchmark suites. Each yields tables of comparisons."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from .hosts import launcher_options, two_hosts
from .implementations import OURS, Setup
from .job import TUNED_PEERS, Implementation, Request, start
from .timing import Comparison, compare

Table = tuple[str, list[Comparison]]
Suite = Callable[[Setup, int], Iterator[Table]]

SIZES_KIB = [64, 256, 1024, 4096, 16384, 65536, 131072]
BLOCKS = {"work": "blocks", "vocabulary": 128, "blocks": 6, "width": 768, "batch": 4, "length": 128}
STEP = BLOCKS | {"work": "step", "vocabulary": 50257, "blocks": 12}


def run(
    implementations: list[Implementation], requests: dict[str, Request], rounds: int
) -> list[Comparison]:
    with ExitStack() as stack:
        jobs = [stack.enter_context(start(implementation)) for implementation in implementations]
        return [compare(label, request, jobs, rounds) for label, request in requests.items()]


def with_memory(comparisons: list[Comparison]) -> list[Comparison]:
    """Only for peers that also run with the plain allocator, since the other keeps all it gets."""
    return [replace(comparison, shows_memory=True) for comparison in comparisons]


def collective_requests(setup: Setup, work: str, sizes: list[int]) -> dict[str, Request]:
    # A row is 4 KiB. For all-gather and reduce-scatter, the rows must divide among the ranks.
    unit = 1 if work == "all_reduce" else setup.ranks
    return {
        f"{size} KiB" if size < 1024 else f"{size // 1024} MiB": {
            "work": work,
            "rows": max(unit, size // 4 // unit * unit),
        }
        for size in sizes
    }


def collectives(setup: Setup, rounds: int) -> Iterator[Table]:
    requests = partial(collective_requests, setup)
    backend = setup.python("Gloo" if setup.device == "cpu" else "NCCL", both_allocators=False)
    implementations = [setup.ours(), *setup.open_mpi(), *backend]
    yield "all-reduce", run(implementations, requests("all_reduce", [4, *SIZES_KIB]), rounds)
    inner = replace(setup.ours(name="inner dim"), overrides={"dim": 1, "part_width": 512})
    for work in ("all_gather", "reduce_scatter"):
        yield (
            work.replace("_", "-"),
            run([*implementations, inner], requests(work, SIZES_KIB), rounds),
        )


def tensor_parallel(setup: Setup) -> list[Implementation]:
    return [setup.ours(), *setup.python("Megatron-Core"), *setup.python("DTensor")]


def blocks(setup: Setup, rounds: int) -> Iterator[Table]:
    # 12 heads of width 64, or the next number that the peers can divide among the ranks.
    width = 64 * math.ceil(12 / setup.ranks) * setup.ranks
    model = BLOCKS | {"width": width}
    requests = {
        "one token": model | {"work": "token", "batch": 1, "length": 1},
        "forward and backward, 4 x 128 tokens": model,
    }
    if setup.device == "cuda":  # the sizes above are too small to keep a GPU busy
        requests["forward and backward, 4 x 1024 tokens"] = model | {"length": 1024}
    unsplit = setup.python("PyTorch") if setup.ranks == 1 else [setup.ours_alone()]
    plain = replace(setup.ours(name="plain forward"), overrides={"plain_forward": True})
    others = [*unsplit, plain] if setup.device == "cpu" else unsplit
    yield f"6 blocks of width {width}", run([*tensor_parallel(setup), *others], requests, rounds)


def steps(setup: Setup, rounds: int) -> Iterator[Table]:
    yield (
        "a GPT-2 step, tensor parallel",
        with_memory(run(tensor_parallel(setup), {"4 x 128 tokens": STEP}, rounds)),
    )
    batch = max(4, setup.ranks) // setup.ranks * setup.ranks
    implementations = [setup.ours("data: auto"), *setup.python("DistributedDataParallel")]
    yield (
        "a GPT-2 step, data parallel",
        with_memory(
            run(implementations, {f"{batch} x 128 tokens": STEP | {"batch": batch}}, rounds)
        ),
    )


def tuned(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu":
        print("The suite `tuned` is left out: its peers are tuned for the CPU.\n")
        return
    # One table for each, since all these jobs together would need over 20 GB.
    for title, in_one_process in [("on the same ranks", False), ("in one process", True)]:
        names = [*TUNED_PEERS, *["Stock PyTorch"] * in_one_process]
        peers = [setup.fastest_python(name, in_one_process) for name in names]
        yield (
            f"a GPT-2 step, against PyTorch {title}",
            run([setup.ours(), *peers], {"4 x 128 tokens": STEP}, rounds),
        )


def growth(setup: Setup, rounds: int) -> Iterator[Table]:
    small = BLOCKS | {"blocks": 1, "width": 512, "batch": 1}
    sizes = {
        "width 512, 128 tokens": small,
        "ten times the width": small | {"width": 5120},
        "ten times the tokens": small | {"batch": 10},
    }
    comparisons = []
    for ranks, label in [(setup.ranks, label) for label in sizes] + [
        (n, next(iter(sizes))) for n in (4, 8) if n != setup.ranks and setup.device == "cpu"
    ]:
        resized = replace(setup, ranks=ranks)
        shown = f"{label}, {ranks} ranks" + (
            " (more than cores)" if resized.is_oversubscribed else ""
        )
        # New jobs each time, so that the peak memory is this size's.
        comparisons += run(
            [resized.ours(), *resized.python("Megatron-Core")], {shown: sizes[label]}, rounds
        )
    yield "one block, forward and backward", with_memory(comparisons)


def on_two_hosts(
    setup: Setup, prefixes: list[list[str]], name: str, layout: str, port: int
) -> Implementation:
    worker = setup.worker(f"backend: gloo, {layout}")
    commands = [
        [*prefix, *setup.launcher(1), *launcher_options(host, port), *worker]
        for host, prefix in enumerate(prefixes)
    ]
    return Implementation(name, 2, commands)


def hosts(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu" or os.geteuid() != 0:
        print("The suite `hosts` is left out: it needs the CPU, and root to make namespaces.\n")
        return
    with two_hosts("1gbit") as prefixes:
        comparisons = []
        for label, layout, request in [
            ("2 blocks, tensor parallel", "tensor: 2", BLOCKS | {"blocks": 2}),
            (
                "a step of 2 blocks, data parallel",
                "data: 2",
                STEP | {"blocks": 2, "vocabulary": 1024, "batch": 16},
            ),
        ]:
            both = [
                on_two_hosts(setup, prefixes, OURS, layout, 29500),
                on_two_hosts(setup, prefixes, "no overlap", f"{layout}, overlap: false", 29501),
            ]
            comparisons += run(both, {label: request}, rounds)
    yield "two hosts of one rank, 1 Gbit/s apart", comparisons


SUITES: dict[str, Suite] = {
    suite.__name__: suite for suite in (collectives, blocks, steps, tuned, growth, hosts)
}
