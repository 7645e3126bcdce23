"""A hash of the sources, which tells whether an earlier result still holds."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from .options import ROOT
from .results import PROGRESS


def is_source_folder(folder: Path) -> bool:
    is_build = folder.parent == ROOT and folder.name.partition("-")[0] == "build"
    has_results = (folder / PROGRESS).exists()
    return not (is_build or has_results or folder.name.startswith((".", "__pycache__")))


def source_files() -> Iterator[Path]:
    """Leaves out the manual, and the other files of the root, where users put their logs."""
    yield ROOT / "CMakeLists.txt"
    for parent, folders, files in os.walk(ROOT):
        folders[:] = [name for name in folders if is_source_folder(Path(parent, name))]
        if Path(parent) != ROOT:
            yield from (Path(parent, name) for name in files if not name.endswith(".md"))


def sources_hash() -> str:
    """Reads contents, since a copy of the tree may have new dates and no git history."""
    total = hashlib.sha256()
    for path in sorted(filter(Path.is_file, source_files())):
        total.update(os.fsencode(path.relative_to(ROOT)))
        total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:16]
