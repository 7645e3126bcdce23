"""The peers' side of generation.py: generation_worker NAME SOCKET."""

import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy

from .job import Request
from .worker import Worker, Workload


class Peer(Protocol):
    def load(self, request: Request) -> None: ...

    def next_token(self, kept: int, ids: list[int]) -> int:
        """Cuts the cache to `kept` tokens, appends `ids`, and returns the likeliest next one."""

    def logits(self, ids: list[int]) -> Any:
        """For each position of a new sequence."""


class LlamaCpp:
    def __init__(self, flash_attention: bool) -> None:
        import llama_cpp

        self.library = llama_cpp
        threads = len(os.sched_getaffinity(0))
        self.settings = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
        self.settings |= {"flash_attn": flash_attention}

    def load(self, request: Request) -> None:
        self.path = request["gguf"]
        self.model = self.library.Llama(self.path, n_ctx=request["context"], **self.settings)

    def next_token(self, kept: int, ids: list[int]) -> int:
        self.model.n_tokens = kept
        self.model.eval(ids)
        last = self.library.llama_get_logits_ith(self.model.ctx, -1)
        return int(numpy.ctypeslib.as_array(last, [self.model.n_vocab()]).argmax())

    def logits(self, ids: list[int]) -> Any:
        model = self.library.Llama(self.path, n_ctx=len(ids), logits_all=True, **self.settings)
        model.eval(ids)
        return model.scores[: len(ids)]


class Transformers:
    def __init__(self) -> None:
        import torch
        import transformers

        self.torch, self.library = torch, transformers
        torch.set_grad_enabled(False)

    def load(self, request: Request) -> None:
        self.model = self.library.AutoModelForCausalLM.from_pretrained(
            request["folder"], dtype=request["weights"]
        )
        self.cache = self.library.DynamicCache()

    def next_token(self, kept: int, ids: list[int]) -> int:
        with self.torch.inference_mode():
            self.cache.crop(kept)
            if kept == 0:
                self.cache = self.library.DynamicCache()
            out = self.model(self.torch.tensor([ids]), past_key_values=self.cache, logits_to_keep=1)
            return int(out.logits[0, -1].argmax())

    def logits(self, ids: list[int]) -> Any:
        return self.model(self.torch.tensor([ids])).logits[0].float().numpy()


def mean_loss(peer: Peer, windows: list[list[int]]) -> float:
    losses = []
    for ids in windows:
        logits = peer.logits(ids[:-1])
        logits = logits - logits.max(1, keepdims=True)
        losses.append(numpy.log(numpy.exp(logits).sum(1)) - logits[range(len(logits)), ids[1:]])
    return float(numpy.mean(losses))


def generation(peer: Peer, request: Request) -> Callable[[], None]:
    (prompt,) = request["prompts"]
    kept = len(prompt) - 1 if request["work"] == "tokens" else 0
    peer.next_token(0, prompt)

    def call() -> None:
        token = peer.next_token(kept, prompt[kept:])
        for length in range(len(prompt), len(prompt) + request["new_tokens"] - 1):
            token = peer.next_token(length, [token])

    return call


class GenerationWorker(Worker):
    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    def prepare(self, request: Request) -> Workload:
        if request["work"] == "load":
            self.peer.load(request)
            return lambda: None, []
        if request["work"] == "loss":
            return lambda: None, [mean_loss(self.peer, request["windows"])]
        return generation(self.peer, request), []


def main(name: str, path: str) -> None:
    peer: Peer = Transformers() if name == "transformers" else LlamaCpp(name == "flash")
    GenerationWorker(peer).serve(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
