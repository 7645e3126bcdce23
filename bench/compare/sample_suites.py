"""The suites that split one sample: its context, its tiles, or its tokens among experts."""

from collections.abc import Iterator
from dataclasses import replace

from .implementations import Setup
from .job import Implementation, Request
from .suites import Suite, Table, run, with_memory
from .timing import Comparison

ATTENTION = {"work": "sample", "sample": "attention", "heads": 12, "length": 8192}
RESNET = {"work": "sample", "sample": "resnet", "size": 1024}
EXPERTS = {"work": "sample", "sample": "experts", "experts": 8, "top": 2, "length": 2048}
EXPERTS |= {"width": 1024, "hidden": 3584}  # a quarter of Mixtral's


def ours_and_one_rank(setup: Setup) -> list[Implementation]:
    return [setup.ours("axes: {sample: auto}"), setup.ours_alone()]


def stock_process(setup: Setup) -> list[Implementation]:
    """One process with the cores of all the ranks."""
    return replace(setup, ranks=1).python("Stock PyTorch")


def each_in_new_jobs(
    implementations: list[Implementation], requests: dict[str, Request], rounds: int
) -> list[Comparison]:
    """So that the peak memory is each size's own."""
    comparisons: list[Comparison] = []
    for label, request in requests.items():
        comparisons += run(implementations, {label: request}, rounds)
    return with_memory(comparisons)


def context(setup: Setup, rounds: int) -> Iterator[Table]:
    peers = stock_process(setup)
    if setup.device == "cpu":
        peers += setup.python("PyTorch ring attention")
    requests = {"12 heads, 8,192 tokens": ATTENTION}
    yield "causal attention", each_in_new_jobs(ours_and_one_rank(setup) + peers, requests, rounds)
    request = {"work": "sample", "sample": "blocks", "blocks": 4, "length": 8192}
    yield (
        "4 GPT-2 blocks, context parallel",
        each_in_new_jobs(ours_and_one_rank(setup), {"8,192 tokens": request}, min(rounds, 3)),
    )


def tiles(setup: Setup, rounds: int) -> Iterator[Table]:
    ours = ours_and_one_rank(setup)
    requests = {"one image of 1024 x 1024": RESNET}
    yield "ResNet-18", each_in_new_jobs(ours + stock_process(setup), requests, rounds)
    # DTensor refuses a stride with padding, so it cannot run a ResNet.
    request = {"work": "sample", "sample": "convolution", "channels": 64, "size": 512}
    peers = stock_process(setup) + setup.python("DTensor")
    yield (
        "a convolution of 3 x 3",
        each_in_new_jobs(ours + peers, {"64 channels of 512 x 512": request}, rounds),
    )


def experts(setup: Setup, rounds: int) -> Iterator[Table]:
    implementations = ours_and_one_rank(setup) + stock_process(setup)
    yield "8 experts, top 2", each_in_new_jobs(implementations, {"2,048 tokens": EXPERTS}, rounds)


def sample_growth(setup: Setup, rounds: int) -> Iterator[Table]:
    one_head = ATTENTION | {"heads": 1}
    requests = {
        "attention, 1 head, 8,192 tokens": one_head,
        "ten times the tokens": one_head | {"length": 81920},
        "ResNet-18, 1024 x 1024": RESNET,
        "ten times the pixels": RESNET | {"size": 3238},
        "8 experts, 2,048 tokens": EXPERTS,
        "ten times their tokens": EXPERTS | {"length": 20480},
    }
    yield (
        "growth with the sample",
        each_in_new_jobs(ours_and_one_rank(setup), requests, min(rounds, 3)),
    )


SAMPLE_SUITES: dict[str, Suite] = {
    suite.__name__.replace("_", "-"): suite for suite in (context, tiles, experts, sample_growth)
}
