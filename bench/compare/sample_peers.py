"""The peers of the suites that split one sample. bench/sample_workloads.cpp has our side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor._tp_conv import tp_convolution, tp_convolution_backward
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.nn import functional

from .job import Request
from .peer_models import seeded_normal
from .stock_resnet import ResNet18
from .worker import Workload


def forward_and_backward(
    forward: Callable[[], Tensor], upstream: Tensor, leaves: Sequence[Tensor]
) -> Workload:
    def call() -> Tensor:
        for leaf in leaves:
            leaf.grad = None
        y = forward()
        torch.autograd.backward(y, upstream)
        return y.detach()

    output = call()
    return call, [norm_over_ranks(output), norm_over_ranks(leaves[0].grad)]


def norm_over_ranks(part: Tensor | None) -> float:
    assert part is not None
    square = part.square().sum(dtype=torch.double)
    dist.all_reduce(square)
    return math.sqrt(square)


def fill(model: nn.Module, device: torch.device) -> None:
    weights = [weight.detach() for weight in model.parameters() if weight.dim() > 1]
    for seed, weight in enumerate(weights, start=10):
        weight.copy_(seeded_normal(weight.shape, seed) / math.sqrt(weight[0].numel()))
    model.to(device, memory_format=torch.channels_last)


def attention(request: Request, device: torch.device) -> Workload:
    """On several ranks, this is PyTorch's ring attention, with its balanced stripes.

    Its public `context_parallel` knows only CUDA's kernels, so its inner functions get the CPU's.
    """
    ranks, rank = dist.get_world_size(), dist.get_rank()
    shape = [1, request["heads"], request["length"], 64]
    pieces = (seeded_normal(shape, seed).chunk(2 * ranks, 2) for seed in (1, 2, 3, 4))
    q, k, v, upstream = (torch.cat([x[rank], x[-1 - rank]], 2).to(device) for x in pieces)
    if ranks == 1:
        return forward_and_backward(
            lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            upstream,
            [x.requires_grad_() for x in (q, k, v)],
        )
    world, aten = dist.group.WORLD, torch.ops.aten
    assert world is not None

    def call() -> tuple[Tensor, Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        out, total = ring._templated_ring_attention(world, 2, kernel, q, k, v, is_causal=True)[:2]
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = ring._templated_ring_attention_backward(
            world, 2, kernel, upstream, "grad_out", q, k, v, out, total, True, dropout_p=0.0
        )
        return out, gradients[0]

    return call, [norm_over_ranks(x) for x in call()]


def resnet(request: Request, device: torch.device) -> Workload:
    model = ResNet18()
    fill(model, device)
    model.fc.bias.detach().zero_()
    image = seeded_normal([1, 3, request["size"], request["size"]], 1)
    image = image.to(device, memory_format=torch.channels_last)
    upstream = seeded_normal([1, 1000], 2).to(device)
    return forward_and_backward(lambda: model(image), upstream, list(model.parameters()))


def convolution(request: Request, device: torch.device) -> Workload:
    """On several ranks, this is DTensor's halo exchange, which splits only the last dimension.

    The layer itself fails on such a DTensor, so this calls the inner functions.
    """
    channels, ranks = request["channels"], dist.get_world_size()
    layer = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    fill(layer, device)
    shape = [1, channels, request["size"], request["size"]]
    parts = (seeded_normal(shape, seed).chunk(ranks, 3)[dist.get_rank()] for seed in (1, 2))
    x, upstream = (part.to(device).contiguous(memory_format=torch.channels_last) for part in parts)
    if ranks == 1:
        return forward_and_backward(lambda: layer(x), upstream, [layer.weight, x.requires_grad_()])
    weight, aten, dims = layer.weight.detach(), torch.ops.aten, [-1, -1, -1, 0]
    options = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)

    def call() -> tuple[Tensor, Tensor]:
        out: Any = tp_convolution(aten.convolution.default, (x, weight, None, *options), {}, dims)
        arguments = (upstream, x, weight, None, *options, [True, True, False])
        found: Any = tp_convolution_backward(aten.convolution_backward.default, arguments, {}, dims)
        dist.all_reduce(found[1].permute(0, 2, 3, 1))
        return out, found[1]

    out, gradient = call()
    return call, [norm_over_ranks(out), float(gradient.norm())]


def experts(request: Request, device: torch.device) -> Workload:
    """The tokens are sorted once, and each expert has weights of its own."""
    count, top, width, hidden = (request[key] for key in ("experts", "top", "width", "hidden"))

    def weight(rows: int, columns: int, seed: int) -> Tensor:
        values = seeded_normal([rows, columns], seed) / math.sqrt(columns)
        return values.to(device).requires_grad_()

    router = weight(count, width, 3)
    ups = [weight(2 * hidden, width, 10 + 2 * i) for i in range(count)]
    downs = [weight(width, hidden, 11 + 2 * i) for i in range(count)]
    x, upstream = (seeded_normal([request["length"], width], seed).to(device) for seed in (1, 2))

    def forward() -> Tensor:
        weights, choices = functional.linear(x, router).softmax(1).topk(top)
        order = choices.flatten().argsort()
        counts = choices.flatten().bincount(minlength=count).tolist()
        outputs = []
        for rows, up, down in zip(
            functional.embedding(order // top, x).split_with_sizes(counts), ups, downs, strict=True
        ):
            gate, values = functional.linear(rows, up).chunk(2, 1)
            outputs.append(functional.linear(functional.silu(gate) * values, down))
        by_token = functional.embedding(order.argsort().view(-1, top), torch.cat(outputs))
        return (by_token * (weights / weights.sum(1, keepdim=True)).unsqueeze(2)).sum(1)

    return forward_and_backward(forward, upstream, [x.requires_grad_(), router, *ups, *downs])


def split_sample(request: Request, device: torch.device) -> Workload:
    works = {work.__name__: work for work in (attention, resnet, convolution, experts)}
    return works[request["sample"]](request, device)
