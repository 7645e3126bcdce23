"""Times Shardwise beside its peers on the same cores, in alternating rounds."""

import argparse
import json
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .backend_suites import BACKEND_SUITES
from .generation import generation
from .implementations import Setup, is_installed
from .instructions import count_instructions
from .job import BenchError
from .memory_suites import MEMORY_SUITES
from .pipeline_suites import PIPELINE_SUITES, simulated_idle_shares
from .report import format_instructions, format_table, plot
from .sample_suites import SAMPLE_SUITES
from .suites import SUITES, Table

TABLE_SUITES = SUITES | MEMORY_SUITES | PIPELINE_SUITES | SAMPLE_SUITES | BACKEND_SUITES
CHOICES = [*TABLE_SUITES, "pipeline-idle", "products", "generate", "generate-large", "instructions"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=CHOICES, help="default: all")
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/bench"),
        help="a folder for results.md, .json and .png",
    )
    arguments = parser.parse_args()
    if arguments.ranks < (1 if arguments.suites == ["blocks"] else 2) or arguments.rounds < 1:
        parser.error("give 2 or more ranks (or 1, for `blocks` alone), and 1 or more rounds")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    setup = Setup(arguments.ranks, arguments.device)
    arguments.output.mkdir(parents=True, exist_ok=True)
    tables: list[Table] = []
    results: dict[str, Any] = {
        "ranks": setup.ranks,
        "device": setup.device,
        "more ranks than cores": setup.is_oversubscribed,
    }
    texts = []

    def publish(text: str) -> None:
        print(text, flush=True)
        texts.append(text)
        (arguments.output / "results.md").write_text("\n".join(texts), encoding="utf-8")
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1))

    publish(
        f"{setup.ranks} rank{'s' * (setup.ranks > 1)} on {setup.device}"
        f"{', more than there are cores' * setup.is_oversubscribed}. "
        f"Medians of {arguments.rounds} rounds; bold is the other's time over Shardwise's.\n"
    )
    if not is_installed("megatron"):
        publish("Megatron-Core is not installed, so it is left out.\n")
    for suite in arguments.suites or CHOICES:
        if suite == "products":
            command = ["bench_products", str(arguments.rounds)]
            results[suite] = subprocess.check_output(command, text=True)
            publish(results[suite])
            continue
        if suite.startswith("generate"):
            store = arguments.output / "models"
            results[suite] = "\n".join(
                generation(setup, arguments.rounds, store, suite == "generate")
            )
            publish(results[suite])
            continue
        if suite == "pipeline-idle":
            results[suite] = simulated_idle_shares()
            publish(results[suite])
            continue
        if suite == "instructions":
            results[suite] = count_instructions()
            publish(format_instructions(results[suite]))
            continue
        for title, comparisons in TABLE_SUITES[suite](setup, arguments.rounds):
            tables.append((title, comparisons))
            results[title] = [asdict(comparison) for comparison in comparisons]
            publish(format_table(tables[-1]))
    if is_installed("matplotlib"):
        plot(tables, arguments.output / "results.png")
    else:
        print("matplotlib is not installed, so there is no plot.")


try:
    run(parse_arguments())
except (BenchError, OSError, subprocess.CalledProcessError) as error:
    raise SystemExit(f"bench: {error}") from None
