"""A picture of a forecast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...checks import Array
from ...extras import require
from ..tables import Series


def plot_forecast(tail: Series, name: Any, lines: Sequence[Array], coverage: float, ax: Any) -> Any:
    if ax is None:
        require("matplotlib", "plot", "plotting")
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(9, 4), layout="constrained")[1]
    forecast, lower, upper = lines
    before, after = (
        times.to_timestamp() if hasattr(times, "to_timestamp") else times
        for times in (tail.stamps(), tail.stamps(len(forecast)))
    )
    ax.plot(before, tail.columns[name], color="0.25", label="history")
    (line,) = ax.plot(after, forecast, marker=".", label="forecast")
    label = f"{100 * coverage:g}% interval"
    ax.fill_between(after, lower, upper, color=line.get_color(), alpha=0.2, lw=0, label=label)
    ax.set_ylabel(name if isinstance(name, str) else "")
    ax.set_title("" if tail.id is None else str(tail.id))
    ax.legend()
    return ax
