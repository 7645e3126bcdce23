"""Starts an implementation's ranks, which block on a Unix socket between requests.

Messages are lines of JSON. A rank first sends its `rank` and its `idle` memory in bytes. A request
with `work` prepares that workload, and is answered with its checksums in `check`. A request with
`calls` runs it that many times, and is answered with `seconds` and the `peak` memory in bytes.
"""

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

Request = dict[str, Any]

# How a tuned peer sends its matrix products to oneDNN: by a switch, by an operator, or not.
PRODUCTS = {"MKL": "none", "oneDNN switch": "switch", "oneDNN operator": "operator"}
TUNED_PEERS = {f"Tuned PyTorch, {name}": way for name, way in PRODUCTS.items()}
# Each of these has a tuned form too, such as "Tuned FSDP2, MKL".
ZERO_1_PEER, ZERO_3_PEER, LORA_PEER = "ZeroRedundancyOptimizer", "FSDP2", "PEFT"
# This one's name goes on with a schedule, as in "Tuned PyTorch pipelining, 1F1B, MKL".
PIPELINE_PEER = "PyTorch pipelining"
# For each schedule, the blocks of each stage that balance GPT-2 best on two ranks. The head costs
# about as much as 5.5 blocks. In a V, the first rank has the first stage and the last.
PEER_SCHEDULES = {
    "GPipe": [9, 3],
    "1F1B": [9, 3],
    "Interleaved1F1B": [4, 3, 5, 0],
    "InterleavedZeroBubble": [4, 3, 5, 0],
    "ZBVZeroBubble": [3, 4, 5, 0],
    "DualPipeV": [3, 4, 5, 0],
}


class BenchError(Exception):
    """The comparison cannot go on."""


@dataclass
class Implementation:
    name: str
    ranks: int
    commands: list[list[str]]
    """One for each host. The socket's path is appended."""
    variables: dict[str, str] = field(default_factory=dict)
    overrides: Request = field(default_factory=dict)
    """Fields that replace those of each workload request."""


class Job:
    def __init__(self, implementation: Implementation, streams: list[IO[str]], log: Path) -> None:
        self.implementation = implementation
        self._log = log
        self._streams = streams
        initial = self._answers()
        self._streams = [
            streams[i] for i in sorted(range(len(streams)), key=lambda i: initial[i]["rank"])
        ]
        self.idle_bytes: int = max(message["idle"] for message in initial)
        self.total_idle_bytes: int = sum(message["idle"] for message in initial)

    def ask(self, request: Request) -> list[Request]:
        """Each rank's answer, in rank order."""
        for stream in self._streams:
            print(json.dumps(request), file=stream, flush=True)
        return self._answers()

    def _answers(self) -> list[Request]:
        lines = [stream.readline() for stream in self._streams]
        if not all(lines):
            raise failure(self.implementation, self._log)
        return [json.loads(line) for line in lines]


def failure(implementation: Implementation, log: Path) -> BenchError:
    return BenchError(f"{implementation.name} failed:\n{log.read_text(errors='replace')[-4000:]}")


def finish(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()


@contextmanager
def start(implementation: Implementation) -> Iterator[Job]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "orders"))
        listener.listen(implementation.ranks)
        listener.settimeout(1)
        log = stack.enter_context((folder / "log").open("wb"))
        processes = []
        for command in implementation.commands:
            process = subprocess.Popen(
                [*command, str(folder / "orders")],
                env=os.environ | implementation.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            stack.callback(finish, process)
            processes.append(process)
        streams: list[IO[str]] = []
        while len(streams) < implementation.ranks:
            try:
                connection = stack.enter_context(listener.accept()[0])
                streams.append(stack.enter_context(connection.makefile("rw")))
            except TimeoutError:
                if any(process.poll() is not None for process in processes):
                    raise failure(implementation, folder / "log") from None
        yield Job(implementation, streams, folder / "log")
