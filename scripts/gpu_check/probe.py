"""Prints what PyTorch knows of this machine. As a program of its own, it keeps no GPU open."""

import json

import torch

cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
has_nccl = bool(cards) and torch.distributed.is_nccl_available()
facts = {
    "cards": cards,
    "pytorch": str(torch.__version__),
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none",
    "torch_cmake": torch.utils.cmake_prefix_path,
}
print(json.dumps(facts))
