"""Unchanged PyTorch programs on Shardwise's backend for torch.distributed, and on Gloo."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from .hosts import launcher_options, two_hosts
from .implementations import OURS, Setup
from .job import ZERO_3_PEER, BenchError, Implementation, Job, start
from .suites import BLOCKS, SIZES_KIB, STEP, Suite, Table, collective_requests, run
from .timing import compare

WITH_OWN_MEMORY = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs shm /dev/shm && exec "$@"',
    "sh",
]


def on_both_backends(setup: Setup, peer: str) -> list[Implementation]:
    """The same program with the same settings, which suit Gloo. Only the backend's name differs."""
    gloo = replace(setup.fastest_python(peer, in_one_process=False), name="Gloo")
    command = shutil.which("shardwise")
    site = Path(command or "").parent.parent / "python" / "site"
    if not site.is_dir():
        raise BenchError(f"the Python package has not been built into {site}")
    path = f"{gloo.variables['PYTHONPATH']}:{site}"
    variables = gloo.variables | {"BENCH_BACKEND": "shardwise", "PYTHONPATH": path}
    return [replace(gloo, name=OURS, variables=variables), gloo]


def with_untuned_gloo(setup: Setup, peer: str) -> list[Implementation]:
    """Also Gloo under the scheduling that a program gets unless it asks for another."""
    ours, gloo = on_both_backends(setup, peer)
    command = ["--other" if word == "--batch" else word for word in gloo.commands[0]]
    return [ours, gloo, replace(gloo, name="untuned Gloo", commands=[command])]


def backend(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu":
        print("The suite `backend` is left out: the backend takes only CPU tensors.\n")
        return
    sums = collective_requests(setup, "all_reduce", [4, *SIZES_KIB])
    yield "all-reduce from Python", run(with_untuned_gloo(setup, "Gloo"), sums, rounds)
    token = BLOCKS | {"work": "token", "batch": 1, "length": 1, "width": 384 * setup.ranks}
    step = STEP | {"batch": 2 * setup.ranks}
    comparisons = []
    for label, peer, request in [
        ("one token through 6 DTensor blocks", "DTensor", token),
        ("a GPT-2 step with DistributedDataParallel", "DistributedDataParallel", step),
        ("a GPT-2 step with FSDP2", ZERO_3_PEER, step),
    ]:
        comparisons += run(with_untuned_gloo(setup, peer), {label: request}, rounds)
    yield "an unchanged program", comparisons


def across(prefixes: list[list[str]], one_host: Implementation, port: int) -> Implementation:
    (command,) = one_host.commands
    at = command.index("--")
    commands = [
        [*prefix, *WITH_OWN_MEMORY, *command[:at], *launcher_options(host, port), *command[at:]]
        for host, prefix in enumerate(prefixes)
    ]
    variables = one_host.variables | {"GLOO_SOCKET_IFNAME": "cable"}
    return replace(one_host, ranks=2 * one_host.ranks, commands=commands, variables=variables)


def megabytes_of_a_call(job: Job, prefix: list[str]) -> float:
    """What the host of `prefix` puts on the link, with the packets' headers."""

    def sent() -> int:
        counter = "/sys/class/net/cable/statistics/tx_bytes"
        return int(subprocess.check_output([*prefix, "cat", counter]))

    before, calls = sent(), 4
    job.ask({"calls": calls})
    return (sent() - before) / calls / 1e6


def backend_hosts(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu" or os.geteuid() != 0:
        print("The suite `backend-hosts` is left out: it needs the CPU, and root.\n")
        return
    with two_hosts("1gbit") as prefixes, ExitStack() as stack:
        jobs = [
            stack.enter_context(start(across(prefixes, one_host, port)))
            for port, one_host in enumerate(on_both_backends(setup, "Gloo"), 29500)
        ]
        comparisons = []
        for size, request in collective_requests(setup, "all_reduce", [4, 16384]).items():
            comparison = compare(size, request, jobs, rounds)
            ours, gloos = (megabytes_of_a_call(job, prefixes[0]) for job in jobs)
            label = f"{size}; a host sends {ours:.3g} MB, and {gloos:.3g} MB on Gloo"
            comparisons.append(replace(comparison, label=label))
    yield f"all-reduce on two hosts of {setup.ranks} ranks, 1 Gbit/s apart", comparisons


BACKEND_SUITES: dict[str, Suite] = {"backend": backend, "backend-hosts": backend_hosts}
