"""Keeps each result on disk as soon as it is known, and reads those of earlier runs."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .options import BUILD, STAGES

PROGRESS = "progress.jsonl"
WHOLE_STAGE = ""  # as the name of a step

PASSED = "passed"
PARTLY = "passed as far as selected"
FAILED = "FAILED"
UNFINISHED = "not finished"  # written first, so that it stands if the script is killed
STOPPED = "stopped"
LEFT_OUT = "left out"


@dataclass(frozen=True, order=True)
class Record:
    time: float
    setting: str
    """A hash of the report's heading, which names the machine and the sources."""
    stage: str
    step: str
    status: str
    note: str
    text: str
    """Markdown for below the stage's table."""


def read_records(path: Path) -> set[Record]:
    records = set()
    if path.exists():
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, TypeError):  # a line that a kill cut short
                records.add(Record(**json.loads(line)))
    return records


def as_line(record: Record) -> str:
    return json.dumps(asdict(record)) + "\n"


def replace_file(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


class Results:
    """Progress is kept in both the build folder and the results folder, so either may be lost."""

    def __init__(self, folder: Path, heading: str, is_rehearsal: bool, again: bool) -> None:
        self.report = folder / ("rehearsal.md" if is_rehearsal else "results.md")
        self._heading = heading
        self._setting = hashlib.sha256(heading.encode()).hexdigest()[:16]
        self._label = "CPU rehearsal, " if is_rehearsal else ""
        self._journals = {BUILD.resolve() / PROGRESS, folder / PROGRESS}
        self._lock = threading.Lock()
        records = sorted({record for path in self._journals for record in read_records(path)})
        for path in self._journals:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, "".join(map(as_line, records)))
        self._latest = {(r.stage, r.step): r for r in records if r.setting == self._setting}
        self._earlier = {} if again else dict(self._latest)
        self._write_report()

    def earlier(self, stage: str, step: str = WHOLE_STAGE) -> str | None:
        """The status from an earlier run on the same kind of machine, with the same sources."""
        record = self._earlier.get((stage, step))
        return record.status if record else None

    def add(self, stage: str, step: str, status: str, note: str = "", text: str = "") -> None:
        record = Record(time.time(), self._setting, stage, step, status, note, text)
        with self._lock:
            for path in self._journals:
                with path.open("a", encoding="utf-8") as journal:
                    journal.write(as_line(record))
            self._latest[stage, step] = record
            self._write_report()
            shown = "started" if status == UNFINISHED else status
            line = f"[{self._label}{stage}] {step or 'the stage'}: {shown}"
            print(line + (f" ({note})" if note else "") + (f"\n{text}" if text else ""), flush=True)

    def _section(self, stage: str) -> list[str]:
        whole = self._latest.get((stage, WHOLE_STAGE))
        steps = [r for r in self._latest.values() if r.stage == stage and r.step != WHOLE_STAGE]
        parts = [f"## {self._label}{stage}: {whole.status if whole else 'not run'}"]
        if whole and whole.note:
            parts.append(whole.note)
        if steps:
            rows = [f"| {step.step} | {step.status} | {step.note} |" for step in steps]
            parts.append("\n".join(["| step | result | note |", "|---|---|---|", *rows]))
        return parts + [f"{self._label}{step.step}:\n\n{step.text}" for step in steps if step.text]

    def _write_report(self) -> None:
        sections = [part for stage in STAGES for part in self._section(stage)]
        replace_file(self.report, "\n\n".join([self._heading, *sections]) + "\n")
