"""Generates with, scores or fine-tunes a GPT-2 or Llama model from the hub or a folder.

This script only downloads and tokenizes. Options that it does not know go to the C++ program;
`./run exec language_model --help` lists those.
"""

import argparse
import json
import math
import os
import subprocess
import sys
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

# Keys of a generation config that choose or limit tokens where --top-k, --temperature and
# --new-tokens do. The sampling keys count only with `do_sample`.
SAMPLING_KEYS = ["do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"]
SAMPLING_KEYS += ["epsilon_cutoff", "eta_cutoff"]
LENGTH_KEYS = ["max_length", "max_new_tokens"]
# Keys that change what transformers generates and are not implemented, each with the value at
# which it does nothing.
UNSUPPORTED_GENERATION_KEYS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}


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


def load_tokenizer(folder: Path, texts: Sequence[str] = ()) -> Tokenizer:
    """The folder's tokenizer.json, if its config agrees with it on how to read `texts`."""
    path = folder / "tokenizer.json"
    content = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # tokenizers raises no narrower class
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = tokenizer_config(folder)
    check_tokenizer(tokenizer, config, folder, texts)
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer


def tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # only then does transformers read the older files
        config |= read_json(folder / "special_tokens_map.json")
        config["added_tokens"] = list(read_json(folder / "added_tokens.json"))
    return config


def token_texts(value: object) -> list[str]:
    """The tokens in a config's value: a string, an AddedToken's fields, or several of those."""
    if isinstance(value, dict):
        value = value["content"] if "content" in value else list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in token_texts(item)]
    return [value] if isinstance(value, str) and value else []


def check_tokenizer(
    tokenizer: Tokenizer, config: dict[str, Any], folder: Path, texts: Sequence[str]
) -> None:
    """Refuses a tokenizer config that asks for something other than tokenizer.json does."""
    where = f"the tokenizer config in {folder}"
    for key in ["auto_map", "fast_tokenizer_files"]:
        if config.get(key):
            raise InputError(f"{where}: `{key}` is not supported")
    prefix = getattr(tokenizer.pre_tokenizer, "add_prefix_space", None)
    if scheme := getattr(tokenizer.pre_tokenizer, "prepend_scheme", None):
        prefix = scheme != "never"
    if prefix is not None and config.get("add_prefix_space", prefix) != prefix:
        raise InputError(f"{where}: `add_prefix_space` disagrees with tokenizer.json")
    for key, value in config.items():
        is_added = key in ["added_tokens", "added_tokens_decoder"]
        for token in token_texts(value) if is_added or key.endswith(("_token", "_tokens")) else []:
            # An added token has an id that the model may generate. A special token that is only
            # named, as a padding token often is, matters only in a text that has it.
            matters = is_added or any(token in text for text in texts)
            if matters and tokenizer.token_to_id(token) is None:
                raise InputError(f"{where}: `{key}` has {token!r}, which tokenizer.json lacks")


def stop_ids(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """Every end token that the folder names. A chat model often names its own in only one file."""
    end_tokens = token_texts(tokenizer_config(folder).get("eos_token"))
    stops = {tokenizer.token_to_id(token) for token in end_tokens} - {None}
    for path in [folder / "config.json", folder / "generation_config.json"]:
        value = read_json(path).get("eos_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in ids):
            raise InputError(f"{path}: `eos_token_id` cannot be {json.dumps(value)}")
        stops.update(ids)
    return sorted(stops)


def begin_ids(folder: Path) -> list[int]:
    """What a text without a prompt starts from, as in transformers."""
    for path in [folder / "generation_config.json", folder / "config.json"]:
        value = read_json(path).get("bos_token_id")
        if type(value) is int:
            return [value]
        if value is not None:
            raise InputError(f"{path}: `bos_token_id` cannot be {json.dumps(value)}")
    raise InputError(f"{folder} names no `bos_token_id` to start from; give --prompt")


def check_generation_config(folder: Path) -> None:
    """Refuses the keys that are not implemented, and reports those that an option overrides."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"  # as in transformers
    config = read_json(path)
    for key, neutral in UNSUPPORTED_GENERATION_KEYS.items():
        if config.get(key, neutral) != neutral:
            raise InputError(
                f"{path}: `{key}` is not supported;"
                " give --ignore-generation-config to generate without it"
            )
    keys = SAMPLING_KEYS + LENGTH_KEYS if config.get("do_sample") else LENGTH_KEYS
    if overridden := ", ".join(key for key in keys if key in config):
        print(
            f"note: {path.name}'s settings ({overridden}) are not used:"
            " --top-k, --temperature and --new-tokens decide",
            file=sys.stderr,
        )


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
    parser.add_argument(
        "--ignore-generation-config",
        action="store_true",
        help="take only the end tokens from the model's generation config",
    )
    arguments, options = parser.parse_known_args()
    arguments.generates = arguments.task == "generate" or bool(arguments.prompt)
    if arguments.task != "generate" and not arguments.text:
        parser.error(f"{arguments.task} needs --text")
    if arguments.task == "generate" and arguments.text:
        parser.error("--text has no effect on generate, which continues --prompt; leave it out")
    if arguments.prompt == "":
        parser.error("--prompt is empty")
    if arguments.ignore_generation_config and not arguments.generates:
        parser.error("--ignore-generation-config has no effect without --prompt; leave it out")
    if "--check-only" in options:
        parser.error("--check-only is for the C++ program alone")
    return arguments, options


def perplexity(loss: float) -> str:
    if loss > math.log(sys.float_info.max):
        return "above 1e308"
    return format(math.exp(loss), ".2f" if loss < 35 else ".2e")  # e^35 has 16 digits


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
    tokenizer = load_tokenizer(folder, [text, arguments.prompt or ""])
    if arguments.generates and not arguments.ignore_generation_config:
        check_generation_config(folder)
    ids = {
        "prompt": tokenizer.encode(arguments.prompt or "").ids,
        "text": tokenizer.encode(text).ids,
        "stops": stop_ids(folder, tokenizer) if arguments.generates else [],
    }
    if arguments.generates and not arguments.prompt:
        ids["prompt"] = begin_ids(folder)
    results = run_tasks(folder, tasks, ids, arguments.ranks, arguments.layout, options)
    for task, result in zip(tasks, results, strict=True):
        if task == "generate":
            print(tokenizer.decode(ids["prompt"] + result))
        elif task == "verify":
            print(result, end="")
        elif task == "score":
            print(f"{len(ids['text'])} tokens, loss {result:.4f}, perplexity {perplexity(result)}")


def main() -> None:
    # A generated character that the terminal's encoding lacks must not lose the whole text.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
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
