"""The fine-tuning checks of ./run models: a chat run with LoRA, and the memory estimate."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch

from lm.folder import with_base_model
from lm.job import run_tasks
from lm.tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = [sys.executable, str(ROOT / "scripts/language_model.py")]
MAX_ESTIMATE_ERROR = 0.15
# Each has a layout of configs/, and the options for 4 rows of 256 tokens on 2 ranks.
MEMORY_RUNS = [
    ("tensor_all", ""),
    ("data_all", ""),
    ("zero1", ""),
    ("zero2", ""),
    ("zero3", ""),
    ("zero3", "--recompute"),
    ("zero3", "--dtype=bfloat16 --micro-batch=2"),
    ("tensor_all", "--lora=16"),
    ("tensor_all", "--lora=16 --int8 --recompute"),
    ("pipeline2", ""),
    ("pipeline2", "--lora=16 --recompute"),
    ("pipeline2", "--micro-batch=2"),
    ("context_all", "--context-group=context"),
]


def report(text: str, good: bool) -> bool:
    print(f"  {text}  {'ok' if good else 'MISSED'}", flush=True)
    return good


def write_chats(path: Path) -> None:
    """Sums, with answers in a manner that the model does not have."""
    with path.open("w") as file:
        for a, b in [(a, b) for a in range(2, 10) for b in range(2, 8)]:
            turns = [("user", f"What is {a} plus {b}?"), ("assistant", f"Ahoy! That be {a + b}.")]
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)


def check_lora_run(model: str) -> bool:
    """The run is killed on one layout, and resumed on another."""
    with tempfile.TemporaryDirectory() as scratch:
        data, log, tuned, logits = (
            Path(scratch, name) for name in ["a.jsonl", "log", "tuned", "y"]
        )
        write_chats(data)
        command = [*SCRIPT, "finetune", model, f"--data={data}", "--lora=8", "--epochs=2"]
        command += ["--learning-rate=1e-3", "--warmup=2", "--schedule=cosine", "--validation=0.15"]
        command += [f"--checkpoint={scratch}/saved", "--save-every=4", f"--log={log}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as job:
            next(line for line in job.stdout or [] if "step 6 " in line)
            os.killpg(job.pid, signal.SIGKILL)
        lost = [json.loads(line) for line in log.read_text().splitlines()][-1]
        command += [f"--layout={ROOT}/configs/zero3.yaml", f"--export={tuned}"]
        resumes = "resuming after step 4" in subprocess.check_output(command, text=True)
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        gap = abs(next(e["loss"] for e in entries if e["step"] == lost["step"]) - lost["loss"])
        passed = report(
            f"a killed run resumes on another layout, loss {gap:.1e}", resumes and gap < 1e-3
        )
        first, *_, last = (e["validation_loss"] for e in entries if "validation_loss" in e)
        passed &= report(f"validation loss {first:.3f} to {last:.3f}", last < first / 2)

        ids = load_tokenizer(tuned).encode("What is 3 plus 9? Ahoy! That be 12, as ever.").ids
        with torch.no_grad():
            theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
            expected = theirs(torch.tensor([ids])).logits[0]
        joined = with_base_model(tuned, Path(scratch))
        run_tasks(joined, ["score"], {"text": ids}, 2, options=[f"--logits={logits}"], quiet=True)
        gap = (torch.load(logits) - expected).abs().max().item()
        passed &= report(f"PEFT's logits from the adapter {gap:.1e}", gap <= 1e-3)
        chat = [*SCRIPT, "chat", str(tuned), "--top-k=1", "--new-tokens=16", "--dtype=float32"]
        reply = subprocess.check_output(chat, input="What is 3 plus 4?", text=True).strip()
        return passed & report(f"the tuned model answers {reply!r}", reply.startswith("Ahoy!"))


def check_memory_estimates(model: str, runs: list[tuple[str, str]]) -> bool:
    passed = True
    for layout, options in runs:
        command = [*SCRIPT, "finetune", model, f"--text={ROOT}/docs/guide.md", "--steps=2"]
        command += ["--window=256", f"--layout={ROOT}/configs/{layout}.yaml", *options.split()]
        output = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
        estimate, peak = map(float, re.findall(r"(?:about|at most) ([\d.]+) GB", output))
        error = estimate / peak - 1
        text = f"{layout:10} {options:33} {peak:.2f} GB a rank, estimate {error:+4.0%}"
        passed &= report(text, abs(error) <= MAX_ESTIMATE_ERROR)
    return passed
