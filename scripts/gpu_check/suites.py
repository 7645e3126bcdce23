"""Which of ctest's suites each stage runs, in what order, and what they need."""

import importlib.util
import json
import re
import shutil
import subprocess
from dataclasses import dataclass

from .options import BUILD

CTEST = ["ctest", "--test-dir", str(BUILD)]
RANK_SUITE = re.compile(r".+\.ranks\.(\w+)\.(\d+)")
FAILURE_SUITE = re.compile(r"transport/liveness\.(failures|processes)(\.|$)")


@dataclass
class Suite:
    name: str
    labels: list[str]

    @property
    def stage(self) -> str:
        return "failures" if FAILURE_SUITE.match(self.name) else "suites"

    @property
    def is_rank_suite(self) -> bool:
        return bool(RANK_SUITE.fullmatch(self.name))

    @property
    def ranks(self) -> int:
        """About how many processes it puts on the GPUs. One that uses none counts as 1."""
        if found := RANK_SUITE.fullmatch(self.name):
            return int(found[2])
        return 3 if self.name.startswith(("transport/liveness.failures", "gpu.pair")) else 1

    @property
    def targets(self) -> list[str]:
        folder = self.name.partition(".")[0].replace("/", "_")
        if self.is_rank_suite:
            return ["shardwise_command", f"{folder}_rank_tests"]
        return [f"check_{folder}"]

    def priority(self, backend: str) -> tuple[bool, bool, int]:
        """Lowest first: `backend` before the others, and on each, 2 ranks and then the fewest."""
        if found := RANK_SUITE.fullmatch(self.name):
            return found[1] != backend, self.ranks != 2, self.ranks
        return True, True, -self.ranks

    def missing_tool(self) -> str | None:
        if "mpirun" in self.labels and not shutil.which("mpirun"):
            return "mpirun"
        if "root" in self.labels and not shutil.which("ip"):
            return "ip"
        if "transformers" in self.labels and not importlib.util.find_spec("transformers"):
            return "transformers"
        return None


def list_suites(selection: list[str]) -> list[Suite]:
    """Without the suites that simulate a GPU. It needs a configured build, but nothing built."""
    command = [*CTEST, *selection, "--show-only=json-v1"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    # With --verbose, other lines come first.
    listing, _ = json.JSONDecoder().raw_decode(text[("\n" + text).find("\n{") :])
    suites = []
    for test in listing["tests"]:
        properties = {entry["name"]: entry["value"] for entry in test.get("properties", [])}
        if "simulated" not in test["name"]:
            suites.append(Suite(test["name"], properties.get("LABELS", [])))
    return suites
