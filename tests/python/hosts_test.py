"""Ranks with separate or small shared memory. These tests need root, to mount it."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from calls import compare_with_gloo
from jobs import error_of, normal, run_job


def take_own_mounts():
    os.unshare(os.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


class Hosts(unittest.TestCase):
    def run_on(self, hosts, body, read_only=False, **options):
        """`hosts` has a letter for each rank. Returns the results, and each rank's warnings."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

        def before(rank):
            os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
            (folder / hosts[rank]).mkdir(exist_ok=True)
            take_own_mounts()
            subprocess.run(["mount", "--bind", folder / hosts[rank], "/dev/shm"], check=True)
            if read_only:
                subprocess.run(["mount", "-o", "remount,bind,ro", "/dev/shm"], check=True)

        results = run_job(len(hosts), body, before, **options)
        logs = [(folder / f"{rank}.log").read_text() for rank in range(len(hosts))]
        return results, [[line for line in log.splitlines() if "/dev/shm" in line] for log in logs]

    def test_unequal_hosts_give_gloos_results_and_one_warning(self):
        _, warnings = self.run_on("ababa", lambda _: compare_with_gloo([0, 1, 2, 3, 4]))
        self.assertEqual([len(lines) for lines in warnings], [0, 1, 0, 1, 0])
        self.assertIn("ranks 0 and 1 are on one machine but do not share", warnings[1][0])

    def test_all_ranks_get_equal_bits_rounded_once(self):
        def body(rank):
            dist.all_reduce(x := normal(5001, rank, torch.float32))
            dist.all_reduce(y := torch.tensor([256.0, 1, 1][rank], dtype=torch.bfloat16))
            error = error_of(lambda: dist.all_reduce(torch.ones(1 + (rank == 1))))
            dist.barrier()
            return x.tolist(), y.item(), error.partition("\n")[2]

        results, _ = self.run_on("aab", body)
        self.assertEqual(results, [results[0]] * 3)
        self.assertEqual(results[0][1], 258)
        self.assertIn("rank 1: all_reduce(float32 [2], sum)", results[0][2])

    def test_a_death_behind_another_hosts_leader_is_named(self):
        def body(rank):
            dist.barrier()
            if rank == 3:
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            return error_of(dist.barrier)

        for error in self.run_on("aabb", body, may_die=[3])[0][:3]:
            self.assertIn("rank 3 died", error)

    def test_a_rank_that_fails_and_lives_on_ends_the_other_hosts_wait(self):
        def body(rank):
            group, error = dist.new_group(), None
            dist.barrier()
            if rank == 0:
                group.abort()
            else:
                error = error_of(lambda: dist.barrier(group))
            dist.barrier()
            return error

        for error in self.run_on("aab", body)[0][1:]:
            self.assertIn("rank 0 called abort()", error)

    def test_without_shared_memory_all_calls_work_after_one_warning(self):
        _, warnings = self.run_on("aa", lambda _: compare_with_gloo([0, 1]), read_only=True)
        for lines in warnings:
            self.assertEqual(len(lines), 1)
            self.assertIn("/dev/shm is full or missing", lines[0])

    def test_a_megabyte_carries_large_tensors_and_many_groups(self):
        def body(rank):
            for group in [dist.new_group() for _ in range(40)]:
                dist.all_reduce(x := torch.arange(400_000) * (rank + 1), group=group)
                assert x.equal(torch.arange(400_000) * 3)

        def with_small_memory():
            take_own_mounts()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "shm", "/dev/shm"], check=True)
            run_job(2, body)

        parent = multiprocessing.get_context("fork").Process(target=with_small_memory)
        parent.start()
        parent.join()
        self.assertEqual(parent.exitcode, 0)


if __name__ == "__main__":
    unittest.main()
