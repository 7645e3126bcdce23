"""Runs commands until a deadline, and logs their output line by line."""

import os
import shlex
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .options import ROOT

GRACE_SECONDS = 5  # between SIGTERM and SIGKILL


@dataclass
class Outcome:
    code: int | None
    """None if the command was stopped."""
    lines: list[str]
    seconds: float


def living_processes() -> dict[int, int]:
    """The parent of each process."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # it has just ended
            state, parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(path.name)] = int(parent)
    return parents


def end_with_descendants(root: int) -> None:
    """Follows parents, since ninja's compilers and a job's ranks leave the process group."""
    parents, family = living_processes(), [root]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    for number in (signal.SIGTERM, signal.SIGKILL):
        for member in family:
            with suppress(ProcessLookupError):
                os.kill(member, number)
        end = time.monotonic() + (GRACE_SECONDS if number == signal.SIGTERM else 1)
        while family and time.monotonic() < end:
            time.sleep(0.05)
            family = sorted(living_processes().keys() & family)


class Commands:
    def __init__(self, log: Path, is_verbose: bool) -> None:
        self.deadline = 0.0
        self.is_interrupted = False
        self._log = log
        self._is_verbose = is_verbose

    @property
    def must_stop(self) -> bool:
        return self.is_interrupted or time.monotonic() >= self.deadline

    def log(self, label: str, line: str) -> None:
        with self._log.open("a", encoding="utf-8") as log:
            log.write(f"[{label}] {line}\n")
        if self._is_verbose:
            print(f"[{label}] {line}", flush=True)

    def run(self, label: str, command: list[str], variables: dict[str, str]) -> Outcome:
        if self.must_stop:
            return Outcome(None, [], 0)
        start = time.monotonic()
        self.log(label, f"$ {shlex.join(command)}")
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            return Outcome(127, [f"Cannot start {command[0]}: {error.strerror}."], 0)
        lines: list[str] = []

        def relay() -> None:
            for line in process.stdout or []:
                lines.append(line.rstrip())
                self.log(label, lines[-1])

        reader = threading.Thread(target=relay, daemon=True)
        reader.start()
        while process.poll() is None and not self.must_stop:
            time.sleep(0.02)
        code = process.poll()
        if code is None:
            end_with_descendants(process.pid)
            process.poll()
        elif code != 0 and self.is_interrupted:  # Ctrl-C reached the command too
            code = None
        reader.join(2)  # a process that the command left behind may keep the pipe open
        return Outcome(code, list(lines), time.monotonic() - start)
