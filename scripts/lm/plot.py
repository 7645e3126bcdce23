"""Draws a fine-tuning run's loss from its log."""

import json
import os
from pathlib import Path

from .folder import InputError

FORMATS = [".png", ".svg", ".pdf"]


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--plot {path}: give a name that ends in {', '.join(FORMATS)}")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--plot {path} cannot be written; give a file in a writable folder")


def plot_log(log: Path, path: Path) -> None:
    """Does nothing if the run has logged nothing."""
    text = log.read_text(errors="replace") if log.is_file() else ""
    if not text.startswith('{"step":'):
        return
    from matplotlib.figure import Figure  # which takes a second
    from matplotlib.ticker import MaxNLocator

    entries = [json.loads(line) for line in text.split("\n")[:-1]]
    picture = Figure(figsize=(8, 4.5), layout="constrained")
    axes = picture.subplots()
    for key, label, style in [("loss", "training", "-"), ("validation_loss", "validation", "o-")]:
        if points := [(entry["step"], entry[key]) for entry in entries if key in entry]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=120)
