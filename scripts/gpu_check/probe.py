"""Prints what PyTorch knows of this machine. As a program of its own, it keeps no GPU open."""

import json
from pathlib import Path

import torch

cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
has_nccl = bool(cards) and torch.distributed.is_nccl_available()
facts = {
    "cards": cards,
    "pytorch": str(torch.__version__),
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none",
    "torch_cmake": torch.utils.cmake_prefix_path,
    # Conda's PyTorch has only links to them, and LibTorch finds MKL only from their real folder.
    "torch_libraries": str((Path(torch.__file__).parent / "lib/libtorch_cpu.so").resolve().parent),
}
print(json.dumps(facts))
