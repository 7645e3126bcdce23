"""A training step under PyTorch's ZeroRedundancyOptimizer or FSDP2, or with PEFT's LoRA."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from .job import LORA_PEER, PRODUCTS, ZERO_1_PEER, ZERO_3_PEER, Request
from .peer_models import Model, Style
from .tuned_peer import onednn_linear, tune
from .worker import Workload


class OneDnnLayer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self.weight, self.bias)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def speed_up(model: nn.Module, blocks: Any, products: str | None) -> None:
    """Tunes the model in place, unless `products` is None."""
    for name, module in model.named_modules():
        # An adapter's own products are too small to gain.
        if products == "operator" and type(module) is nn.Linear and "lora_" not in name:
            module.__class__ = OneDnnLayer
    for block in blocks if products else []:
        block.compile(dynamic=False)


class MemoryPeer:
    """`name` is a stock peer's, or a tuned one's, such as "Tuned FSDP2, MKL"."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.kind, _, products = name.removeprefix("Tuned ").partition(", ")
        self.products = PRODUCTS.get(products)
        self.device = device
        self.loss = cross_entropy
        if self.kind == LORA_PEER:  # now, so that their code counts as idle memory
            for name in ("peft", "transformers.models.llama.modeling_llama"):
                importlib.import_module(name)
        if self.products:
            tune(self.products)
            self.loss = torch.compile(cross_entropy, fullgraph=True, dynamic=False)

    @staticmethod
    def has_name(name: str) -> bool:
        return name.removeprefix("Tuned ").startswith((ZERO_1_PEER, ZERO_3_PEER, LORA_PEER))

    def with_zero_optimizer(self, request: Request) -> tuple[Any, nn.Module, Any]:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        style = Style(self.device)
        model = Model(request, style).to(self.device)
        speed_up(model, model.blocks, self.products)
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.AdamW,
            parameters_as_bucket_view=True,
            lr=1e-4,
            fused=True,
        )
        return style.wrap(model), model, optimizer

    def with_fsdp(self, request: Request) -> tuple[Any, nn.Module, Any]:
        from torch.distributed.fsdp import fully_shard

        model = Model(request, Style(self.device)).to(self.device)
        speed_up(model, model.blocks, self.products)
        mesh = dist.init_device_mesh(self.device.type, (dist.get_world_size(),))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        return model, model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def with_peft(self, request: Request) -> tuple[Any, nn.Module, Any]:
        import peft

        model = peft.AutoPeftModelForCausalLM.from_pretrained(
            request["adapter"], is_trainable=True, dtype=torch.float32
        )
        model.to(self.device).train()
        speed_up(model, model.base_model.model.model.layers, self.products)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
        return lambda ids: model(ids, use_cache=False).logits, model, optimizer

    def step(self, request: Request) -> Workload:
        build = {
            ZERO_1_PEER: self.with_zero_optimizer,
            ZERO_3_PEER: self.with_fsdp,
            LORA_PEER: self.with_peft,
        }
        forward, model, optimizer = build[self.kind](request)
        shape = [request["batch"], request["length"] + 1]
        ids = torch.randint(
            request["vocabulary"], shape, generator=torch.Generator().manual_seed(5)
        )
        ids = ids.chunk(dist.get_world_size())[dist.get_rank()].to(self.device)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def call() -> tuple[Tensor, Tensor]:
            loss = self.loss(forward(ids[:, :-1]), ids[:, 1:])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            model.zero_grad()
            return loss.detach(), norm

        def mean(loss: Tensor) -> float:
            dist.all_reduce(loss)
            return float(loss / dist.get_world_size())

        first_loss, norm = call()
        norm = norm.full_tensor() if self.kind == ZERO_3_PEER else norm
        return call, [mean(first_loss), norm.item(), mean(call()[0])]
