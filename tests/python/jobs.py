"""Runs a function on several ranks. They are forked, so torch is imported only once."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise  # noqa: F401

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


def run_job(size, body, before=None, seconds=120, may_die=()):
    """Each rank's result of `body(rank)`. `before(rank)` runs before the group is made.

    The timeout is long, so that only noticing a failure ends a wait in time.
    """

    def main(rank, folder):
        try:
            if before:
                before(rank)
            timeout = timedelta(seconds=10 * seconds)
            dist.init_process_group(
                "shardwise", f"file://{folder}/store", timeout, world_size=size, rank=rank
            )
            outcome = body(rank), None
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            outcome = None, traceback.format_exc()
        Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(seconds)
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [
            pickle.loads(one.read_bytes()) if one.exists() else (None, None) for one in files
        ]
    errors = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    assert all(code == 0 or rank in may_die for rank, code in enumerate(codes)), codes
    return [result for result, _ in outcomes]


def error_of(call, kind=RuntimeError):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError("nothing was raised")


def normal(shape, seed, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
