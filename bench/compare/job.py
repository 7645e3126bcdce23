"""A contender's ranks, which sleep on a socket until it is their turn.

Messages are lines of JSON. A rank first says its `rank` and its `idle` memory. An order that names
a `work` is answered with its `check` numbers, and one with `calls` with `seconds` and `peak` bytes.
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

Order = dict[str, Any]


class BenchError(Exception):
    """The comparison cannot go on."""


@dataclass
class Contender:
    name: str
    ranks: int
    commands: list[list[str]]
    """One for each host. The socket's path is appended."""
    variables: dict[str, str] = field(default_factory=dict)
    changes: Order = field(default_factory=dict)
    """What it alters in each order."""


class Job:
    def __init__(self, contender: Contender, links: list[IO[str]], log: Path) -> None:
        self.contender = contender
        self._log = log
        self._links = links
        greetings = self._answers()
        self._links = [
            links[i] for i in sorted(range(len(links)), key=lambda i: greetings[i]["rank"])
        ]
        self.idle_bytes: int = max(greeting["idle"] for greeting in greetings)

    def ask(self, order: Order) -> list[Order]:
        """Each rank's answer, in rank order."""
        for link in self._links:
            print(json.dumps(order), file=link, flush=True)
        return self._answers()

    def _answers(self) -> list[Order]:
        lines = [link.readline() for link in self._links]
        if not all(lines):
            raise failure(self.contender, self._log)
        return [json.loads(line) for line in lines]


def failure(contender: Contender, log: Path) -> BenchError:
    return BenchError(f"{contender.name} failed:\n{log.read_text(errors='replace')[-4000:]}")


def finish(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()


@contextmanager
def start(contender: Contender) -> Iterator[Job]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "orders"))
        listener.listen(contender.ranks)
        listener.settimeout(1)
        log = stack.enter_context((folder / "log").open("wb"))
        processes = []
        for command in contender.commands:
            process = subprocess.Popen(
                [*command, str(folder / "orders")],
                env=os.environ | contender.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            stack.callback(finish, process)
            processes.append(process)
        links: list[IO[str]] = []
        while len(links) < contender.ranks:
            try:
                connection = stack.enter_context(listener.accept()[0])
                links.append(stack.enter_context(connection.makefile("rw")))
            except TimeoutError:
                if any(process.poll() is not None for process in processes):
                    raise failure(contender, folder / "log") from None
        yield Job(contender, links, folder / "log")
