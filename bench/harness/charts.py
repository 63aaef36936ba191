"""Charts of ratios: a bar for each case, or a row of dots for each regime."""

from itertools import product
from pathlib import Path
from typing import Any

from bench.cases.recurrent import CELLS
from bench.harness.report import times
from bench.harness.results import Result
from bench.harness.summary import Row


def _axes(height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(9, height), layout="constrained").subplots()


def _finish(axes: Any, labels: list[str], title: str, path: Path) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.07, y=0.02)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="the peer's time over lstmfast's", title=title)
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path, dpi=130)


def draw_cases(results: list[Result], cpu: str, path: Path) -> None:
    raced = [result for result in results if result.ratio()]
    labels = list(dict.fromkeys(result.title for result in raced))
    counts = sorted({result.threads for result in raced})
    axes = _axes(1.8 + 0.18 * len(labels) * len(counts))
    for k, threads in enumerate(counts):
        group, height = [r for r in raced if r.threads == threads], 0.8 / len(counts)
        rows = [labels.index(result.title) - 0.4 + (k + 0.5) * height for result in group]
        ratios = [result.ratio() for result in group]
        lengths = [ratio - 1 for ratio in ratios]
        bars = axes.barh(rows, lengths, height, left=1, label=f"{threads} thread(s)")
        axes.bar_label(bars, [times(ratio) for ratio in ratios], padding=2, fontsize=8)
    axes.set_ylabel("batch, time, input, hidden")
    _finish(axes, labels, f"Against the fastest peer\n{cpu}", path)


def draw_regimes(summary: list[Row], cpu: str, path: Path) -> None:
    axes, places = _axes(1.8 + 0.5 * len(summary)), range(len(summary))
    floors, widths = [r["floor"] for r in summary], [r["target"] - r["floor"] for r in summary]
    axes.barh(places, widths, 0.8, floors, color="0.87", label="from the floor to the target mean")
    counts = sorted({point["threads"] for row in summary for point in row["points"]})
    for k, (cell, threads) in enumerate(kinds := list(product(CELLS, counts))):
        dots = [
            (point["ratio"], place + 0.7 * ((k + 0.5) / len(kinds) - 0.5))
            for place, row in enumerate(summary)
            for point in row["points"]
            if (point["cell"], point["threads"]) == (cell, threads)
        ]
        if dots:
            label = f"{cell.upper()}, {threads} thread(s)"
            style = {"color": f"C{CELLS.index(cell)}", "marker": "o^sD"[counts.index(threads) % 4]}
            axes.scatter(*zip(*dots, strict=True), 12, label=label, **style)
    means = [row["mean"] for row in summary]
    axes.scatter(means, places, 500, "black", "|", linewidths=2, label="geometric mean")
    labels = [f"{row['regime'].replace('`', '')}\nagainst {row['against']}" for row in summary]
    _finish(axes, labels, f"A dot for each random shape\n{cpu}", path)
