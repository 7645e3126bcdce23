"""Loads the compiled library, which works only with the torch that it was built for."""

import atexit
import functools
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).parent


def check_torch_version() -> None:
    built_for = (FOLDER / "torch_version.txt").read_text(encoding="utf-8").strip()
    # What follows a "+", such as "cpu", names a build of the same release.
    if built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise RuntimeError(
            f"shardwise was built for torch {built_for}, but this is torch {torch.__version__}; "
            "build it again with `pip install --no-build-isolation --no-cache-dir "
            "--force-reinstall --no-deps SOURCE`, where SOURCE is its git URL or folder"
        )


def is_handling_exception() -> bool:
    """True in an `except` block, or in a `finally` block that an error has led to."""
    error = sys.exc_info()[1]
    return error is not None and not isinstance(error, SystemExit)


def finish_calls() -> None:
    """Background threads need Python to free their tensors, so they must end before it does."""
    torch.ops.shardwise.finish_calls(hasattr(sys, "last_value"))  # an uncaught exception sets it


@functools.cache
def load_library() -> object:
    """The operators that are written in Python stay registered while the result lives."""
    check_torch_version()
    torch.ops.load_library(FOLDER / "libshardwise_backend.so")
    operators = torch.library.Library("shardwise", "IMPL")
    operators.impl("run_signal_handlers", lambda: None, "CompositeExplicitAutograd")
    operators.impl("is_handling_exception", is_handling_exception, "CompositeExplicitAutograd")
    atexit.register(finish_calls)
    return operators
