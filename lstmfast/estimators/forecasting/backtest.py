"""Forecasts from a rolling cutoff, beside naive ones."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from ...checks import Array, check_count, check_number
from ..tables import Roles, Series
from .columns import side_by_side, tracks
from .windows import Panel, Shape, fill


@dataclasses.dataclass(frozen=True, repr=False)
class Backtest:
    """A row for each series and cutoff. Printing it gives a table of `scores`.

    series, cutoffs: each row's series (its id or number) and the time of its last known step.
    actual, lower, upper: (rows, horizon, targets), with NaN where an actual value is missing.
    forecasts: the same for each of "forecaster", "naive" (the last value) and "seasonal naive".
    forecaster: the copy that was fitted last.
    """

    series: list[Any]
    cutoffs: list[Any]
    actual: Array
    forecasts: dict[str, Array]
    lower: Array
    upper: Array
    forecaster: BaseEstimator

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each method's "mae", "rmse" and "smape" (in percent), over all the actual values."""
        present = ~np.isnan(self.actual)
        actual, scores = self.actual[present], {}
        for name, forecast in self.forecasts.items():
            errors = np.abs(forecast[present] - actual)
            sizes = np.abs(forecast[present]) + np.abs(actual)
            scores[name] = {
                "mae": float(errors.mean()),
                "rmse": float(np.sqrt(np.mean(errors**2))),
                "smape": float(200 * np.mean(errors / np.where(sizes > 0, sizes, 1))),
            }
        return scores

    @property
    def coverage(self) -> float:
        """The share of actual values within the interval."""
        inside = (self.lower <= self.actual) & (self.actual <= self.upper)
        return float(inside[~np.isnan(self.actual)].mean())

    def __repr__(self) -> str:
        lines = [f"{'':16}{'MAE':>11}{'RMSE':>11}{'sMAPE':>11}"]
        for name, scores in self.scores.items():
            lines.append(f"{name:16}" + "".join(f"{score:11.4g}" for score in scores.values()))
        lines.append(
            f"{len(self.actual)} forecasts, season {self.forecaster.season_}; "
            f"the interval held {self.coverage:.1%} of the values"
        )
        return "\n".join(lines)


def run_backtest(
    template: BaseEstimator,
    y: Any,
    test_size: float,
    stride: int,
    retrain_every: int | None,
    coverage: float,
) -> Backtest:
    fresh = clone(template)
    fresh._check_options()
    series, form = fresh._read("y", y)
    levels = fresh._bounds(coverage)
    # All series share each cutoff, or one could be trained on another's future.
    dated = [one.times for one in series if one.times is not None]
    if len(dated) < len(series) or len({times.dtype.kind for times in dated}) > 1:
        dated = [np.arange(-one.steps, 0) for one in series]
    timeline = np.unique(np.concatenate(dated))
    cutoffs = timeline[_positions(len(timeline), test_size, fresh.horizon, stride)]
    size = len(cutoffs) if retrain_every is None else check_count("retrain_every", retrain_every)

    names, stamps, blocks = [], [], []
    for first in range(0, len(cutoffs), size):
        known = [times.searchsorted(cutoffs[first : first + size]) for times in dated]
        seen = [one.head(steps[0]) for one, steps in zip(series, known, strict=True) if steps[0]]
        forecaster = clone(fresh)._fit(seen, form)
        for number, (one, steps) in enumerate(zip(series, known, strict=True)):
            steps = np.unique(steps[(steps > 0) & (steps <= one.steps - fresh.horizon)])
            if len(steps):
                blocks.append(_forecasts(forecaster, one, steps, levels))
                names += [number if one.id is None else one.id] * len(steps)
                stamps += one.stamps()[steps - 1].tolist()
    if len({block.shape[-1] for block in blocks}) != 1:
        raise ValueError("y must have series that reach the test part, with equally many targets")
    actual, naive, seasonal, point, lower, upper = np.concatenate(blocks, axis=1)
    forecasts = {"forecaster": point, "naive": naive, "seasonal naive": seasonal}
    return Backtest(names, stamps, actual, forecasts, lower, upper, forecaster)


def _positions(steps: int, test_size: float, horizon: int, stride: int) -> Array:
    """Of the first step after each cutoff."""
    if isinstance(test_size, numbers.Integral):
        start = steps - check_count("test_size", test_size)
    else:
        start = int(round(steps * (1 - check_number("test_size", test_size, above=0, below=1)), 6))
    if not 0 < start <= steps - horizon:
        raise ValueError(
            f"test_size must cover the horizon of {horizon} steps and leave some to train on, "
            f"got {steps - start} of {steps}"
        )
    return np.arange(start, steps - horizon + 1, check_count("stride", stride))


def _forecasts(forecaster: BaseEstimator, one: Series, steps: Array, levels: list[float]) -> Array:
    """(actual, naive, seasonal naive, forecast, lower, upper) × (cutoffs, horizon, targets)."""
    shape, found = Shape(*forecaster.shape_), []
    # The seasonal naive forecast may look further back than the forecaster.
    reach = max(shape.window, shape.season)
    for track in tracks(Roles(*forecaster.roles_), one)[1]:
        panel, parts = Panel([track], shape._replace(window=reach)), []
        for spans, _ in panel.spans(panel.starts[0] + steps):
            before, actual = np.split(spans[..., : shape.targets], [reach], axis=1)
            # Nobody is scored where the forecaster would refuse an empty window.
            blind = np.isnan(before[:, -shape.window :]).all(axis=1, keepdims=True)
            before = fill(before, shape.season)
            naive = before[:, np.full(shape.horizon, -1)]
            seasonal = before[:, np.arange(shape.horizon) % shape.season - shape.season]
            lines = forecaster._forecast(spans[:, reach - shape.window :], levels)
            parts.append(np.stack([np.where(blind, np.nan, actual), naive, seasonal, *lines]))
        found.append(np.concatenate(parts, axis=1))
    return side_by_side(np.array(found))
