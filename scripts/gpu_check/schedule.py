"""The stages that run ctest's suites: `suites` and `failures`.

Each suite gets a ctest of its own. One ctest for all would start the largest suites first, and
would not count the ranks on a card.
"""

import re
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from .check import Check
from .results import FAILED, LEFT_OUT, PARTLY, PASSED
from .suites import CTEST, Suite, list_suites

# Each rank has a CUDA context, sets up NCCL, and takes turns on the card with all the others.
RANKS_PER_CARD = 10


def run_suite(check: Check, suite: Suite) -> bool:
    # With --verbose, the log also has the output of a suite that never ends. The last -R counts.
    command = [*CTEST, *check.options.ctest, "--verbose", "--no-tests=error"]
    return check.step(suite.name, [*command, "-R", f"^{re.escape(suite.name)}$"])


def run_side_by_side(check: Check, suites: list[Suite]) -> bool:
    """Starts the suites in order, as far as their ranks fit. Returns whether all passed."""
    capacity = 2 * check.machine.cores
    if check.machine.cards:
        capacity = min(capacity, RANKS_PER_CARD * len(check.machine.cards))
    most = max(0, check.options.parallel or 0) or capacity
    waiting, all_passed = list(suites), True
    running: dict[Future[bool], int] = {}
    with ThreadPoolExecutor(most) as pool:
        while waiting or running:
            for suite in list(waiting):
                fits = len(running) < most and sum(running.values()) + suite.ranks <= capacity
                if fits or not running:
                    waiting.remove(suite)
                    running[pool.submit(run_suite, check, suite)] = suite.ranks
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                del running[future]
                all_passed &= future.result()
    return all_passed


def in_batches(check: Check, suites: list[Suite]) -> dict[str, list[Suite]]:
    """What failed or was stopped comes last, so a suite that hangs cannot use up every run."""
    new = [suite for suite in suites if check.results.earlier(check.stage, suite.name) is None]
    return {
        "the rank suites": [suite for suite in new if suite.is_rank_suite],
        "the suites": [suite for suite in new if not suite.is_rank_suite],
        "the suites to try again": [suite for suite in suites if suite not in new],
    }


def run_suites(check: Check) -> str:
    if not check.configure():
        return FAILED
    selected = list_suites(check.options.selection)
    own = [suite for suite in selected if suite.stage == check.stage]
    # An empty stage is fine if the arguments select suites of another stage that is to run.
    if not any(suite.stage in check.options.stages for suite in selected):
        print("No suite of this stage is selected. -N lists the suites.", flush=True)
        return FAILED
    if not own:
        return LEFT_OUT
    pending = []
    for suite in sorted(own, key=lambda suite: suite.priority(check.machine.backend)):
        if check.has_passed(suite.name):
            continue
        if tool := suite.missing_tool():
            check.results.add(check.stage, suite.name, LEFT_OUT, f"it needs {tool}")
        else:
            pending.append(suite)
    all_passed = True
    for what, batch in in_batches(check, pending).items():
        if batch:
            targets = sorted({target for suite in batch for target in suite.targets})
            all_passed &= check.build(what, targets) and run_side_by_side(check, batch)
    if not all_passed:
        return FAILED
    is_whole = all(suite in own for suite in list_suites([]) if suite.stage == check.stage)
    return PASSED if is_whole else PARTLY
