"""The length of a series' cycle, and the window that follows from it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np

from ...checks import Array
from .windows import fill

LONGEST = 512
EXAMINED_SERIES, EXAMINED_STEPS = 15, 4096


def find_season(series: Sequence[Array]) -> int:
    """The commonest season among some of these (time, targets) arrays; 1 if they have none."""
    columns = [column for values in series for column in values.T]
    some = columns[:: -(-len(columns) // EXAMINED_SERIES)]
    return statistics.mode([season for c in some if (season := _season(c)) > 1] or [1])


def choose_window(steps: int, horizon: int, season: int) -> int:
    """A few horizons and seasons, if that leaves most of a series of `steps` to learn from."""
    wanted = min(max(72, 3 * horizon, 4 * season), LONGEST)
    return max(min(wanted, max(steps // 3, season)), 2)


def _season(values: Array) -> int:
    """The first deep dip in the variance of the changes over each lag, which a trend spares."""
    if len(present := np.flatnonzero(~np.isnan(values))) < 8:
        return 1
    values = values[present[0] : present[-1] + 1][-EXAMINED_STEPS:]
    values = fill(values[None, :, None], 1).ravel()
    longest = min(len(values) // 2, LONGEST)
    variances = np.array([np.var(values[lag:] - values[:-lag]) for lag in range(1, longest + 2)])
    if variances.max() <= 1e-20 * np.mean(values**2):
        return 1
    depths = 1 - variances / np.maximum.accumulate(variances).clip(1e-9 * variances.max())
    # Noise alone makes shallow dips, the deeper the fewer pairs or cycles a lag has.
    lags = np.arange(1, len(depths) + 1)
    chance = np.sqrt(np.maximum(64 / (len(values) - lags), lags / len(values)))
    clear = depths > np.clip(chance, 0.15, 0.6)
    dips = [
        lag
        for lag in range(2, longest + 1)
        if clear[lag - 1]
        and variances[lag - 1] <= variances[lag - 2 - lag // 4 : lag + 1 + lag // 4].min()
    ]
    deepest = max((depths[lag - 1] for lag in dips), default=0)
    return next((lag for lag in dips if depths[lag - 1] >= 0.85 * deepest), 1)
