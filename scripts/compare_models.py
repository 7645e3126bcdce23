"""Compares published models with transformers in float32, and fails on a miss."""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from check_finetuning import MEMORY_RUNS, check_lora_run, check_memory_estimates
from check_resnet import check_resnet
from lm.folder import model_folder, read_text
from lm.job import DEFAULT_LAYOUT, run_tasks
from lm.tokenizer import load_tokenizer
from resnet import MODEL as RESNET

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", RESNET]
TOLERANCE = 1e-3
NEW_TOKENS = 32
STEPS = 5
LEARNING_RATE = 1e-4
WINDOW = 23  # no rank count but 1 divides it
BATCH = 2
MEMORY_LIMITS = {"parameters": 0.28, "loading": 0.5, "loading at zero 3": 0.5, "activations": 0.30}

STAGES_LAYOUT = DEFAULT_LAYOUT.with_name("pipeline2.yaml")
CONTEXT_LAYOUT = DEFAULT_LAYOUT.with_name("context_all.yaml")
GUIDE = Path(__file__).resolve().parent.parent / "docs/guide.md"
QUESTIONS = ["What is a lighthouse?", "Who works in one?"]
PROMPT = "The lighthouse keeper climbed the stairs, and"
TEXT = """A river does not hurry, yet it reaches the sea. In spring it carries the snow of the high
valleys past the mills and under seven bridges, and the farmers open their gates to let it into the
fields. In summer it is so low that children walk across on the stones. The ferryman then mends his
boat, counts his 42 ropes, and tells anyone who will listen about the great flood of his youth."""


@dataclass
class Answers:
    logits: torch.Tensor
    tokens: list[int]
    score: float
    losses: list[float]


def reference(folder: Path, ids: dict[str, list[int]]) -> Answers:
    # In eval mode throughout: the comparison is without dropout.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    text = torch.tensor(ids["text"])

    def loss_of(rows: torch.Tensor, reduction: str) -> torch.Tensor:
        logits = model(rows[:, :-1]).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten(), reduction=reduction)

    with torch.no_grad():
        logits = model(text[None, :WINDOW]).logits[0]
        starts = range(0, len(text) - 1, WINDOW)
        score = sum(loss_of(text[None, at : at + WINDOW + 1], "sum").item() for at in starts)
        tokens = list(ids["prompt"])
        for _ in range(NEW_TOKENS):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))

    windows = text.unfold(0, WINDOW + 1, WINDOW)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    losses = []
    for step in range(STEPS):
        loss = loss_of(windows[(torch.arange(BATCH) + step * BATCH) % len(windows)], "mean")
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Answers(logits, tokens[-NEW_TOKENS:], score / (len(text) - 1), losses)


def ours(
    folder: Path, ids: dict[str, list[int]], ranks: int, layout: Path, flags: list[str]
) -> Answers:
    with tempfile.TemporaryDirectory() as scratch:
        logits = Path(scratch, "logits.pt")
        options = [*flags, f"--logits={logits}", f"--new-tokens={NEW_TOKENS}", f"--steps={STEPS}"]
        options += [f"--window={WINDOW}", f"--batch={BATCH}", f"--learning-rate={LEARNING_RATE}"]
        tasks = ["generate", "score", "finetune"]
        tokens, score, losses = run_tasks(folder, tasks, ids, ranks, layout, options, quiet=True)
        return Answers(torch.load(logits), tokens, score, losses)


