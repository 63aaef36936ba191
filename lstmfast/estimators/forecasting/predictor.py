"""A fitted model's forecasts from any cutoffs of a panel, under the forecaster's options."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ..tables import Series
from .legacy import LegacyModel
from .model import Model
from .panel import Cutoffs, Panel, Windows


class Predictor(NamedTuple):
    model: Model | LegacyModel
    window: int
    horizon: int
    loss: str
    allow_negative: bool

    @property
    def longest_gap(self) -> int:
        """A series that has had no value for this many steps is discontinued."""
        if isinstance(self.model, LegacyModel):
            return self.window
        return min(max(3 * self.horizon, 4 * self.model.season, 36), self.window)

    def forecast(
        self, panel: Panel, cutoffs: Cutoffs, levels: list[float], ahead: Array | None = None
    ) -> Array:
        """The forecast and then each quantile: (1 + levels, cutoffs, horizon, targets).

        `ahead` has each series' future covariates over the horizon, if the panel ends before it.
        """
        lines = np.empty((1 + len(levels), len(cutoffs.ends), self.horizon, panel.targets.shape[1]))
        for rows, windows in panel.windows(cutoffs, self.window, self.horizon):
            if ahead is not None:
                windows.future[:, -self.horizon :] = ahead[panel.owners[cutoffs.tracks[rows]]]
            lines[:, rows] = self.lines(windows, levels)
        return lines

    def lines(self, windows: Windows, levels: list[float]) -> Array:
        """The same for windows that are already cut. A discontinued target gets NaN."""
        lines = self.model.lines(windows, self.horizon, levels, self.loss, self.allow_negative)
        ended = np.isnan(windows.targets[:, -self.longest_gap :]).all(axis=1, keepdims=True)
        return np.where(ended, np.nan, lines)


def report_discontinued(ended: Array, panel: Panel, tails: list[Series], steps: int) -> None:
    """`ended` is (tracks, targets). One such series is an error only if there is no other."""
    if not len(places := np.argwhere(ended)):
        return
    track, target = places[0]
    tail = tails[panel.owners[track]]
    name = list(tail.columns)[panel.column(track, target)]
    message = (
        f"{tail.label} has nothing to forecast from: column {name!r} is missing in all of its last "
        f"{min(steps, tail.steps)} steps"
    )
    if ended.all():
        raise ValueError(message)
    others = f", as are those of {len(places) - 1} more" * (len(places) > 1)
    warnings.warn(f"{message}, so its forecast is NaN{others}", stacklevel=5)
