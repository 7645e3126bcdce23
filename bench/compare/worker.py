"""A Python worker's side of job.py's protocol."""

import json
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .job import Request

Workload = tuple[Callable[[], Any], list[float]]
"""What to time, and its checksums."""


class Worker:
    """One process on the CPU. A subclass says what a request's work is."""

    def prepare(self, request: Request) -> Workload:
        raise NotImplementedError

    def peak_bytes(self) -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def time(self, call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        self.wait_for_calls()
        return time.perf_counter() - start

    def wait_for_calls(self) -> None:
        """For calls that return before their work is done."""

    def serve(self, path: str, rank: int = 0) -> None:
        with socket.socket(socket.AF_UNIX) as driver:
            driver.connect(path)
            answers = driver.makefile("w")
            print(json.dumps({"rank": rank, "idle": self.peak_bytes()}), file=answers, flush=True)
            for request in map(json.loads, driver.makefile()):
                answer: Request
                if "calls" not in request:
                    call, check = self.prepare(request)
                    answer = {"check": check}
                else:
                    seconds = self.time(call, request["calls"])
                    answer = {"seconds": seconds, "peak": self.peak_bytes()}
                print(json.dumps(answer), file=answers, flush=True)
