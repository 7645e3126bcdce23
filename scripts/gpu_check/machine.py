"""What this machine has, and what it therefore cannot show."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

REHEARSAL = """\
**This is a rehearsal on the CPU, and not a GPU result.** It shows only that the stages work. It
says nothing about CUDA or NCCL, and its times are CPU times."""

ONE_CARD = """\
**There is one card, so the ranks share it (`share_gpus: true`). One card cannot show:**

- NCCL over NVLink or peer-to-peer copies. Between ranks that share a card, NCCL uses sockets.
- The speed of several ranks. They take turns on the card, so their times mean nothing. The timing
  stage uses one rank, which communicates nothing.
- Whether communication overlaps with computation.
- That device indices other than 0 work."""

SEVERAL_CARDS = """\
The suites and the failure tests set `share_gpus: true`, so NCCL uses sockets in them. Only the
timing stage, and a pair check with a card for each rank, can use NVLink or peer-to-peer copies.
Nothing here shows NCCL between hosts."""


@dataclass
class Machine:
    device: str
    cards: list[str]
    """Empty in a rehearsal."""
    driver: str
    pytorch: str
    nccl: str
    torch_cmake: str
    torch_libraries: str
    cores: int

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def backend(self) -> str:
        """The one to check first. Gloo shares most of its code with NCCL."""
        return "gloo" if self.is_rehearsal else "nccl"

    def describe(self) -> str:
        if self.is_rehearsal:
            return f"# CPU rehearsal of the GPU check\n\n{REHEARSAL}\n\n- PyTorch: {self.pytorch}"
        return (
            f"# GPU check\n\n{ONE_CARD if len(self.cards) == 1 else SEVERAL_CARDS}\n\n"
            f"This machine has:\n\n- Cards: {', '.join(self.cards)}\n- Driver: {self.driver}\n"
            f"- PyTorch: {self.pytorch}\n- NCCL: {self.nccl}"
        )


def driver_version() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown, since there is no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return answer.stdout.partition("\n")[0] if answer.returncode == 0 else "unknown"


def find_machine(device: str) -> Machine:
    command = [sys.executable, "-m", "gpu_check.probe"]
    probe = subprocess.run(command, capture_output=True, text=True, timeout=180)
    if probe.returncode != 0:
        sys.exit(f"{probe.stderr}The check needs a python3 that can import PyTorch.")
    facts = json.loads(probe.stdout.splitlines()[-1])
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return Machine(device, driver="none", cores=cores, **facts | {"cards": []})
    if not facts["cards"]:
        sys.exit("PyTorch sees no GPU. To rehearse without one, pass --device cpu.")
    return Machine(device, driver=driver_version(), cores=cores, **facts)
