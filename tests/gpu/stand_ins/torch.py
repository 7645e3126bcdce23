"""What scripts/gpu_check/probe.py asks PyTorch, on a machine with $CARDS cards."""

import os
from types import SimpleNamespace

__version__ = "2.99"
cuda = SimpleNamespace(
    device_count=lambda: int(os.environ["CARDS"]),
    get_device_name=lambda index: "Paper Card",
    nccl=SimpleNamespace(version=lambda: (2, 98, 7)),
)
distributed = SimpleNamespace(is_nccl_available=lambda: True)
utils = SimpleNamespace(cmake_prefix_path="torch")