def compare(
    folder: Path, ids: dict[str, list[int]], runs: Iterable[tuple[int, Path, list[str]]]
) -> bool:
    """Prints a line for each run of ranks, layout and flags. True if all are within the limits."""
    expected = reference(folder, ids)
    passed = True
    for ranks, layout, flags in runs:
        found = ours(folder, ids, ranks, layout, flags)
        logits = (found.logits - expected.logits).abs().max().item()
        same = sum(a == b for a, b in zip(found.tokens, expected.tokens, strict=True))
        gaps = torch.tensor([found.score, *found.losses], dtype=torch.float64)
        gaps -= torch.tensor([expected.score, *expected.losses], dtype=torch.float64)
        loss = gaps.abs().max().item()
        good = logits <= TOLERANCE and same == NEW_TOKENS and loss <= TOLERANCE
        passed &= good
        print(
            f"  {ranks} ranks {' '.join(flags):32} logits {logits:.1e}  tokens {same}/{NEW_TOKENS}"
            f"  loss {loss:.1e}  {'ok' if good else 'MISSED'}",
            flush=True,
        )
    return passed


def check_memory(folder: Path) -> bool:
    command = ["shardwise", "run", "-n", "4", "--no-label", "--", "bench_model_memory", str(folder)]
    figures = json.loads(subprocess.check_output(command))
    figures |= json.loads(subprocess.check_output([*command, "zero3"]))
    passed = True
    for name, limit in MEMORY_LIMITS.items():
        part, whole = figures[name]
        good = 0 < part <= limit * whole
        passed &= good
        print(
            f"  {name} at 4 ranks: {part / 1e6:.1f} of {whole / 1e6:.1f} MB, {part / whole:.1%}"
            f" (limit {limit:.0%})  {'ok' if good else 'MISSED'}"
        )
    return passed


def check_chat(folder: Path) -> bool:
    """Two turns on two ranks, where the second goes on from the cache."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "system", "content": "Be brief."}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
        reply = tokenizer.decode(tokens[ids["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    command = [
        sys.executable,
        str(Path(__file__).with_name("language_model.py")),
        "chat",
        str(folder),
    ]
    command += ["--system=Be brief.", "--top-k=1", f"--new-tokens={NEW_TOKENS}", "--dtype=float32"]
    found = subprocess.check_output(command, input="\n".join(QUESTIONS), encoding="utf-8")
    good = found == "".join(message["content"] + "\n" for message in messages[2::2])
    print(f"  a chat of two turns  {'ok' if good else 'MISSED: ' + found}", flush=True)
    return good


def check_int8(folder: Path) -> bool:
    ids = {"text": load_tokenizer(folder).encode(read_text(GUIDE)).ids[:2049]}
    exact, rounded = (
        run_tasks(folder, ["score"], ids, 2, options=["--window=512", flag])[0]
        for flag in ["--dtype=float32", "--int8"]
    )
    change: float = math.exp(rounded - exact) - 1
    good = change <= 0.01
    print(
        f"  int8 changes the perplexity by {change:+.2%} (limit 1%)  {'ok' if good else 'MISSED'}"
    )
    return good


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run models", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    passed = True
    for name in parser.parse_args().models:
        if name == RESNET:
            passed &= check_resnet()
            continue
        print(f"{name}: largest differences from transformers", flush=True)
        folder = model_folder(name)
        tokenizer = load_tokenizer(folder, [PROMPT, TEXT])
        ids = {"prompt": tokenizer.encode(PROMPT).ids, "text": tokenizer.encode(TEXT).ids}
        ways: list[list[str]] = [[], ["--sequence-parallel"]]
        passed &= compare(folder, ids, itertools.product([1, 2, 3, 4], [DEFAULT_LAYOUT], ways))
        print("  and on 2 pipeline stages:")
        passed &= compare(folder, ids, [(2, STAGES_LAYOUT, []), (4, STAGES_LAYOUT, [])])
        passed &= compare(folder, ids, [(3, CONTEXT_LAYOUT, ["--context-group=context"])])
        if name == MODELS[0]:
            passed &= check_memory(folder) & check_memory_estimates(name, MEMORY_RUNS[2::3])
        if name == MODELS[1]:
            passed &= check_chat(folder) & check_int8(folder) & check_lora_run(name)
            passed &= check_memory_estimates(name, MEMORY_RUNS)
    raise SystemExit(0 if passed else "A limit was missed.")


if __name__ == "__main__":
    main()
