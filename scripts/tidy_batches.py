"""Writes a compilation database in which clang-tidy gets many sources at once.

Most of its time on a file goes into LibTorch's headers, which a batch reads only once. The
library's sources can be joined as they are. Each test file gets a namespace of its own.
"""

import argparse
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARY_FOLDERS = ("src", "parallel", "layers", "training")
BATCH_SIZE = 20


def is_test(source: Path) -> bool:
    return source.name.endswith("_test.cpp")


def batch_text(sources: list[Path]) -> str:
    headers, bodies = [], []
    for number, source in enumerate(sources):
        body = f'#include "{source}"  // NOLINT(bugprone-suspicious-include)'
        if is_test(source):  # its headers must stay outside the namespace
            headers += re.findall(
                r"^#include \S+", source.read_text(encoding="utf-8"), re.MULTILINE
            )
            body = f"namespace file_{number} {{\n{body}\n}}"
        bodies.append(body)
    return "\n".join([*dict.fromkeys(headers), *bodies]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="has compile_commands.json; gets tidy/")
    build = parser.parse_args().build.resolve()
    alike: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    entries = []
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        source = Path(entry["file"]).resolve()
        if source.suffix != ".cpp" or source.is_relative_to(build):
            continue
        words = shlex.split(entry["command"])
        if is_test(source) or source.relative_to(ROOT).parts[0] in LIBRARY_FOLDERS:
            alike[tuple(words[: words.index("-o")])].append(source)
        else:
            entries.append(entry)

    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    for flags, sources in alike.items():
        for first in range(0, len(sources), BATCH_SIZE):
            batch = folder / f"batch_{len(entries)}.cpp"
            batch.write_text(batch_text(sources[first : first + BATCH_SIZE]), encoding="utf-8")
            entries.append(
                {
                    "directory": str(build),
                    "file": str(batch),
                    "arguments": [*flags, "-c", str(batch)],
                }
            )
    (folder / "compile_commands.json").write_text(json.dumps(entries))


if __name__ == "__main__":
    main()
