"""Starts the C++ program on its ranks. examples/language_model/generator.h has the protocol."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEFAULT_LAYOUT = Path(__file__).resolve().parents[2] / "configs" / "tensor_all.yaml"


@dataclass
class Job:
    folder: Path
    tasks: Sequence[str]
    ids: dict[str, list[int]]
    ranks: int
    layout: Path
    options: Sequence[str]

    @contextmanager
    def command(self) -> Iterator[tuple[list[str], Path]]:
        """The command line, and the file in which it leaves each task's result."""
        with tempfile.TemporaryDirectory() as scratch:
            given, results = Path(scratch, "input.json"), Path(scratch, "output.json")
            given.write_text(json.dumps(self.ids))
            command = ["shardwise", "run", "-n", str(self.ranks)]
            if "finetune" in self.tasks:  # a large model's step and save take minutes
                command += ["--shutdown-timeout", "3600"]
            command += ["--", "language_model"]
            command += [str(self.folder.absolute()), *self.tasks, "--layout", str(self.layout)]
            yield (
                [*command, "--input", str(given), "--output", str(results), *self.options],
                results,
            )


@contextmanager
def passing_on_signals(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Leaves it to the job how to stop. Its launcher ignores a signal that reaches it twice."""
    earlier = {
        number: signal.signal(number, lambda number, _: process.send_signal(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def run_tasks(
    folder: Path,
    tasks: Sequence[str],
    ids: dict[str, list[int]],
    ranks: int,
    layout: Path = DEFAULT_LAYOUT,
    options: Sequence[str] = (),
    quiet: bool = False,
) -> list[Any]:
    """Runs the C++ program on `ranks` ranks, and returns each task's result."""
    with Job(folder, tasks, ids, ranks, layout, options).command() as (command, results):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL if quiet else None)
        with passing_on_signals(process):
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, command)
        return list(json.loads(results.read_text()))


def check_options(tasks: Sequence[str], layout: Path, options: Sequence[str]) -> None:
    """Has the C++ program refuse its options now, once, and before any download."""
    command = ["language_model", ".", *tasks, "--layout", str(layout), "--check-only"]
    command += ["--input", os.devnull, "--output", os.devnull, *options]
    subprocess.run(command, check=True)


@dataclass
class Speed:
    """The time until each prompt's first token, and that of the tokens after it."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0
    tokens: int = 0
    seconds: float = 0

    def __str__(self) -> str:
        parts = [
            ("prompt", self.prompt_tokens, self.prompt_seconds),
            ("generation", self.tokens, self.seconds),
        ]
        return "; ".join(
            f"{name}: {count} token{'s' * (count != 1)}, {count / seconds:.1f} tokens a second"
            for name, count, seconds in parts
            if count
        )


class Generator:
    """A job whose last task is `generate`, and which takes requests."""

    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self._process, self._channel = process, channel
        self._lines = channel.makefile("rb")
        self.speed = Speed()
        """Of the last request."""
        greeting = self._receive()
        self.context: int = greeting["context"]
        self.results: list[Any] = greeting["results"]
        """Those of the earlier tasks."""

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(ConnectionError):  # the next `_receive` reports how the job ended
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self) -> dict[str, Any]:
        with suppress(ConnectionError):
            if line := self._lines.readline():
                return dict(json.loads(line))
        raise subprocess.CalledProcessError(self._process.wait() or 1, self._process.args)

    def generate(self, **request: Any) -> Iterator[tuple[int, int]]:
        """Yields each new token after its prompt's index. Read it to its end."""
        self._send(request)
        while "done" not in (message := self._receive()):
            yield from message["tokens"]
        self.speed = Speed(**message["done"])

    def stop(self, prompt: int) -> None:
        """A few more of its tokens may already be on their way."""
        self._send({"stop": prompt})


@contextmanager
def start_generator(job: Job, own_session: bool = False) -> Iterator[Generator]:
    """In a session of its own, the job does not get the terminal's Ctrl-C."""
    ours, theirs = socket.socketpair()
    with ours, theirs, job.command() as (command, _):
        process = subprocess.Popen(
            [*command, f"--stream={theirs.fileno()}"],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=own_session,
        )
        theirs.close()
        try:
            with passing_on_signals(process):  # while it does the earlier tasks
                generator = Generator(process, ours)
            yield generator
        except BaseException:
            ours.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)  # enough for a job that is generating to end by itself
            process.terminate()
            process.wait()
            raise
        ours.shutdown(socket.SHUT_RDWR)
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, command)
