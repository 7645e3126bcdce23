"""The files around a fine-tuning job: its examples before, and its plot after."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer

from .data import Encoder, Example, read_examples, write_examples
from .folder import InputError
from .plot import check_plot_path, plot_log

# The C++ program's option for each of the script's.
EXAMPLE_OPTIONS = {"data": "--examples", "validation_data": "--validation-examples"}


def read_data(arguments: argparse.Namespace) -> dict[str, list[Example]]:
    """The examples, by the C++ program's option. It checks the other files' names too."""
    if arguments.plot:
        check_plot_path(arguments.plot)
    if arguments.plot and arguments.log and arguments.plot.resolve() == arguments.log.resolve():
        raise InputError("--log and --plot name one file; give two")
    files = {option: getattr(arguments, name) for name, option in EXAMPLE_OPTIONS.items()}
    return {option: read_examples(path) for option, path in files.items() if path}


@contextmanager
def finetune_options(
    arguments: argparse.Namespace,
    data: dict[str, list[Example]],
    folder: Path,
    tokenizer: Tokenizer,
    scratch: Path,
) -> Iterator[list[str]]:
    """Gives the job's options. It draws the plot however the job ends."""
    options = []
    for option, examples in data.items():
        write_examples(examples, Encoder(folder, tokenizer), scratch / option.lstrip("-"))
        options.append(f"{option}={scratch / option.lstrip('-')}")
    log = arguments.log or scratch / "log.jsonl"
    if arguments.log or arguments.plot:
        options.append(f"--log={log}")
    try:
        yield options
    finally:
        if arguments.plot:
            plot_log(log, arguments.plot)
