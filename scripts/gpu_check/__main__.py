"""Runs the stages in order, each within its time limit."""

import os
import signal
import subprocess
import sys
import time

from .check import Check
from .commands import Commands
from .machine import find_machine
from .options import ROOT, Options, parse_options
from .programs import pair, timing
from .results import FAILED, PASSED, STOPPED, UNFINISHED, WHOLE_STAGE, Results
from .schedule import run_suites
from .sources import sources_hash
from .suites import list_suites

RUNNERS = {"pair": pair, "suites": run_suites, "failures": run_suites, "timing": timing}
EXIT_FAILED, EXIT_USAGE, EXIT_STOPPED = 1, 2, 3


def prepare(options: Options) -> Check:
    machine = find_machine(options.device)
    heading = f"{machine.describe()}\n- Hash of the sources: {sources_hash()}"
    if only := os.environ.get("GTEST_FILTER"):  # so such a pass does not count for a whole suite
        heading += f"\n- Only the tests that match GTEST_FILTER: `{only}`"
    print(heading, end="\n\n", flush=True)
    results = Results(options.results, heading, machine.is_rehearsal, options.again)
    is_verbose = bool({"-V", "-VV", "--verbose", "--extra-verbose"} & set(options.ctest))
    commands = Commands(options.results / "log.txt", is_verbose)
    commands.log("gpu_check", heading)

    def interrupt(*_: object) -> None:
        commands.is_interrupted = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    return Check(options, machine, results, commands)


def run_stage(check: Check) -> str:
    if check.has_passed(WHOLE_STAGE):
        print(f"The stage {check.stage} has passed before. --again repeats it.", flush=True)
        return PASSED
    check.results.add(check.stage, WHOLE_STAGE, UNFINISHED)
    status, note = RUNNERS[check.stage](check), ""
    if status == FAILED and check.commands.must_stop:
        limit = f"reached its time limit of {check.options.time_limit:g} s"
        cause = "was interrupted" if check.commands.is_interrupted else limit
        status, note = STOPPED, f"It {cause}. Run the command again to go on."
    check.results.add(check.stage, WHOLE_STAGE, status, note)
    return status


def run_stages(check: Check, start: float) -> int:
    code = 0
    for stage in check.options.stages:
        check.stage = stage
        check.commands.deadline = start + check.options.time_limit
        status = run_stage(check)
        if status == STOPPED:
            return EXIT_STOPPED
        if status == FAILED:
            code = EXIT_FAILED
            if stage == "pair":
                print("The later stages need what `pair` checks. To run one anyway, use --stage.")
                break
        start = time.monotonic()
    return code


def show_suites(check: Check) -> int:
    check.stage = "suites"
    check.commands.deadline = time.monotonic() + check.options.time_limit
    if not check.configure():
        return EXIT_FAILED
    for suite in list_suites(check.options.selection):
        if suite.stage in check.options.stages:
            print(f"{suite.stage}: {suite.name}")
    return 0


def main() -> int:
    start = time.monotonic()
    options = parse_options()
    if not (ROOT / ".gpu-pack/include").is_dir():
        advice = "Make it with ./run gpu-pack on a machine that has a network."
        print(f"There is no .gpu-pack/. {advice}", file=sys.stderr)
        return EXIT_USAGE
    check = prepare(options)
    if options.only_list:
        return show_suites(check)
    code = run_stages(check, start)
    print(f"The results are in {check.results.report}, and all output is in log.txt beside it.")
    return code


try:
    sys.exit(main())
except (OSError, subprocess.SubprocessError) as error:
    sys.exit(f"gpu_check: {error}")
