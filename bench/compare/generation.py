"""Text generation beside llama.cpp and transformers, on the same cores.

The requests' `work` is one of these. Some of Shardwise's answers have figures in their `check`.
- load: the model in `folder`, or in `gguf`, with those `weights`. Answer: the bytes of the peak, of
  the weights, and of the weights that each token reads.
- prompt: the first token after each of `prompts`, from an empty cache.
- tokens: `new_tokens` more, when the cache has the prompts. Answer: the cache's bytes.
- loss: the mean over `windows` of token ids, which every worker answers.
- read: `bytes` of memory on each rank, for the speed that bounds a token.
"""

import math
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from .implementations import KEEP_MEMORY, OURS, Setup, is_installed
from .job import BenchError, Implementation, Job, Request, start
from .report import duration, fastest, figure, markdown, peers_of, ratios
from .timing import Comparison, time_jobs

ROOT = Path(__file__).resolve().parents[2]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ["llama.cpp", "transformers"]
READER = "memory"
SHORT, PROMPT, LONG = 16, 256, 2000
BATCH = 8
READ_BYTES = 256 << 20


def install_llama_cpp() -> None:
    if is_installed("llama_cpp"):
        return
    print("Compiling llama.cpp for this processor. This is done once.", flush=True)
    tools = Path(sys.executable).parent
    variables = {"CC": str(tools / "gcc"), "CXX": str(tools / "g++"), "LDFLAGS": ""}
    variables["CMAKE_ARGS"] = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    command += ["--root-user-action=ignore", "-r", str(ROOT / "environments/llama-cpp.txt")]
    subprocess.run(command, check=True, env=os.environ | variables)


def implementations(setup: Setup, weights: str, is_small: bool) -> list[Implementation]:
    def peer(name: str, kind: str, variables: dict[str, str]) -> Implementation:
        command = [*setup.launcher(1), "--", sys.executable, "-m", "compare.generation_worker"]
        return Implementation(name, 1, [[*command, kind]], variables)

    # There are no 4-bit weights yet, so llama.cpp's are set against int8.
    command = [*setup.launcher(), "--", "bench_generate_worker", "parallel: {tensor: auto}"]
    ours = Implementation(OURS, setup.ranks, [command])
    found = [replace(ours, overrides={"weights": "int8"}) if weights == "4 bits" else ours]
    found += [peer("llama.cpp", "plain", {}), peer("llama.cpp, flash attention", "flash", {})]
    if is_small and weights in ["float32", "bfloat16"]:
        found.append(peer("transformers", "transformers", KEEP_MEMORY))
    return found


@dataclass
class Run:
    """The measurements with one kind of weights."""

    jobs: list[Job]
    reader: Job
    """It only reads memory, in the same rounds, since memory's speed varies over time."""
    rounds: int
    weights: str
    new_tokens: int
    speeds: list[list[str]] = field(default_factory=list)
    memory: list[list[str]] = field(default_factory=list)

    def load(self, request: Request) -> None:
        answers = [job.ask(request | job.implementation.overrides) for job in self.jobs][0]
        self.load_peak = max(answer["check"][0] for answer in answers)
        self.rank_bytes = [answer["check"][1] for answer in answers]
        self.token_bytes = sum(answer["check"][2] for answer in answers)
        self.reader.ask({"work": "read", "bytes": READ_BYTES})

    def time(self, jobs: list[Job], work: str, length: int, batch: int = 1) -> Comparison:
        draw = random.Random(length)
        request: Request = {"work": work, "new_tokens": self.new_tokens if work == "tokens" else 1}
        request["prompts"] = [draw.choices(range(3, 32000), k=length) for _ in range(batch)]
        answers = [job.ask(request) for job in jobs][0]
        self.cache_bytes = [answer["check"][0] for answer in answers]
        return Comparison(work, request, time_jobs([*jobs, self.reader], self.rounds))

    def add_speed(self, label: str, tokens: int, comparison: Comparison, remark: str) -> None:
        ours = comparison.timings[OURS]
        spread = (max(ours.seconds) - min(ours.seconds)) / ours.median
        row = [f"{self.weights}, {label}", f"{figure(tokens / ours.median)} (spread {spread:.0%})"]
        peers = peers_of(comparison)
        for peer in (fastest(peers[name]) if name in peers else None for name in PEERS):
            if peer is None:
                row.append("")
                continue
            ratio, least, most = map(figure, ratios(comparison, peer))
            row.append(f"{figure(tokens / peer.median)}: **{ratio}x** ({least} to {most})")
        self.speeds.append([*row, remark])

    def add_memory(self, label: str, comparison: Comparison) -> None:
        ours = comparison.timings[OURS]
        grown = max(self.load_peak, ours.peak_bytes) - ours.idle_bytes
        needed = max(map(sum, zip(self.rank_bytes, self.cache_bytes, strict=True)))
        row = [f"{self.weights}, {label}", f"{grown / 1e6:.0f} MB", f"**{grown / needed:.2f}x**"]
        for name in PEERS:
            grew = [
                peer.peak_bytes - peer.idle_bytes for peer in peers_of(comparison).get(name, [])
            ]
            row.append(f"{min(grew) / 1e6:.0f} MB" if grew else "")
        self.memory.append(row)

    def measure(self, lengths: list[int]) -> None:
        for length in lengths:
            tokens = self.time(self.jobs, "tokens", length)
            each = tokens.timings[OURS].median / self.new_tokens
            read = self.token_bytes + sum(self.cache_bytes)
            peak = READ_BYTES * len(self.rank_bytes) / tokens.timings[READER].median
            share = f"{read / each / peak:.0%} of memory's {peak / 1e9:.0f} GB/s"
            self.add_speed(f"after {length} tokens", self.new_tokens, tokens, share)
            if length == SHORT:
                alone = tokens.timings[OURS].median
            else:
                self.add_memory(f"{length} tokens", tokens)
        prompt = self.time(self.jobs, "prompt", PROMPT)
        first = f"first token in {duration(prompt.timings[OURS].median)}"
        self.add_speed(f"a prompt of {PROMPT}", PROMPT, prompt, first)
        if self.weights != "4 bits":
            batch = self.time(self.jobs[:1], "tokens", SHORT, BATCH)
            gain = f"{BATCH * alone / batch.timings[OURS].median:.1f} times one prompt's"
            self.add_speed(f"{BATCH} prompts", BATCH * self.new_tokens, batch, gain)


