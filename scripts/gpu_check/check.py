"""What every stage does: building, and running a step whose result is recorded."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from .commands import Commands, Outcome
from .machine import Machine
from .options import BUILD, ROOT, Options
from .results import FAILED, PASSED, STOPPED, UNFINISHED, Results

OPTIMISATION = "-O1"  # it builds faster than -O3
# c10d's store looks up the name of each address, which is slow without a network.
NO_LOOKUPS = {"RES_OPTIONS": "attempts:0"}


def last_lines(outcome: Outcome) -> str:
    return "\n".join(f"    {line[:300]}" for line in outcome.lines[-30:])


@dataclass
class Check:
    options: Options
    machine: Machine
    results: Results
    commands: Commands
    stage: str = ""
    is_configured: bool = False

    def has_passed(self, step: str) -> bool:
        return self.results.earlier(self.stage, step) == PASSED

    def step(
        self,
        name: str,
        command: list[str],
        variables: dict[str, str] | None = None,
        summarize: Callable[[list[str]], str] = lambda lines: "",
    ) -> bool:
        """Returns whether it passed. `summarize` then gets its output, and writes the report's."""
        if self.commands.must_stop:
            return False
        self.results.add(self.stage, name, UNFINISHED)
        outcome = self.commands.run(name, command, variables or {})
        status = STOPPED if outcome.code is None else FAILED if outcome.code else PASSED
        text = summarize(outcome.lines) if status == PASSED else last_lines(outcome)
        self.results.add(self.stage, name, status, f"{outcome.seconds:.0f} s", text)
        return status == PASSED

    def configure(self) -> bool:
        if not self.is_configured:
            command = ["cmake", "-S", str(ROOT), "-B", str(BUILD), "-G", "Ninja"]
            command += [
                "-DCMAKE_BUILD_TYPE=Release",
                f"-DCMAKE_CXX_FLAGS_RELEASE={OPTIMISATION} -DNDEBUG",
                f"-DCMAKE_PREFIX_PATH={ROOT / '.gpu-pack'};{self.machine.torch_cmake}",
                f"-DCMAKE_BUILD_RPATH={self.machine.torch_libraries}",
                f"-DSHARDWISE_TEST_DEVICE={self.machine.device}",
            ]
            # LibTorch's CMake files find the architecture of a GPU, and without one need a name.
            variables = {}
            if self.machine.is_rehearsal and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
                variables["TORCH_CUDA_ARCH_LIST"] = "9.0"
            self.is_configured = self.step("configure", command, variables)
        return self.is_configured

    def build(self, what: str, targets: list[str]) -> bool:
        """Never skipped: ninja knows what is left to do, and the build folder may be new."""
        command = ["cmake", "--build", str(BUILD), "--parallel", str(self.machine.cores)]
        return self.configure() and self.step(f"build {what}", [*command, "--target", *targets])
