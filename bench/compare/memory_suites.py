"""The suites of the ways to train in less memory: ZeRO and LoRA."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .implementations import Setup, is_installed
from .job import LORA_PEER, PRODUCTS, ZERO_1_PEER, ZERO_3_PEER, Implementation, Request
from .suites import STEP, Suite, Table, run, with_memory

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


def zero_and_lora_tuned(setup: Setup, rounds: int) -> Iterator[Table]:
    if setup.device != "cpu" or not is_installed("peft"):
        print("The suite `zero-and-lora-tuned` is left out: it needs the CPU, and PEFT.\n")
        return
    (step,) = step_on(setup).values()
    with tempfile.TemporaryDirectory() as folder:
        for title, ours, peer, request in [
            ("a GPT-2 step, ZeRO stage 1", at_stage(setup, 1), ZERO_1_PEER, step),
            ("a GPT-2 step, ZeRO stage 3", at_stage(setup, 3), ZERO_3_PEER, step),
            ("a LoRA step of SmolLM2-135M", setup.ours(), LORA_PEER, lora_request(Path(folder))),
        ]:
            comparisons = []
            for products in PRODUCTS:  # one at a time, since together they would need over 20 GB
                tuned = setup.fastest_python(f"Tuned {peer}, {products}", peer == LORA_PEER)
                comparisons += run([ours, tuned], {f"with {products}": request}, rounds)
            yield f"{title}, against tuned PyTorch", comparisons


MEMORY_SUITES: dict[str, Suite] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (zero, zero_ranks, lora, zero_and_lora_tuned)
}
