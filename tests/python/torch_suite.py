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

KNOWN_DIFFERENCES = {}


def run_suite(backend, results, patterns):
    """Torch's tests read their backend when they are imported, so each backend has a process."""
    os.environ.update(BACKEND=backend, WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    sys.argv[1:] = []
    from torch.testing._internal.common_distributed import DistTestCases

    import shardwise  # noqa: F401

    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("shardwise")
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
