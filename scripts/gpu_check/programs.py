"""The stages that run a program of their own: `pair` and `timing`."""

import os
import shutil
import sys

from .check import NO_LOOKUPS, OPTIMISATION, Check
from .options import BUILD, ROOT
from .results import FAILED, PASSED


def own_line(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines if "pair_check:" in line)


def pair(check: Check) -> str:
    machine = check.machine
    if not check.build("the library and pair_check", ["shardwise_command", "pair_check"]):
        return FAILED
    for ranks in (2, max(3, len(machine.cards))):
        name = f"{ranks} ranks on {machine.device} over {machine.backend}"
        layout = (
            f"parallel: {{tensor: {ranks}, backend: {machine.backend}, device: {machine.device}, "
            f"share_gpus: {str(ranks > len(machine.cards)).lower()}, timeout_seconds: 90}}"
        )
        command = [str(BUILD / "bin/shardwise"), "run", "-n", str(ranks), "--"]
        command += [str(BUILD / "bin/pair_check"), layout]
        variables = NO_LOOKUPS | {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
        if not (check.has_passed(name) or check.step(name, command, variables, own_line)):
            return FAILED
    return PASSED


def timing(check: Check) -> str:
    if not check.build("the benchmark", ["shardwise_command", "bench_worker"]):
        return FAILED
    output = BUILD / "timing"  # apart from the results, which are to be few files
    ranks = max(1, len(check.machine.cards))
    command = [sys.executable, "-m", "compare", "blocks", "--device", check.machine.device]
    command += ["--ranks", str(ranks), "--rounds", "5", "--output", str(output)]
    variables = NO_LOOKUPS | {
        "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'bench'}:{os.environ['PYTHONPATH']}",
    }

    def keep_tables(_: list[str]) -> str:
        name = "rehearsal-timing.json" if check.machine.is_rehearsal else "timing.json"
        shutil.copy(output / "results.json", check.options.results / name)
        tables = (output / "results.md").read_text(encoding="utf-8")
        return f"In float32, with Shardwise built at {OPTIMISATION}. {tables.strip()}"

    return PASSED if check.step("transformer blocks", command, variables, keep_tables) else FAILED
