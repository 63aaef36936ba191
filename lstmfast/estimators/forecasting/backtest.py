"""Forecasts from a rolling cutoff, beside naive ones."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from ...checks import Array, check_count, check_number
from ..tables import Roles, Series
from .holes import fill
from .panel import Cutoffs, Panel
from .wild import Found, clean, clean_panel, warn_of

NAIVE = ("naive", "seasonal naive", "long seasonal naive")


@dataclasses.dataclass(frozen=True, repr=False)
class Backtest:
    """A row for each series and cutoff. Printing it gives a table of `scores`.

    series, cutoffs: each row's series (its id or number) and the time of its last known step.
    actual, lower, upper: (rows, horizon, targets), with NaN where an actual value is missing.
    forecasts: the same for each of "forecaster", "naive" (the last value) and "seasonal naive",
        and with a second season for "long seasonal naive".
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
        lines = [f"{'':20}{'MAE':>11}{'RMSE':>11}{'sMAPE':>11}"]
        for name, scores in self.scores.items():
            lines.append(f"{name:20}" + "".join(f"{score:11.4g}" for score in scores.values()))
        seasons = " and ".join(map(str, self.forecaster.seasons_ or [1]))
        lines.append(
            f"{len(self.actual)} forecasts, season {seasons}; "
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
        ends = []
        for number, (one, steps) in enumerate(zip(series, known, strict=True)):
            ends.append(np.unique(steps[(steps > 0) & (steps <= one.steps - fresh.horizon)]))
            names += [number if one.id is None else one.id] * len(ends[-1])
            stamps += one.stamps()[ends[-1] - 1].tolist()
        if any(map(len, ends)):
            blocks.append(_forecasts(forecaster, series, ends, levels))
    if not blocks:
        raise ValueError("y must have series that reach the test part")
    lines = {
        name: np.concatenate([block[name] for block in blocks])
        for name in blocks[0]
        if all(name in block for block in blocks)
    }
    actual, lower, upper = (lines.pop(name) for name in ("actual", "lower", "upper"))
    return Backtest(names, stamps, actual, lines, lower, upper, forecaster)


def run_score(forecaster: BaseEstimator, y: Any) -> float:
    """Minus the mean absolute error on `y`, which goes on from the training data."""
    tails, earlier, _ = forecaster._training_data()
    series, horizon = forecaster._read("y", y)[0], forecaster.horizon
    own, later = _match(series, tails), Panel.of(series, Roles(*forecaster.roles_))
    if (np.bincount(later.owners) != np.bincount(earlier.owners)[own]).any():
        raise ValueError("y must have the targets of the training data")
    gaps = [_gap(tails[k], one, forecaster.window_) for k, one in zip(own, series, strict=True)]
    panel = earlier.followed_by(later, own, gaps)
    counts = -(-later.lengths // horizon)
    ends = [
        np.arange(end - n, end, horizon)
        for end, n in zip(panel.lengths, later.lengths, strict=True)
    ]
    cutoffs = Cutoffs(np.arange(len(counts)).repeat(counts), np.concatenate(ends))
    if not forecaster.keep_outliers:
        # What is scored is cleaned too, or one glitch would decide a search.
        panel = clean_panel(panel, forecaster.seasons_)[0]
    forecast = forecaster._predictor().forecast(panel, cutoffs, [])[0]
    errors = np.abs(forecast - panel.actual(cutoffs, horizon))
    if np.isnan(errors).all():
        raise ValueError("y must have values that can be forecast, but all are missing")
    return -float(np.nanmean(errors))


def _match(series: list[Series], tails: list[Series]) -> list[int]:
    """Which of the training data's series each one continues."""
    if series[0].id is None or tails[0].id is None:
        if len(series) != len(tails):
            raise ValueError(f"y must continue all {len(tails)} series, but has {len(series)}")
        return list(range(len(tails)))
    numbers = {tail.id: number for number, tail in enumerate(tails)}
    if new := [one.id for one in series if one.id not in numbers]:
        raise ValueError(f"y must continue the training data, which lacks the series {new!r:.200}")
    return [numbers[one.id] for one in series]


def _gap(tail: Series, one: Series, most: int) -> int:
    """The steps between the two."""
    if tail.times is None or one.times is None:
        return 0
    start = one.head(2).stamps()
    for ahead in (2, most + 1):
        gap, *second = tail.stamps(ahead).get_indexer(start).tolist()
        if 0 <= gap < ahead - 1:
            if second and second != [gap + 1]:
                raise ValueError(
                    f"y must have the steps of the training data, but {one.label} goes from "
                    f"{start[0]} to {start[1]}; set freq if the times between are missing"
                )
            return int(gap)
    raise ValueError(
        f"y must follow the training data, which ends at {tail.stamps()[-1]}, but {one.label} "
        f"starts at {start[0]}; to score the end of one whole series, call backtest"
    )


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


def _forecasts(
    forecaster: BaseEstimator, series: list[Series], ends: list[Array], levels: list[float]
) -> dict[str, Array]:
    """What came and each forecast, as (cutoffs, horizon, targets), for each series' `ends`."""
    roles, horizon, seasons = Roles(*forecaster.roles_), forecaster.horizon, forecaster.seasons_
    panel, sizes = Panel.of(series, roles), np.array([*map(len, ends)])
    if len(counts := np.unique(np.bincount(panel.owners)[sizes > 0])) > 1:
        raise ValueError("the series of y must have equally many targets")
    firsts = panel.owners.searchsorted(np.arange(len(series))).repeat(sizes)
    tracks = (firsts[:, None] + np.arange(counts[0])).ravel()
    cutoffs = Cutoffs(tracks, np.concatenate(ends).repeat(counts[0]))

    actual, wild = panel.actual(cutoffs, horizon), []
    lags = dict(zip(NAIVE, (1, *(seasons or [1])), strict=False))
    lines = {name: np.empty_like(actual) for name in ("forecaster", "lower", "upper", *lags)}
    # The naive forecasts may look further back than the forecaster.
    reach = max(forecaster.window_, *lags.values())
    if not forecaster.keep_outliers and (panel.targets < 0).any():
        # A code such as -9999 before a window must not count as a negative value. Each span that
        # holds such a step ends before the window's cutoff.
        cleaned = clean_panel(panel, seasons, reach)[0]
        panel = panel._replace(first_negative=cleaned.first_negative)
    for rows, windows in panel.windows(cutoffs, reach, horizon):
        before = fill(
            windows.last(reach).targets[:, -max(72, 3 * max(lags.values())) :], forecaster.season_
        )
        for name, lag in lags.items():
            lines[name][rows] = before[:, np.arange(horizon) % lag - lag]
        if not forecaster.keep_outliers:
            # Each window is judged by itself, so that nothing after its cutoff counts.
            windows, found = clean(windows, seasons, *cutoffs.take(rows))
            wild.append(found)
        forecast = forecaster._predictor().lines(
            windows.last(min(windows.targets.shape[1], forecaster.window_)), levels
        )
        for name, line in zip(lines, forecast, strict=False):
            lines[name][rows] = line
    if wild:
        warn_of(Found.join(wild), panel, series, roles)
    # Nobody is scored where the forecaster had nothing to go on.
    lines["actual"] = np.where(np.isnan(lines["forecaster"]), np.nan, actual)
    return {
        name: line.reshape(len(firsts), counts[0], horizon, -1)
        .swapaxes(1, 2)
        .reshape(len(firsts), horizon, -1)
        for name, line in lines.items()
    }
