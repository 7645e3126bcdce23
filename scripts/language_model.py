"""Chats with, generates with, scores or fine-tunes a language model from the hub or a folder.

This script only downloads, and turns text into tokens and back. Options that it does not know go
to the C++ program; `./run exec language_model --help` lists those.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lm.chat import Chat
from lm.finetune import EXAMPLE_OPTIONS, finetune_options, read_data
from lm.folder import InputError, has_undecoded_bytes, model_folder, read_text, with_base_model
from lm.generation_config import ConfigSettings, asks_for_sampling, read_generation_config
from lm.job import DEFAULT_LAYOUT, Job, check_options, run_tasks, start_generator
from lm.prompts import Prompt, continue_file, continue_prompt, read_prompts
from lm.template import ChatTemplate
from lm.tokenizer import begin_ids, load_tokenizer, stop_ids

DEFAULT_NEW_TOKENS = {"chat": 1024, "generate": 32}
DEFAULT_CHAT_CONTEXT = 8192


def count(text: str) -> int:
    if not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError("give a number from 1 to 2 billion")
    return int(text)


def utf8(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    if has_undecoded_bytes(text):
        raise argparse.ArgumentTypeError("it is not UTF-8")
    return text


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./run lm", description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=["chat", "generate", "score", "finetune", "verify"])
    parser.add_argument("model", help="a hub name, such as openai-community/gpt2, or a folder")
    parser.add_argument("-n", "--ranks", type=int, default=2, help="processes; default: 2")
    parser.add_argument("--layout", type=Path, default=DEFAULT_LAYOUT)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", type=utf8, help="what to go on from; after finetune too")
    source.add_argument("--prompts", type=Path, help="a file with a prompt on each line, or .jsonl")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--text", type=Path, help="a UTF-8 file to score or to learn from")
    data.add_argument("--data", type=Path, help="finetune: JSON Lines of `text` or chat `messages`")
    parser.add_argument("--validation-data", type=Path, help="finetune: such a file to validate on")
    parser.add_argument("--log", type=Path, help="finetune: a file for a line of JSON a step")
    parser.add_argument("--plot", type=Path, help="finetune: a .png, .svg or .pdf of the loss")
    parser.add_argument("--new-tokens", type=count, help="default: 32, or 1024 for each chat reply")
    parser.add_argument(
        "--stop", type=utf8, action="append", help="end before this text; may be repeated"
    )
    parser.add_argument("--system", type=utf8, help="chat: the system prompt")
    parser.add_argument("--context", type=count, help="chat: tokens to remember; default: 8192")
    parser.add_argument(
        "--ignore-generation-config",
        action="store_true",
        help="take only the end tokens from the model's generation config",
    )
    parser.epilog = (
        "The most useful of the C++ program's: --dtype float32|bfloat16|float16, --int8,"
        " --temperature, --top-k, --top-p, --min-p, --repetition-penalty, --seed."
        " For finetune: --lora RANK, --epochs, --batch, --micro-batch, --learning-rate, --warmup,"
        " --schedule, --validation, --checkpoint, --export."
    )
    return parser


def with_values_joined(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """The C++ program would take the value of an unknown option for a task, and blame that."""
    options: list[str] = []
    for word in words:
        if word.startswith("--"):
            options.append(word)
        elif options and "=" not in options[-1]:
            options[-1] += f"={word}"
        else:
            parser.error(f"{word!r} belongs to no option; give a prompt with --prompt")
    return options


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser()
    arguments, unknown = parser.parse_known_args()
    options = with_values_joined(unknown, parser)
    task = arguments.task
    reads_text = task not in ["chat", "generate"]
    arguments.generates = not reads_text or bool(arguments.prompt or arguments.prompts)
    arguments.given = {option.split("=")[0] for option in options}
    if reads_text and not arguments.text and not arguments.data:
        parser.error(f"{task} needs --text" + " or --data" * (task == "finetune"))
    if arguments.validation_data and "--validation" in arguments.given:
        parser.error("give --validation or --validation-data, and not both")
    for names, is_used, where in [
        (["data", "validation_data", "log", "plot"], task == "finetune", f"on {task}"),
        (["text"], reads_text, f"on {task}"),
        (["prompt", "prompts"], task != "chat", "on chat, which reads what you type"),
        (["system", "context"], task == "chat", f"on {task}, only on chat"),
        (
            ["new_tokens", "stop", "ignore_generation_config"],
            arguments.generates,
            "without --prompt",
        ),
    ]:
        for name in names:
            if getattr(arguments, name) and not is_used:
                parser.error(f"--{name.replace('_', '-')} has no effect {where}; leave it out")
    for name in arguments.given & {"--check-only", "--stream", *EXAMPLE_OPTIONS.values()}:
        parser.error(f"{name} is for the C++ program alone")
    if arguments.generates:
        default = DEFAULT_NEW_TOKENS["chat" if task == "chat" else "generate"]
        arguments.new_tokens = arguments.new_tokens or default
        options.append(f"--new-tokens={arguments.new_tokens}")
    return arguments, options


def perplexity(loss: float) -> str:
    if loss > math.log(sys.float_info.max):
        return "above 1e308"
    return format(math.exp(loss), ".2f" if loss < 35 else ".2e")  # e^35 has 16 digits


def print_results(job: Job, results: Sequence[Any]) -> None:
    for task, result in zip(job.tasks, results, strict=False):
        if task == "verify":
            print(result, end="")
        elif task == "score":
            tokens = len(job.ids["text"])
            print(f"{tokens} tokens, loss {result:.4f}, perplexity {perplexity(result)}")


def chat(arguments: argparse.Namespace, job: Job, tokenizer: Tokenizer, strings: list[str]) -> None:
    template = ChatTemplate(job.folder, tokenizer)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    template.encode([*system, {"role": "user", "content": "Hello"}])  # so that it fails early
    end_tokens = stop_ids(job.folder, tokenizer)
    with start_generator(job, own_session=True) as generator:
        if (arguments.context or 0) > generator.context:
            raise InputError(f"--context is above the model's context of {generator.context}")
        capacity = arguments.context or min(DEFAULT_CHAT_CONTEXT, generator.context)
        limits = arguments.new_tokens, capacity
        Chat(generator, tokenizer, template, system, end_tokens, strings, *limits).run()


def generate(
    arguments: argparse.Namespace,
    job: Job,
    tokenizer: Tokenizer,
    strings: list[str],
    prompts: dict[str, Prompt],
) -> None:
    end_tokens = stop_ids(job.folder, tokenizer)
    ids = tokenizer.encode(arguments.prompt or "").ids
    if not arguments.prompt and not prompts:
        ids = begin_ids(job.folder)
    with start_generator(job) as generator:
        print_results(job, generator.results)
        if prompts:
            continue_file(generator, tokenizer, prompts, arguments.new_tokens, end_tokens, strings)
        else:
            continue_prompt(generator, tokenizer, ids, end_tokens, strings)
        print(f"[{generator.speed}]", file=sys.stderr)


def run(arguments: argparse.Namespace, options: list[str], stack: ExitStack) -> None:
    is_chat = arguments.task == "chat"
    tasks = [arguments.task] if arguments.text or arguments.data else []
    tasks += ["generate"] * arguments.generates
    # The model's files may yet ask for sampling, which gives --seed its effect.
    may_sample = is_chat and not asks_for_sampling(arguments.given)
    assumed = ["--temperature=1"] * may_sample + ["--stream=0"] * bool(arguments.prompts)
    data = read_data(arguments)
    assumed += [f"{option}={os.devnull}" for option in data]
    check_options(tasks, arguments.layout, [*options, *assumed])
    text = read_text(arguments.text) if arguments.text else ""
    lines = read_prompts(arguments.prompts) if arguments.prompts else {}
    prompts = {f"{arguments.prompts}:{number}": line for number, line in lines.items()}
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    folder = with_base_model(model_folder(arguments.model), scratch)
    texts = [text, arguments.prompt or "", *(p["prompt"] for p in lines.values())]
    texts += [part for examples in data.values() for one in examples for part in one.texts()]
    tokenizer = load_tokenizer(folder, texts)
    if arguments.task == "finetune":
        if arguments.text and arguments.text.suffix.lower() == ".jsonl":
            print("note: --text is learned as it is; --data would read its JSON", file=sys.stderr)
        options += stack.enter_context(
            finetune_options(arguments, data, folder, tokenizer, scratch)
        )
        is_from_hub = (
            not Path(arguments.model).is_dir() and not (folder / "adapter_config.json").exists()
        )
        if is_from_hub and "--base-model" not in arguments.given:
            options.append(f"--base-model={arguments.model}")
    config = ConfigSettings()
    if arguments.generates and not arguments.ignore_generation_config:
        config = read_generation_config(folder, arguments.given, is_chat)
    ids = {"text": tokenizer.encode(text).ids}
    job = Job(folder, tasks, ids, arguments.ranks, arguments.layout, options + config.options)
    strings = (arguments.stop or []) + config.stop_strings
    if may_sample:
        check_options(tasks, job.layout, job.options)
    if is_chat:
        chat(arguments, job, tokenizer, strings)
    elif arguments.generates:
        generate(arguments, job, tokenizer, strings, prompts)
    else:
        print_results(job, run_tasks(folder, tasks, ids, job.ranks, job.layout, job.options))


def main() -> None:
    # A generated character that the terminal's encoding lacks must not lose the whole text.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    arguments, options = parse_arguments()
    try:
        with ExitStack() as stack:
            run(arguments, options, stack)
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.returncode) from None
    except BrokenPipeError:  # as from `head`. Python would try to flush the output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except InputError as error:
        raise SystemExit(str(error)) from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


if __name__ == "__main__":
    main()
