"""A ridge regression on the scaled window, which the network's forecast may be blended with.

It helps on long series with steady dynamics, and where one column leads another.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...layers import Dense
from .holes import fill, moments
from .panel import Cutoffs, Panel, Windows

MOST_FEATURES, MOST_WINDOWS = 768, 20_000
FOLDS, LONGEST_WINDOW = 5, 512
# As shares of a feature's mean square.
PENALTIES = np.logspace(-7, 1.5, 18)
# A window is constant if it varies by less than this share of its level.
FLAT = 1e-13
# Keeps the jump that may follow a nearly constant window within float32.
LARGEST_SCALED = 1e6


class Linear(NamedTuple):
    dense: Dense
    window: int
    season: int

    def forecast(self, windows: Windows) -> Array:
        """(windows, the steps that it was fitted for, targets)."""
        windows = windows.last(self.window)
        scaled, centre, spread = scale(windows.targets, self.season)
        forecast: Array = centre + spread * self.forecast_scaled(windows._replace(targets=scaled))
        return forecast

    def forecast_scaled(self, windows: Windows) -> Array:
        count, _, targets = windows.targets.shape
        return np.reshape(self.dense(_features(windows))[0], (count, -1, targets))


class Sums(NamedTuple):
    """Of products over some windows, which is all that a regression needs of them."""

    gram: Array
    cross: Array


def scale(history: Array, season: int) -> tuple[Array, Array, Array]:
    """Filled and standardised, with each window's mean and deviation, which is 0 if it is flat."""
    history = fill(history, season)
    centre, spread = moments(history)
    spread *= spread > FLAT * np.abs(centre)
    return _apply(history, centre, spread), centre, spread


def choose_window(steps: int, horizon: int, seasons: tuple[int, ...]) -> int:
    """A few horizons and seasons, if that leaves most of a series of `steps` to learn from."""
    wanted = min(max(72, 4 * horizon, *(4 * season for season in seasons)), LONGEST_WINDOW)
    return max(min(wanted, max(steps // 3, *seasons[:1], 2)), 2)


def fit_linear(
    panel: Panel, window: int, horizon: int, season: int, rng: np.random.Generator
) -> Linear | None:
    """None if the series are too short. Cross-validation over blocks of time picks the penalty."""
    first, end = panel.observed()
    low = first + np.clip((end - horizon - first) // 2, 2, window)
    cutoffs = panel.sample(low, end - horizon, MOST_WINDOWS, rng)
    if len(cutoffs.ends) < 2:
        return None
    whole = panel.windows(panel.ends(), MOST_WINDOWS, 0)
    deviations = np.empty((len(first), 1, panel.targets.shape[1]))
    for rows, windows in whole:
        deviations[rows] = moments(windows.targets)[1]
    deviations[deviations == 0] = 1
    blocks = np.array_split(np.arange(len(cutoffs.ends)), min(FOLDS, len(cutoffs.ends)))
    folds = [
        _sum(panel, cutoffs.take(rows), deviations, window, horizon, season) for rows in blocks
    ]
    gram, cross = (np.sum(part, axis=0) for part in zip(*folds, strict=True))
    penalties = PENALTIES * (gram.trace() / len(gram) or 1)
    errors = np.zeros(len(penalties))
    for own in folds:
        values, vectors = np.linalg.eigh(gram - own.gram)
        rest = vectors.T @ (cross - own.cross)
        # The fold's squared error is a quadratic form in each direction's shrinkage.
        shrink = 1 / (values + penalties[:, None])
        square = (vectors.T @ own.gram @ vectors) * (rest @ rest.T)
        errors += ((shrink @ square - 2 * (rest * (vectors.T @ own.cross)).sum(1)) * shrink).sum(1)
    weight = np.linalg.solve(gram + penalties[errors.argmin()] * np.eye(len(gram)), cross)
    return Linear(Dense(*weight.shape, bias=False, parameters={"weight": weight.T}), window, season)


def _sum(
    panel: Panel, cutoffs: Cutoffs, deviations: Array, window: int, horizon: int, season: int
) -> Sums:
    gram = cross = np.zeros(())
    for rows, windows in panel.windows(cutoffs, window, horizon):
        windows, own = windows.last(window), cutoffs.take(rows)
        scaled, centre, spread = scale(windows.targets, season)
        actual = panel.actual(own, horizon)
        filled = fill(np.concatenate([windows.targets, actual], axis=1), min(season, window))
        # Undo the scaling within a series, or its calmest windows would have the largest errors.
        weights = (spread / deviations[own.tracks]).min(axis=2)
        weights *= 1 - np.isnan(actual).mean(axis=(1, 2))[:, None]
        features = _features(windows._replace(targets=scaled)) * weights
        goals = _apply(filled[:, window:], centre, spread).reshape(len(rows), -1) * weights
        gram, cross = gram + features.T @ features, cross + features.T @ goals
    return Sums(gram, cross)


def _apply(values: Array, centre: Array, spread: Array) -> Array:
    scaled = (values - centre) / np.where(spread > 0, spread, np.inf)
    return np.asarray(scaled.clip(-LARGEST_SCALED, LARGEST_SCALED), np.float32)


def _features(windows: Windows) -> Array:
    count, window, targets = windows.targets.shape
    reach = min(window, max(MOST_FEATURES // (targets + windows.past.shape[2]), 1))
    recent = np.concatenate([windows.targets, np.nan_to_num(windows.past)], axis=2)[:, -reach:]
    # A larger feature is penalised less: the latest value least, and old ones most.
    faded = recent * np.arange(reach, 0, -1, dtype=np.float32)[:, None] ** -0.25
    static, bias = np.nan_to_num(windows.static), np.full((count, 1), 0.3, np.float32)
    parts = faded.reshape(count, -1), 3 * recent[:, -1, :targets], static, bias
    return np.concatenate(parts, axis=1)
