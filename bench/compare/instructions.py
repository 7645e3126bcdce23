"""Counts the instructions of our layers in a group of one, and of the stock ones."""

import subprocess
import sys
import tempfile
from pathlib import Path


def count_instructions() -> dict[str, tuple[int, int]]:
    """Shardwise's count and torch::nn's, for each of bench_alone's cases."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.prefix, "bin/valgrind")), "--tool=callgrind", "--quiet"]
        command += ["--zero-before=measured", "--dump-after=measured"]
        command += [f"--callgrind-out-file={folder}/counts", "bench_alone"]
        labels = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

        def total(dump: int) -> int:
            lines = Path(folder, f"counts.{dump}").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith("totals:"))

        return {
            label: (total(4 * i + 2), total(4 * i + 4))
            for i, label in enumerate(labels.splitlines())
        }
