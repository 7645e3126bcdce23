"""Registers the backend, and makes one for each process group."""

import math
import signal
from typing import Any

import torch
import torch.distributed as dist

from ._library import load_library

NAME = "shardwise"


def register() -> None:
    """Makes the name "shardwise" known to torch.distributed. Later calls do nothing."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, make_backend, extended_api=True, devices=["cpu"])


def make_backend(group: Any, options: object) -> Any:
    """`group` is torch's description of the new group, and `options` the user's `pg_options`."""
    if options is not None:
        raise ValueError(f"the backend '{NAME}' takes no pg_options, but got {options!r}")
    load_library()
    # A program with a handler of its own may want to finish its step first.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        torch.ops.shardwise.watch_interrupts()
    # An operator can take a process group, but cannot return a backend.
    holder = dist.ProcessGroup(group.store, group.group_rank, group.group_size)
    timeout_ms = math.ceil(group.timeout.total_seconds() * 1000)
    torch.ops.shardwise.attach_backend(holder.boxed(), timeout_ms, group.global_ranks_in_group)
    return holder._get_backend(torch.device("cpu"))
