"""The suites of pipeline parallelism. They always take two ranks."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .hosts import two_hosts
from .implementations import OURS, Setup
from .job import PEER_SCHEDULES, PIPELINE_PEER, PRODUCTS, Implementation, Request
from .report import markdown
from .suites import STEP, Suite, Table, on_two_hosts, run, with_memory
from .timing import Comparison

MICRO_BATCHES = 8


def step_of(rows: int) -> dict[str, Request]:
    """`rows` is the size of a micro-batch."""
    request = STEP | {"batch": rows * MICRO_BATCHES, "micro_batches": MICRO_BATCHES}
    return {f"{MICRO_BATCHES} micro-batches of {rows} x 128 tokens": request}


def on_stages(setup: Setup, schedule: str = "zero_bubble", name: str = OURS) -> Implementation:
    return setup.ours(f"pipeline: 2, pipeline_schedule: {schedule}", name)


def one_by_one(setup: Setup, peers: dict[str, str], rounds: int) -> list[Comparison]:
    """A row for each label and peer's name, since together they would need over 20 GB."""
    (request,) = step_of(1).values()
    return [
        comparison
        for label, name in peers.items()
        for comparison in run(
            [on_stages(setup), setup.fastest_python(name, in_one_process=False)],
            {label: request},
            rounds,
        )
    ]


def fastest_peer(trials: list[Comparison]) -> str:
    """The label of the row whose peer comes closest, since the machine's speed varies."""

    def ratio(trial: Comparison) -> float:
        ours, peer = trial.timings.values()
        return peer.median / ours.median

    return min(trials, key=ratio).label


def pipeline(setup: Setup, rounds: int) -> Iterator[Table]:
    setup = replace(setup, ranks=2)
    others = [on_stages(setup, "1f1b", "1f1b"), setup.ours_alone(), setup.ours(name="tensor: 2")]
    comparisons = [
        comparison
        for rows in (1, 4)  # new jobs each time, so that the peak memory is this size's
        for comparison in run(
            [on_stages(setup), *others], step_of(rows), min(rounds, 9 if rows == 1 else 5)
        )
    ]
    yield "a GPT-2 step on 2 stages with zero_bubble, beside our others", with_memory(comparisons)


def pipeline_peers(setup: Setup, rounds: int) -> Iterator[Table]:
    setup = replace(setup, ranks=2)
    names = {schedule: f"{PIPELINE_PEER}, {schedule}" for schedule in PEER_SCHEDULES}
    trials = one_by_one(setup, names, min(rounds, 3))
    yield "a GPT-2 step on 2 stages, against each of PyTorch's schedules", trials
    best = fastest_peer(trials)
    peers = setup.python(names[best])
    if best != "1F1B":  # which keeps the fewest activations
        peers += setup.python(names["1F1B"], both_allocators=False)
    yield (
        f"a GPT-2 step on 2 stages, against PyTorch's best schedule, {best}",
        with_memory(run([on_stages(setup), *peers], step_of(1), rounds)),
    )


def pipeline_tuned(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu":
        print("The suite `pipeline-tuned` is left out: its peers are tuned for the CPU.\n")
        return
    setup = replace(setup, ranks=2)

    def time(labels: list[str]) -> list[Comparison]:
        names = {label: f"Tuned {PIPELINE_PEER}, {label}" for label in labels}
        return one_by_one(setup, names, min(rounds, 3))

    trials = time([f"1F1B, {products}" for products in PRODUCTS])
    products = fastest_peer(trials).removeprefix("1F1B, ")
    others = ("Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
    trials += time([f"{schedule}, {products}" for schedule in others])
    yield "a GPT-2 step on 2 stages, against tuned PyTorch", trials


def pipeline_hosts(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu" or os.geteuid() != 0:
        print("The suite `pipeline-hosts` is left out: it needs the CPU, and root.\n")
        return
    with two_hosts("1gbit") as prefixes:
        layouts = {OURS: "pipeline: 2, pipeline_schedule: zero_bubble", "tensor: 2": "tensor: 2"}
        both = [
            on_two_hosts(setup, prefixes, name, layout, 29500 + index)
            for index, (name, layout) in enumerate(layouts.items())
        ]
        requests = step_of(1) | step_of(4)
        (request,) = step_of(1).values()
        requests[f"{next(iter(requests))}, head not tied"] = request | {"tied": False}
        comparisons = run(both, requests, min(rounds, 3))
    yield "a GPT-2 step on 2 stages, on two hosts 1 Gbit/s apart", comparisons


def simulated_idle_shares() -> str:
    """What `shardwise layout` predicts. Nothing is timed."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        layout = Path(folder, "layout.yaml")
        layout.write_text("parallel: {pipeline: auto}")
        for stages, micro_batches in [(2, 8), (8, 8), (8, 32), (32, 32), (32, 128)]:
            command = ["shardwise", "layout", str(layout), f"-n{stages}", f"-m{micro_batches}"]
            shares = re.findall(r"[\d.]+%", subprocess.check_output(command, text=True))
            rows.append([f"{stages} stages, {micro_batches} micro-batches", *shares])
    return markdown(["idle share of a step, simulated", "1f1b", "zero_bubble"], rows)


PIPELINE_SUITES: dict[str, Suite] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (pipeline, pipeline_peers, pipeline_tuned, pipeline_hosts)
}
