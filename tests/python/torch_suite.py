"""Runs the backend tests that the installed torch ships, on Gloo and on Shardwise.

It lists each test that is skipped or differs, with the reason. It fails if one differs that is not
in KNOWN_DIFFERENCES, or if one in there does not. Arguments are patterns for the tests' names.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

WORDS = "the call times out as it should, but the test expects the words of Gloo's message"
KNOWN_DIFFERENCES = {
    "test_barrier_timeout_*group": WORDS,
    "test_monitored_barrier_failure_order": WORDS,
    "test_monitored_barrier_gloo*": WORDS,
    "test_monitored_barrier_wait_all_ranks": WORDS,
    "test_ddp_logging_data_cpu": 'torch logs the name of any added backend as "custom"',
    "test_get_backend": 'it expects the name "gloo"',
}


def in_place_of_gloo(function, backend):
    def call(*arguments, **options):
        if options.get("backend") == "gloo":
            options["backend"] = backend
        return function(*arguments, **options)

    return call


def run_suite(backend, results, patterns):
    """The tests are told that they run on Gloo, or a quarter of them would be skipped."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="4", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    sys.argv[1:] = []
    import torch.distributed as dist
    from torch.testing._internal import common_distributed

    import shardwise  # noqa: F401

    dist.init_process_group = in_place_of_gloo(dist.init_process_group, backend)
    dist.new_group = in_place_of_gloo(dist.new_group, backend)
    # It asks for 8 ranks, but the tests that it guards use a subgroup of ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as stock

    class Suite(stock.TestDistBackend, stock.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    outcomes = {}
    for name in unittest.TestLoader().getTestCaseNames(Suite):
        if patterns and not any(fnmatch(name, pattern) for pattern in patterns):
            continue
        result = unittest.TestResult()
        unittest.TestSuite([Suite(name)]).run(result)
        if failures := result.errors + result.failures:
            lines = [line for line in failures[0][1].splitlines() if "Error" in line]
            outcomes[name] = "failed", (lines or ["see its output"])[-1][:300]
        else:
            outcomes[name] = ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")
    Path(results).write_text(json.dumps(outcomes))


def outcomes_of_both(patterns):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        files = {backend: Path(folder, backend) for backend in ("shardwise", "gloo")}
        runs = [
            subprocess.Popen(
                [sys.executable, __file__, "--on", backend, file, *patterns], stdout=log, stderr=log
            )
            for backend, file in files.items()
        ]
        if any([run.wait() for run in runs]):
            sys.exit(Path(log.name).read_text(errors="replace")[-4000:])
        return [json.loads(file.read_text()) for file in files.values()]


def main(patterns):
    ours, gloos = outcomes_of_both(patterns)
    listed, surprises = defaultdict(list), []
    for name, (outcome, reason) in ours.items():
        theirs = gloos[name][0]
        known = [why for pattern, why in KNOWN_DIFFERENCES.items() if fnmatch(name, pattern)]
        differs = outcome == "failed" and theirs != "failed"
        if differs != bool(known):
            surprises.append(f"{name}: {outcome} here, {theirs} on Gloo. {reason}")
        elif outcome != "passed":
            listed[f"{outcome} here, {theirs} on Gloo: {known[0] if known else reason}"].append(
                name
            )
    for heading, names in sorted(listed.items()):
        print(heading, *names, sep="\n    ")
    passed = [sum(outcome == "passed" for outcome, _ in one.values()) for one in (ours, gloos)]
    print(f"Of {len(ours)} tests, {passed[0]} pass on Shardwise and {passed[1]} on Gloo.")
    if surprises or not passed[0]:
        sys.exit("\n".join(["These outcomes were not expected:", *surprises]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on"]:
        run_suite(*sys.argv[2:4], sys.argv[4:])
    else:
        main(sys.argv[1:])
