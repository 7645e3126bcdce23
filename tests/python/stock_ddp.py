"""A stock DistributedDataParallel script for torchrun. It compares its gradients with Gloo's."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwise  # noqa: F401


def gradients(group):
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(300, 200), process_group=group)
    model(torch.randn(8, 300)).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


dist.init_process_group("shardwise")
torch.testing.assert_close(gradients(None), gradients(dist.new_group(backend="gloo")))
sys.stdout.write(f"rank {dist.get_rank()} has Gloo's gradients on {dist.get_backend()}\n")
# The script ends with a call that it does not wait for, and without destroying its groups.
dist.all_reduce(torch.ones(1_000_000), async_op=True)
