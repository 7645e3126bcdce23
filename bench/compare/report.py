"""Formats the results as Markdown tables and as a plot."""

from pathlib import Path

from .implementations import OURS
from .suites import Table
from .timing import Comparison, Timing


def peers_of(comparison: Comparison) -> dict[str, list[Timing]]:
    """The timings of each implementation but ours, one for each of its variants."""
    peers: dict[str, list[Timing]] = {}
    for name, timing in comparison.timings.items():
        if name != OURS:
            peers.setdefault(name.split(",")[0], []).append(timing)
    return peers


def fastest(variants: list[Timing]) -> Timing:
    return min(variants, key=lambda timing: timing.median)


def ratios(comparison: Comparison, peer: Timing) -> tuple[float, float, float]:
    """The peer's median over ours, and the least and greatest ratio within a round."""
    ours = comparison.timings[OURS]
    each = [theirs / mine for theirs, mine in zip(peer.seconds, ours.seconds, strict=True)]
    return peer.median / ours.median, min(each), max(each)


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def time_row(comparison: Comparison) -> list[str]:
    ours = comparison.timings[OURS]
    spread = (max(ours.seconds) - min(ours.seconds)) / ours.median
    row = [comparison.label, f"{duration(ours.median)} (spread {spread:.0%})"]
    for variants in peers_of(comparison).values():
        ratio, least, most = map(figure, ratios(comparison, fastest(variants)))
        row.append(f"{duration(fastest(variants).median)}: **{ratio}x** ({least} to {most})")
    return row


def memory_row(comparison: Comparison) -> list[str]:
    def cell(timing: Timing) -> str:
        return f"{timing.peak_bytes / 1e6:.0f} MB ({timing.idle_bytes / 1e6:.0f} idle)"

    ours = comparison.timings[OURS]
    leanest = [
        min(variants, key=lambda variant: variant.peak_bytes)
        for variants in peers_of(comparison).values()
    ]
    grown = ours.peak_bytes - ours.idle_bytes
    shares = [
        f"{cell(peer)}: ours is **{ours.peak_bytes / peer.peak_bytes:.2f}x**, "
        f"or {grown / (peer.peak_bytes - peer.idle_bytes):.2f}x above idle"
        for peer in leanest
    ]
    return [f"{comparison.label}: peak memory", cell(ours), *shares]


def total_memory_row(comparison: Comparison) -> list[str]:
    ours = comparison.timings[OURS].total_bytes
    leanest = [min(one.total_bytes for one in peer) for peer in peers_of(comparison).values()]
    shares = [f"{peer / 1e6:.0f} MB: ours is **{ours / peer:.2f}x**" for peer in leanest]
    return [f"{comparison.label}: all ranks, above idle", f"{ours / 1e6:.0f} MB", *shares]


def format_table(table: Table) -> str:
    title, comparisons = table
    rows = [time_row(comparison) for comparison in comparisons]
    rows += [memory_row(comparison) for comparison in comparisons if comparison.shows_memory]
    rows += [total_memory_row(one) for one in comparisons if one.shows_total_memory]
    return markdown([title, OURS, *peers_of(comparisons[0])], rows)


def format_instructions(counts: dict[str, tuple[int, int]]) -> str:
    rows = [
        [label, f"{ours:,}", f"{stock:,}", f"{ours / stock - 1:+.1%}"]
        for label, (ours, stock) in counts.items()
    ]
    return markdown(
        ["instructions of 10 passes", "a group of one", "torch::nn", "difference"], rows
    )


def plot(tables: list[Table], path: Path) -> None:
    """A bar for each comparison: the time of the fastest other library over ours."""
    from matplotlib.figure import Figure  # the tables do not need it

    bars = []
    for title, comparisons in tables:
        for comparison in comparisons:
            peers = {
                name: fastest(variants)
                for name, variants in peers_of(comparison).items()
                if name[0].isupper()
            }
            if peers:
                name = min(peers, key=lambda one: peers[one].median)
                bars.append(
                    (f"{title}, {comparison.label}", name, *ratios(comparison, peers[name]))
                )
    picture = Figure(figsize=(10, 1 + 0.25 * len(bars)), layout="constrained")
    axes = picture.subplots()
    for name in dict.fromkeys(bar[1] for bar in bars):
        places = [i for i, bar in enumerate(bars) if bar[1] == name]
        axes.barh(places, [bars[i][2] for i in places], label=name)
    axes.hlines(
        range(len(bars)), [bar[3] for bar in bars], [bar[4] for bar in bars], "black", linewidth=1
    )
    axes.set_yticks(range(len(bars)), [bar[0] for bar in bars], fontsize=8)
    axes.axvline(1, color="black", linestyle=":")
    axes.set_xlabel("the fastest peer's time over Shardwise's; lines span the rounds")
    axes.margins(y=0.01)
    axes.invert_yaxis()
    if bars:
        axes.legend()
    picture.savefig(path, dpi=90)
