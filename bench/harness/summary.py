"""Sums results up for each regime, beside its targets."""

from statistics import geometric_mean
from typing import Any

from bench.cases.recurrent import CELLS
from bench.cases.regimes import REGIMES, Regime
from bench.contestants import FLOAT_PEERS, OURS
from bench.harness.report import print_markdown, times
from bench.harness.results import Result

Row = dict[str, Any]


def _row(regime: Regime, results: list[Result]) -> Row:
    points = [
        {
            "title": result.title,
            "cell": result.case.cell,
            "threads": result.threads,
            "ratio": result.ratio(regime.against),
            "share_of_limit": result.share_of_limit,
        }
        for result in results
    ]
    ratios = [point["ratio"] for point in points]
    mean, worst = geometric_mean(ratios), min(ratios)
    largest = max((result.peak_bytes for result in results), key=lambda peaks: peaks.get(OURS, 0))
    rivals = [regime.against] if regime.against else FLOAT_PEERS
    return {
        "regime": regime.name,
        "against": regime.against or "the fastest peer",
        "mean": mean,
        "worst": worst,
        "target": regime.mean,
        "floor": regime.floor,
        "met": mean >= regime.mean and worst >= regime.floor,
        "peak_bytes": {name: largest[name] for name in (OURS, *rivals) if name in largest},
        "points": points,
    }


def summarize(results: list[Result]) -> list[Row]:
    """A row for each regime that holds any result. Memory is that of lstmfast's largest case."""
    return [
        _row(regime, held)
        for regime in REGIMES.values()
        if (held := [r for r in results if regime.holds(r.case) and r.ratio(regime.against)])
    ]


def _cells(row: Row) -> dict[str, str]:
    def mean_of(key: str, value: Any) -> str:
        ratios = [point["ratio"] for point in row["points"] if point[key] == value]
        return times(geometric_mean(ratios) if ratios else None)

    shares = [point["share_of_limit"] for point in row["points"]]
    peaks = {name: f"{size / 1e6:.1f}" for name, size in row["peak_bytes"].items()}
    return {
        "regime": row["regime"],
        "against": row["against"],
        "mean": times(row["mean"]),
        "worst": times(row["worst"]),
        "target, floor": f"{row['target']}×, {row['floor']}×",
        "met": "yes" if row["met"] else "**no**",
        "LSTM, GRU": ", ".join(mean_of("cell", cell) for cell in CELLS),
        "of the limit (best)": f"{geometric_mean(shares):.0%} ({max(shares):.0%})",
        "peak MB": peaks.pop(OURS, "-"),
        "the peers' peak MB": ", ".join(map(" ".join, peaks.items())) or "-",
    }


def print_table(summary: list[Row]) -> None:
    print_markdown([_cells(row) for row in summary])
