"""The suites of the ways to train in less memory: ZeRO and LoRA."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .implementations import Setup, is_installed
from .job import LORA_PEER, PRODUCTS, ZERO_1_PEER, ZERO_3_PEER, Implementation, Request
from .suites import STEP, Suite, Table, run, with_memory
from .timing import Comparison

LORA_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_A_RANK = 2


def at_stage(setup: Setup, stage: int) -> Implementation:
    return setup.ours(f"data: auto, zero: {stage}")


def step_on(setup: Setup) -> dict[str, Request]:
    batch = ROWS_A_RANK * setup.ranks
    return {f"{batch} x 128 tokens": STEP | {"batch": batch}}


def zero(setup: Setup, rounds: int) -> Iterator[Table]:
    requests = step_on(setup)
    for stage, peer in [(1, ZERO_1_PEER), (3, ZERO_3_PEER)]:
        jobs = [at_stage(setup, stage), *setup.python(peer)]
        yield f"a GPT-2 step, ZeRO stage {stage}", with_memory(run(jobs, requests, rounds))
    lower = [replace(at_stage(setup, stage), name=f"stage {stage}") for stage in range(3)]
    yield (
        "a GPT-2 step, ZeRO stage 3 beside our other stages",
        with_memory(run([at_stage(setup, 3), *lower], requests, rounds)),
    )


def zero_ranks(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu":
        print("The suite `zero-ranks` is left out: it starts more ranks than there are devices.\n")
        return
    comparisons = []
    for ranks in (4, 8):
        resized = replace(setup, ranks=ranks)
        crowded = " (more than cores)" * resized.is_oversubscribed
        for stage in (1, 2, 3):  # one job at a time, since each takes up to 14 GB
            (request,) = step_on(resized).values()
            label = f"stage {stage}, {ranks} ranks{crowded}"
            comparisons += run([at_stage(resized, stage)], {label: request}, min(rounds, 2))
    yield f"a GPT-2 step of {ROWS_A_RANK} x 128 tokens a rank", with_memory(comparisons)


def lora_request(folder: Path) -> Request:
    """Makes the adapter that both sides train: of rank 16, on every Linear of the blocks."""
    import peft
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    base = snapshot_download(LORA_MODEL, allow_patterns=["*.json", "model.safetensors"])
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return STEP | {"adapter": str(folder), "vocabulary": model.config.vocab_size}


def lora_peers(setup: Setup) -> list[Implementation]:
    """One process, with the cores of all the ranks."""
    return replace(setup, ranks=1).python(LORA_PEER)


def lora(setup: Setup, rounds: int) -> Iterator[Table]:
    if not is_installed("peft"):
        print("The suite `lora` is left out: PEFT is not installed.\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        requests = {"4 x 128 tokens": lora_request(Path(folder))}
        (comparison,) = run([setup.ours(), *lora_peers(setup)], requests, rounds)
    yield "a LoRA step of SmolLM2-135M", [replace(comparison, shows_total_memory=True)]


def against_tuned(
    setup: Setup, ours: Implementation, peer: str, request: Request, rounds: int
) -> list[Comparison]:
    """One variant at a time, since together they would need over 20 GB."""
    comparisons = []
    for products in PRODUCTS:
        tuned = setup.fastest_python(f"Tuned {peer}, {products}", in_one_process=peer == LORA_PEER)
        comparisons += run([ours, tuned], {f"with {products}": request}, rounds)
    return comparisons


def zero_tuned(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu":
        print("The suite `zero-tuned` is left out: its peers are tuned for the CPU.\n")
        return
    (step,) = step_on(setup).values()
    for stage, peer in [(1, ZERO_1_PEER), (3, ZERO_3_PEER)]:
        yield (
            f"a GPT-2 step, ZeRO stage {stage}, against tuned PyTorch",
            against_tuned(setup, at_stage(setup, stage), peer, step, rounds),
        )


def lora_tuned(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu" or not is_installed("peft"):
        print("The suite `lora-tuned` is left out: it needs the CPU, and PEFT.\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        comparisons = against_tuned(
            setup, setup.ours(), LORA_PEER, lora_request(Path(folder)), rounds
        )
    yield "a LoRA step of SmolLM2-135M, against tuned PyTorch", comparisons


MEMORY_SUITES: dict[str, Suite] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (zero, zero_tuned, zero_ranks, lora, lora_tuned)
}
