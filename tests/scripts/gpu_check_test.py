"""The stages of scripts/gpu_check.sh, with the real ctest and stand-ins for the rest."""

import os
import shutil
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAND_INS = ROOT / "tests/gpu/stand_ins"
SUITES = ["util.plain", "layers.ranks.gloo.2", "layers.ranks.nccl.1", "layers.ranks.nccl.2"]
IN_ORDER = SUITES[::-1]
FAILURES = ["transport/liveness.failures.1", "transport/liveness.processes.1"]
BENCHMARK = """\
import pathlib, sys
folder = pathlib.Path(sys.argv[-1])
folder.mkdir(exist_ok=True)
(folder / "results.json").write_text("{}")
(folder / "results.md").write_text(" ".join(sys.argv[1:]))
"""


class GpuCheck(unittest.TestCase):
    def setUp(self):
        self.root = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.root)
        self.calls, self.results = self.root / "calls", self.root / "out"
        self.build = self.root / "build/gpu-check"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for folder in (self.build / "bin", self.root / ".gpu-pack/include", self.root / "bench"):
            folder.mkdir(parents=True)
        (self.root / "bench/compare.py").write_text(BENCHMARK)
        for name in ("cmake", "nvidia-smi", "shardwise", "suite"):
            (self.build / "bin" / name).symlink_to(STAND_INS / "program.sh")
        names = [*SUITES, *FAILURES, "layers.ranks.simulated.2"]
        lines = [f'add_test({name} "{self.build}/bin/suite" {name})\n' for name in names]
        (self.build / "CTestTestfile.cmake").write_text("".join(lines))

    def start(self, *arguments, **variables):
        self.calls.write_text("")
        variables = {"CARDS": "1", "CALLS": str(self.calls), "GTEST_FILTER": ""} | variables
        variables |= {"PATH": f"{self.build}/bin:{os.environ['PATH']}", "PYTHONPATH": STAND_INS}
        command = [self.root / "scripts/gpu_check.sh", "--results", self.results, *arguments]
        return subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def check(self, code, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output = process.communicate()[0]
        self.assertEqual(process.returncode, code, output)
        return output

    def called(self, program):
        calls = [line.partition(" ") for line in self.calls.read_text().splitlines()]
        return [arguments for name, _, arguments in calls if name == program]

    def report(self):
        return (self.results / "results.md").read_text()

    def test_every_stage_runs_once_and_in_order(self):
        self.check(0, "-j", "1")
        self.assertEqual(self.called("suite"), IN_ORDER + FAILURES)
        self.assertIn("backend: nccl, device: cuda, share_gpus: true", self.called("shardwise")[0])
        self.assertRegex(self.called("cmake")[1], "--target shardwise_command pair_check$")
        for words in ("Paper Card", "2.99", "2.98.7", "One card cannot show", "--ranks 1"):
            self.assertIn(words, self.report())
        self.assertEqual(len(list(self.results.iterdir())), 4)
        self.check(0)
        self.assertEqual(self.called("cmake") + self.called("suite"), [])

    def test_several_cards_are_not_shared_and_are_all_timed(self):
        self.check(0, "--stage", "timing", "--stage", "pair", CARDS="4")
        self.assertIn("share_gpus: false", self.called("shardwise")[1])
        self.assertIn("--ranks 4", self.report())
        self.assertNotIn("One card", self.report())

    def test_a_failure_is_recorded_and_it_alone_runs_again(self):
        self.check(1, FAIL="nccl.2")
        self.assertIn("| layers.ranks.nccl.2 | FAILED |", self.report())
        self.assertIn("output of suite layers.ranks.nccl.2", self.report())
        self.assertIn("## timing: passed", self.report())
        self.check(0)
        self.assertEqual(self.called("suite"), ["layers.ranks.nccl.2"])
        self.assertNotIn("FAILED", self.report())

    def test_nothing_runs_after_a_failed_build_of_the_library(self):
        self.check(1, FAIL="--build")
        self.assertIn("## pair: FAILED", self.report())
        self.assertIn("## suites: not run", self.report())
        self.assertEqual(self.called("shardwise"), [])

    def test_a_stage_stops_at_its_time_limit(self):
        self.assertIn("time limit", self.check(3, "--time-limit", "0.5", HANG="--build"))
        self.assertIn("## pair: stopped", self.report())
        self.check(0, "--stage", "pair")

    def test_results_are_on_disk_during_a_run_and_a_stopped_suite_goes_last(self):
        process = self.start("--stage", "suites", "-j", "1", HANG="nccl.1")
        marker = self.root / "calls.hangs"
        while process.poll() is None and not marker.exists():
            time.sleep(0.02)
        report = self.report()
        process.terminate()
        self.assertIn("was interrupted", process.communicate()[0])
        self.assertIn("| layers.ranks.nccl.2 | passed |", report)
        self.assertIn("| layers.ranks.nccl.1 | not finished |", report)
        status = Path("/proc", marker.read_text().strip(), "status")
        self.assertNotIn("sleeping", status.read_text() if status.exists() else "")
        self.check(0, "--stage", "suites", "-j", "1")
        self.assertEqual(self.called("suite"), [*IN_ORDER[2:], "layers.ranks.nccl.1"])

    def test_either_folder_keeps_the_progress(self):
        self.check(0, "--stage", "pair")
        for folder in (self.results, self.build):
            (folder / "progress.jsonl").write_text('{"time": 1')
            self.check(0, "--stage", "pair")
            self.assertEqual(self.called("shardwise"), [])

    def test_a_pass_holds_only_for_the_same_sources_and_tests(self):
        self.check(0, "--stage", "failures", GTEST_FILTER="One.Case")
        for arguments in ([], ["--again"]):
            self.check(0, "--stage", "failures", *arguments)
            self.assertCountEqual(self.called("suite"), FAILURES)
        (self.root / "bench/new.cpp").touch()
        self.check(0, "--stage", "failures")
        self.assertCountEqual(self.called("suite"), FAILURES)

    def test_a_rehearsal_is_no_gpu_result(self):
        self.assertIn("--device cpu", self.check(1, CARDS="0"))
        self.check(0, "--device", "cpu", "--stage", "pair")
        self.assertIn("not a GPU result", (self.results / "rehearsal.md").read_text())
        self.assertFalse((self.results / "results.md").exists())
        self.check(0, "--stage", "pair")
        self.assertIn("device: cuda", self.called("shardwise")[0])

    def test_arguments_of_ctest_select_suites(self):
        self.check(0, "-R", "nccl", "-I", "2,2", "--output-on-failure")
        self.assertEqual(self.called("suite"), ["layers.ranks.nccl.2"])
        self.assertIn("## suites: passed as far as selected", self.report())
        self.assertIn("No suite", self.check(1, "-R", "absent"))
        self.assertIn("suites: util.plain", self.check(0, "-N"))

    def test_bad_arguments_are_named(self):
        for arguments in (["--stage", "soak"], ["--device", "tpu"], ["--stages"], ["pair"]):
            self.assertRegex(self.check(2, *arguments), f"error: .*'{arguments[-1]}'")
        self.assertIn("more than 0", self.check(2, "--time-limit", "0"))
        self.assertFalse(self.results.exists())


if __name__ == "__main__":
    unittest.main()
