"""The command line. What is not an option of this script goes to ctest."""

import argparse
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/gpu-check"
STAGES = ["pair", "suites", "failures", "timing"]


@dataclass
class Options:
    device: str
    stages: list[str]
    results: Path
    time_limit: float
    again: bool
    parallel: int | None
    only_list: bool
    ctest: list[str]
    """For each call of ctest."""
    selection: list[str]
    """The same, and those arguments that make sense only for the whole list of suites."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu_check.sh",
        description="Checks Shardwise on a GPU machine that has no network. "
        "Run the same command again to go on where it stopped.",
        epilog="Other arguments go to ctest, such as -R PATTERN to select suites.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal")
    add("--stage", choices=STAGES, action="append", help="may be repeated; default: all")
    add("--results", type=Path, metavar="DIR", help="default: build/gpu-check/results")
    # The default leaves 10 s of the 8 minutes for ending what still runs.
    add("--time-limit", type=float, default=470, metavar="SECONDS", help="a stage's; default: 470")
    add("--again", action="store_true", help="also run what has passed")
    add("-j", "--parallel", type=int, nargs="?", metavar="N", help="run at most N suites at once")
    add("-N", "--show-only", action="store_true", help="list the suites, and run nothing")
    # ctest runs one suite a call here, and these options of its own would change which.
    add("-I", "--tests-information", help=argparse.SUPPRESS)
    add("-U", "--union", nargs="?", const="ON", help=argparse.SUPPRESS)
    add("--rerun-failed", action="store_true", help=argparse.SUPPRESS)  # every run does that
    return parser


def unknown_to_ctest(words: list[str]) -> str | None:
    """The first word that is no option of ctest. Older versions of ctest would ignore it."""
    if not words:
        return None
    if not words[0].startswith("-"):
        return words[0]
    usage = subprocess.run(["ctest", "--help"], capture_output=True, text=True).stdout
    known = set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", usage))
    for word in words:
        name = word.split("=")[0] if word.startswith("--") else word[:2]
        if word.startswith("-") and name not in known:
            return word
    return None


def parse_options() -> Options:
    parser = make_parser()
    given, ctest = parser.parse_known_args()
    if word := unknown_to_ctest(ctest):
        parser.error(f"'{word}' is not an option of this script or of ctest")
    if not given.time_limit > 0:
        parser.error("--time-limit must be more than 0")
    numbers = ["-I", given.tests_information] if given.tests_information else []
    union = ["--union", given.union] if given.union else []
    return Options(
        device=given.device,
        stages=[stage for stage in STAGES if stage in (given.stage or STAGES)],
        results=(given.results or BUILD / "results").resolve(),
        time_limit=given.time_limit,
        again=given.again,
        parallel=given.parallel,
        only_list=given.show_only,
        ctest=ctest,
        selection=[*ctest, *numbers, *union],
    )
