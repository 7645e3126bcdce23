"""GPT-2 as fast as a PyTorch user can make it: split by hand, and under torch.compile.

It uses PyTorch's functional collectives, which the compiler can trace, and plain local tensors,
which cost less than DTensors.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._inductor import config as inductor
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.distributed import _functional_collectives as collectives
from torch.nn import functional

from .peer_models import Model, Style


def all_reduce(x: Tensor, operation: str = "sum") -> Tensor:
    if dist.get_world_size() == 1:
        return x
    return collectives.wait_tensor(collectives.all_reduce(x, operation, dist.group.WORLD))


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient)


class SumValue(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return all_reduce(x)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


# As an operator of its own, so that the compiler does not copy a transposed weight.
@torch.library.custom_op("bench::onednn_product", mutates_args=())  # type: ignore[untyped-decorator]
def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


onednn_product.register_fake(lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], len(weight)))


class OneDnnLinear(torch.autograd.Function):
    """A Linear whose three products call oneDNN's operator."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.has_bias = bias is not None
        return onednn_product(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            onednn_product(gradient, weight.t()),
            None if x is None else onednn_product(rows.t(), x.flatten(0, -2).t()),
            rows.sum(0) if context.has_bias else None,
        )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return OneDnnLinear.apply(x, weight, bias)


def shard(whole: Tensor, dim: int | None) -> nn.Parameter:
    part = whole if dim is None else whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]
    parameter = nn.Parameter(part.clone(memory_format=torch.contiguous_format))
    parameter.is_split = dim is not None
    return parameter


class SplitLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, is_column: bool, onednn: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.is_column = weight, bias, is_column
        self.linear = onednn_linear if onednn else functional.linear
        self.is_whole = dist.get_world_size() == 1

    def forward(self, x: Tensor) -> Tensor:
        if self.is_whole:
            return self.linear(x, self.weight, self.bias)
        if self.is_column:
            return self.linear(SumGradient.apply(x), self.weight, self.bias)
        return SumValue.apply(self.linear(x, self.weight, None)) + self.bias


class SplitEmbedding(nn.Module):
    def __init__(self, weight: Tensor, first: int) -> None:
        super().__init__()
        self.weight, self.first = weight, first

    def forward(self, ids: Tensor) -> Tensor:
        local = (ids - self.first).clamp(0, len(self.weight) - 1)
        is_here = (local == ids - self.first).unsqueeze(-1)
        return SumValue.apply(functional.embedding(local, self.weight) * is_here)


def split_loss(logits: Tensor, targets: Tensor, first: int) -> Tensor:
    shifted = logits - all_reduce(logits.detach().amax(-1, keepdim=True), "max")
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[..., None] - first
    sums = SumValue.apply(torch.stack([shifted.exp().sum(-1), (shifted * is_target).sum(-1)]))
    return (sums[0].log() - sums[1]).mean()


def tune(products: str) -> None:
    """The settings of the whole process. `products` is one of `PRODUCTS`' values."""
    # Without AMX this only changes the library. With AMX it would also round to bfloat16.
    if products == "switch" and not torch.cpu._is_amx_tile_supported():
        torch.set_float32_matmul_precision("medium")
    inductor.cpp.use_decompose_tanh = True
    if not pick_vec_isa():
        raise RuntimeError("torch.compile cannot build vector code, so this peer would be slow")


class Tuned(Style):
    def __init__(self, device: torch.device, products: str) -> None:
        super().__init__(device)
        self.tensor_parallel_size = dist.get_world_size()
        self.onednn = products == "operator"
        tune(products)
        self.first_token = 0
        self.split_loss = torch.compile(split_loss, fullgraph=True, dynamic=False)

    def linear(self, weight: Tensor, bias: Tensor, is_column: bool) -> nn.Module:
        parts = shard(weight, 0 if is_column else 1), shard(bias, 0 if is_column else None)
        return SplitLinear(*parts, is_column, self.onednn)

    def embedding_and_head(self, table: Tensor) -> tuple[nn.Module, nn.Module]:
        weight = shard(table, 0)
        self.first_token = len(table.chunk(self.tensor_parallel_size)[0]) * dist.get_rank()
        return SplitEmbedding(weight, self.first_token), SplitLinear(
            weight, None, True, self.onednn
        )

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.split_loss(logits, targets, self.first_token)

    def wrap(self, model: Model) -> nn.Module:
        # The blocks share one compiled graph, which takes far less time than the whole model's.
        for part in (model.tokens, *model.blocks, model.norm):
            part.compile(fullgraph=True, dynamic=False)
        return model

    def is_split(self, parameter: Tensor) -> bool:
        return getattr(parameter, "is_split", False)
