"""Times one workload on several jobs, in alternating rounds."""

import math
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

from .job import BenchError, Job, Request

MIN_SECONDS = 0.04  # for the calls of one job in one round
MAX_SPIN_SECONDS = 0.3


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    """The time per call on the slowest rank, for each round."""
    peak_bytes: int = 0
    idle_bytes: int = 0
    total_bytes: int = 0
    """The peaks of all ranks together, above idle."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Comparison:
    label: str
    order: Request
    """The request that defines the workload. The name is a key of results.json."""
    timings: dict[str, Timing]
    shows_memory: bool = False
    shows_total_memory: bool = False


def check_agreement(label: str, checks: dict[str, list[list[float]]], tolerance: float) -> None:
    first, expected = next(iter(checks.items()))
    for name, found in checks.items():
        # A job with fewer ranks does the same work, so it is compared with the first ranks.
        for ours, theirs in zip(expected, found, strict=False):
            if not all(
                math.isclose(a, b, rel_tol=tolerance) for a, b in zip(ours, theirs, strict=True)
            ):
                raise BenchError(f"{label}: {name} gives {theirs}, but {first} gives {ours}")


def compare(label: str, request: Request, jobs: list[Job], rounds: int) -> Comparison:
    checks = {
        job.implementation.name: [
            answer["check"] for answer in job.ask(request | job.implementation.overrides)
        ]
        for job in jobs
    }
    # The collectives' values are integers, so they are exact. The models round differently.
    check_agreement(label, checks, 1e-12 if "rows" in request else 1e-3)
    return Comparison(label, request, time_jobs(jobs, rounds))


def wait_for_idle_cores() -> None:
    """OpenMP's threads spin for up to 0.2 s after their work, and would slow down the next job."""
    deadline = time.monotonic() + MAX_SPIN_SECONDS
    while time.monotonic() < deadline:
        running_threads = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0])
        if running_threads <= 1:
            return
        time.sleep(0.002)


def time_jobs(jobs: list[Job], rounds: int) -> dict[str, Timing]:
    """Times the workload that each job has prepared."""

    timings = {job.implementation.name: Timing(idle_bytes=job.idle_bytes) for job in jobs}

    def time_calls(job: Job, calls: int) -> float:
        wait_for_idle_cores()
        answers = job.ask({"calls": calls})
        timing, peaks = timings[job.implementation.name], [answer["peak"] for answer in answers]
        timing.peak_bytes, timing.total_bytes = max(peaks), sum(peaks) - job.total_idle_bytes
        return float(max(answer["seconds"] for answer in answers) / calls)

    def calibrate(job: Job) -> int:
        calls = 1
        while (seconds := time_calls(job, calls)) * calls < MIN_SECONDS / 2:
            calls *= 4
        return math.ceil(MIN_SECONDS / seconds)

    schedule = [(job, calibrate(job)) for job in jobs]
    for _ in range(rounds):
        for job, calls in schedule:
            timings[job.implementation.name].seconds.append(time_calls(job, calls))
        schedule.reverse()
    return timings
