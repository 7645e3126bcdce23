"""The installed package, in processes of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(find_spec("shardwise").origin).parent

WITH_ANOTHER_TORCH = """
import shardwise, torch, torch.distributed as dist
def start(name):
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
start("gloo")
dist.barrier()
dist.destroy_process_group()
print("Gloo works with", torch.__version__)
start("shardwise")
"""
# Rank 1 never makes the call, and lives until rank 0 has ended.
RAISES_WITH_A_PENDING_CALL = """
import datetime, sys, torch.distributed as dist
rank = int(sys.argv[2])
dist.init_process_group("shardwise", f"file://{sys.argv[1]}", datetime.timedelta(hours=1), 2, rank)
if rank == 0:
    dist.barrier(async_op=True)
    raise ValueError("the disk is on fire")
sys.stdin.read()
dist.barrier()
"""


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


class Package(unittest.TestCase):
    def finish(self, process, code):
        self.addCleanup(process.terminate)
        output = process.communicate(timeout=200)[0]
        self.assertEqual(process.returncode, code, output)
        return output

    def test_a_stock_script_under_torchrun_has_gloos_gradients(self):
        options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        script = Path(__file__).with_name("stock_ddp.py")
        output = self.finish(start("-m", "torch.distributed.run", *options, script), 0)
        for rank in (0, 1):
            self.assertIn(f"rank {rank} has Gloo's gradients on shardwise", output)

    def test_it_has_the_librarys_version(self):
        project = (Path(__file__).parents[2] / "CMakeLists.txt").read_text()
        self.assertIn(f"project(shardwise VERSION {version('shardwise')} ", project)

    def test_another_torch_breaks_only_the_backend(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        copy = Path(shutil.copytree(PACKAGE, Path(folder, "shardwise")))
        (copy / "torch_version.txt").write_text("2.9.1+cpu\n")
        output = self.finish(start("-c", WITH_ANOTHER_TORCH, PYTHONPATH=folder), 1)
        installed = output.split("Gloo works with ")[1].split()[0]
        self.assertIn(f"built for torch 2.9.1+cpu, but this is torch {installed}", output)

    def test_an_exception_ends_a_rank_with_a_pending_call(self):
        """The script does not import the package, so this also tests its entry point."""
        store = Path(self.enterContext(tempfile.TemporaryDirectory()), "store")
        first, second = (start("-c", RAISES_WITH_A_PENDING_CALL, store, rank) for rank in "01")
        self.addCleanup(second.terminate)
        self.assertIn("the disk is on fire", self.finish(first, 1))
        self.assertIn("rank 0 threw an exception", self.finish(second, 1))


if __name__ == "__main__":
    unittest.main()
