"""Generates with, scores or fine-tunes a GPT-2 or Llama model from the hub or a folder.

This script only downloads and tokenizes. Options that it does not know go to the C++ program;
`./run exec language_model --help` lists those.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

DEFAULT_LAYOUT = Path(__file__).resolve().parent.parent / "configs" / "tensor_all.yaml"
# --export copies these; examples/language_model/folder.cpp lists them too.
COMPANION_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
MODEL_FILES = [
    "config.json",
    "adapter_config.json",  # only to refuse it
    "model*.safetensors",
    "model.safetensors.index.json",
    *COMPANION_FILES,
]


class InputError(ValueError):
    """A file that cannot be used. The message names the file and the cause."""


def read_text(path: Path) -> str:
    """A UTF-8 file, without its byte-order mark, and with "\\n" for every line ending."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}); save it as that.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark often passes for UTF-8
        raise InputError(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8.")
    if not text:
        raise InputError(f"{path} is empty.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """The file's keys that are not null, or none if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object.")
    return {key: value for key, value in content.items() if value is not None}


def model_folder(name: str) -> Path:
    """The folder of that name, or else the hub's model."""
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=MODEL_FILES))


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower class
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def run_tasks(
    folder: Path,
    tasks: Sequence[str],
    ids: dict[str, list[int]],
    ranks: int,
    layout: Path = DEFAULT_LAYOUT,
    options: Sequence[str] = (),
    quiet: bool = False,
) -> list[Any]:
    """Runs the C++ program on `ranks` ranks, and returns each task's result."""
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch, "input.json"), Path(scratch, "output.json")
        given.write_text(json.dumps(ids))
        command = ["shardwise", "run", "-n", str(ranks), "--", "language_model"]
        command += [str(folder.absolute()), *tasks, "--layout", str(layout)]
        command += ["--input", str(given), "--output", str(results), *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL if quiet else None)
        return list(json.loads(results.read_text()))


def check_options(tasks: Sequence[str], layout: Path, options: Sequence[str]) -> None:
    """Has the C++ program refuse its options now, once, and before any download."""
    command = ["language_model", ".", *tasks, "--layout", str(layout), "--check-only"]
    command += ["--input", os.devnull, "--output", os.devnull, *options]
    subprocess.run(command, check=True)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="./run lm", description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=["generate", "score", "finetune", "verify"])
    parser.add_argument("model", help="a hub name, such as openai-community/gpt2, or a folder")
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--layout", type=Path, default=DEFAULT_LAYOUT)
    parser.add_argument("--prompt", help="what to go on from; after finetune too, if given")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score or to learn from")
    arguments, options = parser.parse_known_args()
    if arguments.task == "generate" and not arguments.prompt:
        parser.error("generate needs --prompt")
    if arguments.task != "generate" and not arguments.text:
        parser.error(f"{arguments.task} needs --text")
    if arguments.task == "generate" and arguments.text:
        parser.error("--text has no effect on generate, which continues --prompt; leave it out")
    if arguments.prompt == "":
        parser.error("--prompt is empty")
    if "--check-only" in options:
        parser.error("--check-only is for the C++ program alone")
    return arguments, options


def run(arguments: argparse.Namespace, options: list[str]) -> None:
    tasks = [arguments.task]
    if arguments.prompt and arguments.task != "generate":
        tasks.append("generate")
    check_options(tasks, arguments.layout, options)
    text = read_text(arguments.text) if arguments.text else ""
    folder = model_folder(arguments.model)
    if (folder / "adapter_config.json").exists():  # such a folder often has no other config
        raise InputError(
            f"{folder / 'adapter_config.json'}: adapters are not supported;"
            " merge it into its base model first"
        )
    tokenizer = load_tokenizer(folder)
    stops = read_json(folder / "config.json").get("eos_token_id")
    ids = {
        "prompt": tokenizer.encode(arguments.prompt or "").ids,
        "text": tokenizer.encode(text).ids,
        "stops": [stops] if isinstance(stops, int) else stops or [],
    }
    results = run_tasks(folder, tasks, ids, arguments.ranks, arguments.layout, options)
    for task, result in zip(tasks, results, strict=True):
        if task == "generate":
            print(tokenizer.decode(ids["prompt"] + result))
        elif task == "verify":
            print(result, end="")
        elif task == "score":
            print(
                f"{len(ids['text'])} tokens, loss {result:.4f}, perplexity {math.exp(result):.2f}"
            )


def main() -> None:
    arguments, options = parse_arguments()
    try:
        run(arguments, options)
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.returncode) from None
    except InputError as error:
        raise SystemExit(str(error)) from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


if __name__ == "__main__":
    main()