def windows_of_text(folder: Path) -> list[list[int]]:
    from tokenizers import Tokenizer

    text = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return [ids[first : first + 513] for first in range(0, 2048, 512)]


def perplexity_table(losses: dict[str, list[float]]) -> str:
    exact = losses["float32"]
    if not math.isclose(*exact, abs_tol=0.01):
        raise BenchError(f"in float32, Shardwise and llama.cpp have the losses {exact}")
    rows = [
        [weights]
        + [
            f"{math.exp(loss):.2f} ({math.exp(loss - base) - 1:+.2%})"
            for loss, base in zip(found, exact, strict=True)
        ]
        for weights, found in losses.items()
    ]
    for row in rows:
        row[1] = "" if row[0] == "4 bits" else row[1]
    return markdown(["perplexity, and its change from float32", OURS, PEERS[0]], rows)


def generation(setup: Setup, rounds: int, store: Path, is_small: bool) -> Iterator[str]:
    if setup.device != "cpu":
        yield "The generation suites are left out: their peer is built for the CPU.\n"
        return
    install_llama_cpp()
    from huggingface_hub import snapshot_download

    from .model_files import gguf_file, random_llama

    title = "SmolLM2-135M" if is_small else "1.1 billion random weights"
    store /= "small" if is_small else "large"
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = (
        Path(snapshot_download(SMALL_MODEL, allow_patterns=files))
        if is_small
        else random_llama(store / "model")
    )
    runs, losses = [], {}
    for weights in ["float32", "bfloat16", "int8", "4 bits"]:
        request = {"work": "load", "folder": str(folder), "weights": weights, "context": LONG + 48}
        request["gguf"] = str(gguf_file(folder, weights, store))
        with ExitStack() as stack:
            jobs = [
                stack.enter_context(start(i)) for i in implementations(setup, weights, is_small)
            ]
            reader = stack.enter_context(start(replace(jobs[0].implementation, name=READER)))
            run = Run(jobs, reader, rounds, weights, new_tokens=32 if is_small else 8)
            run.load(request)
            run.measure([SHORT] if weights == "4 bits" else [SHORT, LONG])
            runs.append(run)
            if is_small:
                scoring = {"work": "loss", "windows": windows_of_text(folder)}
                losses[weights] = [job.ask(scoring)[0]["check"][0] for job in jobs[:2]]
    header = [f"{title}, tokens a second", OURS, *PEERS, "Shardwise's limit or gain"]
    yield markdown(header, [row for run in runs for row in run.speeds])
    header = ["peak memory above idle", "a rank", "of its weights and cache", *PEERS]
    yield markdown(header, [row for run in runs for row in run.memory])
    if is_small:
        yield perplexity_table(losses)
