"""The Python peers' side of the comparison: peer_worker NAME DEVICE SOCKET."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .job import TUNED_PEERS, Request
from .memory_peers import MemoryPeer
from .peer_models import DTensorStyle, Megatron, Model, Style, seeded_normal
from .pipeline_peer import PipelinePeer
from .sample_peers import split_sample
from .tuned_peer import Tuned
from .worker import Worker, Workload


def collective(request: Request, device: torch.device) -> Workload:
    work, ranks = request["work"], dist.get_world_size()
    whole = request["rows"] * 1024
    length = whole // ranks if work == "all_gather" else whole
    x = (torch.arange(length) % 1021 * (dist.get_rank() + 1)).to(device, torch.float)
    out = (
        x
        if work == "all_reduce"
        else x.new_empty(whole if work == "all_gather" else whole // ranks)
    )
    call: Callable[[], Any] = {
        "all_reduce": lambda: dist.all_reduce(x),
        "all_gather": lambda: dist.all_gather_into_tensor(out, x),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(out, x),
    }[work]
    call()
    check = out.cpu().double().dot((torch.arange(len(out)) % 13).double()).item()
    x.zero_()
    return call, [check]


def blocks(request: Request, style: Style, device: torch.device) -> Workload:
    model = Model(request, style).to(device)
    trains = request["work"] == "blocks"
    x = seeded_normal([request["batch"], request["length"], request["width"]], 3).to(device)
    upstream = seeded_normal(x.shape, 4).to(device)
    leaves = [*model.parameters(), x.requires_grad_(trains)]

    def call() -> torch.Tensor:
        if not trains:
            with style.without_gradients():
                return model.blocks(x)
        for leaf in leaves:
            leaf.grad = None
        y = model.blocks(x)
        y.backward(upstream)
        return y.detach()

    y = call()
    return call, [
        (y * upstream).sum().item(),
        y.norm().item(),
        x.grad.norm().item() if trains else 0,
    ]


def step(request: Request, style: Style, device: torch.device) -> Workload:
    model = Model(request, style).to(device)
    generator = torch.Generator().manual_seed(5)
    ids = torch.randint(
        request["vocabulary"], [request["batch"], request["length"] + 1], generator=generator
    )
    ids = style.local_batch(ids).to(device)
    wrapped = style.wrap(model)
    split = [p for p in model.parameters() if style.is_split(p)]
    whole = [p for p in model.parameters() if not style.is_split(p)]
    # The optimizer steps the local tensors, which avoids DTensor's dispatch overhead.
    stepped = [style.local(p.detach()) for p in split + whole]
    optimizer = torch.optim.AdamW(stepped, lr=1e-4, fused=True)

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        with style.loss_context():
            loss = style.loss(wrapped(ids[:, :-1]), ids[:, 1:])
            loss.backward()
        # Megatron-Core's own clipping needs a GPU, so this is the same algorithm for any device.
        shards, replicas = ([style.local(p.grad) for p in kind] for kind in (split, whole))
        square = torch.nn.utils.get_total_norm(replicas, foreach=True).square()
        if shards:
            part = torch.nn.utils.get_total_norm(shards, foreach=True).square()
            dist.all_reduce(part)
            square += part
        if (scale := 1 / (square.sqrt() + 1e-6)) < 1:
            torch._foreach_mul_(shards + replicas, scale)
        for tensor, gradient in zip(stepped, shards + replicas, strict=True):
            tensor.grad = gradient
        optimizer.step()
        for tensor in stepped + split + whole:
            tensor.grad = None
        return style.local(loss.detach()), square.sqrt()

    def mean(loss: torch.Tensor) -> float:
        dist.all_reduce(loss)
        return float(loss / dist.get_world_size())

    first_loss, norm = call()
    return call, [mean(first_loss), norm.item(), mean(call()[0])]


def style_of(name: str, device: torch.device) -> Style:
    if name in TUNED_PEERS:
        return Tuned(device, products=TUNED_PEERS[name])
    return {"Megatron-Core": Megatron, "DTensor": DTensorStyle}.get(name, Style)(device)


class PeerWorker(Worker):
    def __init__(self, name: str, device: torch.device) -> None:
        self.style, self.device = style_of(name, device), device
        self.own_step: Callable[[Request], Workload] | None = None
        for kind in (MemoryPeer, PipelinePeer):
            if kind.has_name(name):
                self.own_step = kind(name, device).step
        self.on_gpu = device.type == "cuda"

    def prepare(self, request: Request) -> Workload:
        if "rows" in request:
            workload = collective(request, self.device)
        elif "sample" in request:
            workload = split_sample(request, self.device)
        elif self.own_step:
            workload = self.own_step(request)
        else:
            make = step if request["work"] == "step" else blocks
            workload = make(request, self.style, self.device)
        gc.collect()
        gc.freeze()
        Path("/proc/self/clear_refs").write_text("5")
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return workload

    def peak_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated()) if self.on_gpu else super().peak_bytes()

    def time(self, call: Callable[[], Any], count: int) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        dist.barrier()
        return super().time(call, count)

    def wait_for_calls(self) -> None:
        # On the CPU the calls have ended, and a barrier on Gloo would only add its time.
        if self.on_gpu:
            torch.cuda.synchronize()
            dist.barrier()


def main(name: str, device_type: str, path: str) -> None:
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(os.environ.get("BENCH_BACKEND", "nccl" if on_gpu else "gloo"))
    PeerWorker(name, device).serve(path, dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
