"""The linear effects of future covariates. They are taken out of a history, and put back after.

Changes are regressed on changes, as two trends would seem to explain each other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from .holes import mean_of_present
from .panel import Panel, Windows

# The most steps of one series that count.
LONGEST = 20_000


class Effects(NamedTuple):
    """Both are (future covariates, targets), in units of a series' usual change."""

    # What the panel's series have in common, and how far one of them is likely to differ.
    shared: Array
    latitude: Array

    @classmethod
    def fit(cls, panel: Panel, season: int) -> Effects:
        count = panel.future.shape[1]
        gram, cross = np.zeros((count, count)), np.zeros((count, panel.targets.shape[1]))
        rows = 1
        for _, windows in panel.windows(panel.ends(), LONGEST, 0):
            causes, moves, _, used = _changes(windows, season)
            gram += np.tensordot(causes, causes, ([0, 1], [0, 1]))
            cross += np.tensordot(causes, moves, ([0, 1], [0, 1]))
            rows += int(used.sum())
        # A covariate that only repeats the season has next to no changes left, and gets no effect.
        variances = gram.diagonal() / rows + 1e-6
        shared = np.linalg.solve(gram + np.diag(variances * (2 * count + 1e-4 * rows)), cross)
        return cls(shared, np.sqrt(shared**2 / 4 + 0.02 / (count * variances[:, None] + 0.01)))

    def within(self, windows: Windows, season: int) -> Array:
        """Over each window and its horizon: (windows, length + horizon, targets)."""
        causes, moves, sizes, used = _changes(windows, season)
        gram, rests = causes.swapaxes(1, 2) @ causes, moves - causes @ self.shared
        noises = (rests**2).sum(axis=1) / np.maximum(used.sum(axis=1), 1) + 1e-4
        cross = causes.swapaxes(1, 2) @ rests
        own = np.empty_like(cross)
        for target, latitude in enumerate(self.latitude.T):
            prior = np.diag(latitude**-2.0) * noises[:, target, None, None]
            own[..., target] = np.linalg.solve(gram + prior, cross[..., target, None])[..., 0]
        # Measured from each covariate's usual value, so that a day without an offer stays as it is.
        history = np.sort(windows.future[:, : windows.targets.shape[1]], axis=1)
        middle = (~np.isnan(history)).sum(axis=1, keepdims=True) // 2
        usual = np.take_along_axis(history, middle, axis=1)
        effects: Array = np.nan_to_num(windows.future - usual) @ (self.shared + own) * sizes
        return effects


def _changes(windows: Windows, season: int) -> tuple[Array, Array, Array, Array]:
    """Of the covariates, and of the targets in their usual size; that size; and which are known."""
    count, length, targets = windows.targets.shape
    both = np.diff(np.concatenate([windows.targets, windows.future[:, :length]], axis=2), axis=1)
    used: Any = ~np.isnan(both[..., :targets]).any(axis=2, keepdims=True)
    both = np.where(used, both, np.nan)
    # Each phase of the season has a usual change of its own, if there are cycles enough to tell.
    season = season if season < length else 1
    cycles = np.pad(both, [(0, 0), ((1 - length) % season, 0), (0, 0)], constant_values=np.nan)
    by_phase = mean_of_present(cycles.reshape(count, -1, season, both.shape[2]))[:, 0]
    seasonal = used.sum(axis=1, keepdims=True) >= 3 * season
    phases = np.arange(1 - length, 0) % season
    both -= np.where(seasonal, by_phase[:, phases], mean_of_present(both))
    sizes = np.sqrt(mean_of_present(both[..., :targets] ** 2))
    both = np.nan_to_num(both)
    return both[..., targets:], both[..., :targets] / np.where(sizes > 0, sizes, 1), sizes, used
