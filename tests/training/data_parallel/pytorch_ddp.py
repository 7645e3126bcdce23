"""Repeats the scenario train_for_pytorch with PyTorch's own DistributedDataParallel and AdamW."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
record = torch.load(f"{sys.argv[1]}{dist.get_rank()}", weights_only=False)
model = nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.LayerNorm(17), nn.Linear(17, 2)).double()
model.load_state_dict({name: record[f"first {name}"] for name in model.state_dict()})
wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

differences = []
for step, (x, y) in enumerate(zip(record["x"], record["y"], strict=True)):
    optimizer.zero_grad()
    nn.functional.mse_loss(wrapped(x), y).backward()
    differences.append(model[0].weight.grad - record[f"gradient {step}"])
    optimizer.step()
differences += [value - record[f"last {name}"] for name, value in model.state_dict().items()]
print("difference", torch.cat([each.flatten() for each in differences]).abs().max().item())
dist.barrier()
dist.destroy_process_group()
