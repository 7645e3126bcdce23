"""A training step under torch.distributed.pipelining, on two ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from .job import PEER_SCHEDULES, PIPELINE_PEER, PRODUCTS, Request
from .memory_peers import cross_entropy, speed_up
from .peer_models import Model, Style
from .tuned_peer import tune
from .worker import Workload


class Stage(nn.Module):
    """Some of the model's blocks, with its embeddings or its head at the pipeline's ends."""

    def __init__(self, model: Model, counts: list[int], index: int) -> None:
        super().__init__()
        self.blocks = model.blocks[sum(counts[:index]) : sum(counts[: index + 1])]
        self.is_first, self.is_last = index == 0, index == len(counts) - 1
        if self.is_first:
            self.tokens, self.positions = model.tokens, model.positions
        if self.is_last:
            self.norm, self.head = model.norm, model.head

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.tokens(x) + self.positions[: x.shape[1]] if self.is_first else x)
        if self.is_last:
            return self.head(self.norm(x))
        # A compiled block returns a view, which the zero-bubble schedules cannot take.
        return x.clone() if x._is_view() else x


class PipelinePeer:
    def __init__(self, name: str, device: torch.device) -> None:
        _, self.schedule, *tuning = name.split(", ")
        self.products = PRODUCTS[tuning[0]] if tuning else None
        self.device = device
        self.loss = cross_entropy
        if self.products:
            tune(self.products)
            self.loss = torch.compile(cross_entropy, fullgraph=True, dynamic=False)
            # A zero-bubble schedule runs each backward graph twice.
            torch._functorch.config.donated_buffer = "ZeroBubble" not in self.schedule

    @staticmethod
    def has_name(name: str) -> bool:
        return name.removeprefix("Tuned ").startswith(PIPELINE_PEER)

    def build(self, request: Request, indices: list[int]) -> tuple[Any, nn.Module, Tensor]:
        """The schedule, this rank's stages, and the tied table."""
        counts = PEER_SCHEDULES[self.schedule]
        model = Model(request, Style(self.device))
        speed_up(model, model.blocks, self.products)
        modules = nn.ModuleList(Stage(model, counts, index) for index in indices).to(self.device)
        stages = [
            pipelining.PipelineStage(module, index, len(counts), self.device)
            for module, index in zip(modules, indices, strict=True)
        ]
        make = getattr(pipelining, f"Schedule{self.schedule}")
        schedule = make(
            stages if len(stages) > 1 else stages[0],
            request["micro_batches"],
            loss_fn=lambda logits, targets: self.loss(logits, targets) / request["micro_batches"],
            scale_grads=False,  # which saves a pass over the gradients
        )
        return schedule, modules, model.tokens.weight

    def step(self, request: Request) -> Workload:
        rank, stages = dist.get_rank(), len(PEER_SCHEDULES[self.schedule])
        is_v = "V" in self.schedule
        indices = [rank, stages - 1 - rank] if is_v else list(range(rank, stages, 2))
        schedule, modules, table = self.build(request, indices)
        parameters = list(modules.parameters())
        counted = [one for one in parameters if rank == 0 or one is not table]
        optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
        shape = [request["batch"], request["length"] + 1]
        ids = torch.randint(
            request["vocabulary"], shape, generator=torch.Generator().manual_seed(5)
        ).to(self.device)
        inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        if is_v and rank == 1:
            table = None  # which frees it

        def call() -> tuple[Tensor, Tensor]:
            losses: list[Tensor] = []
            at_end = {"target": targets, "losses": losses} if stages - 1 in indices else {}
            schedule.step(*[inputs] * (0 in indices), **at_end, return_outputs=False)
            if not is_v:
                dist.all_reduce(table.grad)
            norm = torch.nn.utils.get_total_norm([one.grad for one in counted], foreach=True)
            totals = torch.stack([sum(losses, norm * 0).detach(), norm.square()])
            dist.all_reduce(totals)
            torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, totals[1].sqrt(), foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return totals[0], totals[1].sqrt()

        first_loss, norm = call()
        return call, [first_loss.item(), norm.item(), call()[0].item()]
