"""A fitted forecaster as a function of windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from .distribution import summarise
from .effects import Effects
from .inputs import as_rows, follow, read_inputs
from .linear import Linear
from .network import LEVELS, MEDIAN, Network
from .panel import Windows
from .regimes import is_compound, level_with_the_present
from .scales import combine, is_positive

# A pattern is exact if so many changes follow it to within this share of the series' range.
EXACT_STEPS, EXACT = 10, 1e-9


class Model(NamedTuple):
    network: Network
    window: int
    seasons: tuple[int, ...]
    effects: Effects | None = None
    linear: Linear | None = None
    # The network's share of the blend with `linear`, and a factor on the intervals' width.
    weight: float = 1.0
    stretch: float = 1.0

    @property
    def season(self) -> int:
        return min(self.seasons, default=1)

    def lines(
        self, windows: Windows, horizon: int, levels: Sequence[float], loss: str, signed: bool
    ) -> Array:
        """The point forecast and then each quantile: (1 + levels, windows, horizon, targets).

        Unless `signed`, a target that was never negative stays so.
        """
        windows = windows._replace(signed=windows.signed | signed)
        forecast = self.blend(*self.parts(windows, horizon))
        return summarise(forecast, find_floors(windows), loss, levels)

    def parts(
        self, windows: Windows, horizon: int, forecast: Array | None = None
    ) -> tuple[Array, Array]:
        """The network's (windows, horizon, targets, 1 + LEVELS), and the shift to the regression's.

        The shift is 0 beyond the horizon that the regression was fitted for.
        """
        windows, effects = self.without_effects(windows, horizon)
        if forecast is None:
            forecast = self._run_network(windows, horizon) + effects[..., None]
        shift = np.zeros(forecast.shape[:3])
        if self.linear is not None:
            linear = self.linear.forecast(windows)[:, :horizon]
            shift[:, : linear.shape[1]] = (
                linear + (effects - forecast[..., 0])[:, : linear.shape[1]]
            )
        return forecast, shift

    def blend(self, forecast: Array, shift: Array) -> Array:
        if (self.weight, self.stretch) == (1, 1):
            return forecast
        median = forecast[..., MEDIAN, None]
        quantiles = median + self.stretch * (forecast[..., 1:] - median)
        blend: Array = np.concatenate([forecast[..., :1], quantiles], axis=-1)
        return blend + (1 - self.weight) * shift[..., None]

    def without_effects(self, windows: Windows, horizon: int) -> tuple[Windows, Array]:
        """The windows less the future covariates' effects, and the effects over the horizon."""
        if self.effects is None:
            return windows, np.zeros((1, horizon, 1))
        effects = self.effects.within(windows, self.season)
        before, after = np.split(effects, [windows.targets.shape[1]], axis=1)
        return windows._replace(targets=windows.targets - before), after

    def _run_network(self, windows: Windows, horizon: int) -> Array:
        """Each window is read from its first value to its last. Missing ones after it are leads."""
        count, length, targets = windows.targets.shape
        found = np.full((count, horizon, targets, 1 + len(LEVELS)), np.nan)
        missing = np.isnan(windows.targets)
        present: Any = ~missing.all(axis=2)
        extents = np.column_stack(
            [present.argmax(axis=1), length - present[:, ::-1].argmax(axis=1)]
        )
        for start, stop in set(map(tuple, extents[present.any(axis=1)].tolist())):
            rows = np.flatnonzero((extents == (start, stop)).all(axis=1) & present.any(axis=1))
            ahead = length - stop + np.arange(1, horizon + 1)
            forecast = self._on_both_scales(windows.part(rows, start, stop), ahead)
            found[rows] = forecast.reshape(len(rows), targets, horizon, -1).swapaxes(1, 2)
        found.swapaxes(1, 2)[missing.all(axis=1)] = np.nan
        return found

    def _on_both_scales(self, windows: Windows, ahead: Array) -> Array:
        """(windows × targets, ahead, 1 + LEVELS). Positive windows are read twice in one batch."""
        count, known, targets = windows.targets.shape
        positive = is_positive(windows)
        both = windows.part(np.r_[:count, np.flatnonzero(positive)], 0, known)
        history, rows = as_rows(both.targets), count * targets
        logged = np.arange(len(history)) >= rows
        # A future covariate may have caused the shift, and may undo it.
        if not windows.future.shape[2]:
            history = level_with_the_present(history, self.seasons)
        features = follow(history, self.seasons, known, logged, fade=True)
        each_ahead = np.tile(ahead, (len(history), 1, 1))
        steps, leads = read_inputs(self.network, features, both, known, each_ahead)
        forecast = self.network.forecast(self.network.encoder(steps)[0][:, -1:], leads)
        forecast[..., 1:].sort(axis=-1)
        forecast = (leads.baseline[..., None] + leads.unit[..., None] * forecast)[:, 0]
        plain, twice = forecast[:rows], positive.repeat(targets)
        plain[twice] = combine(plain[twice], forecast[rows:], is_compound(history[rows:]))
        _continue_exactly(plain, history[:rows], ahead, self.seasons)
        return np.asarray(plain)


def find_floors(windows: Windows) -> Array:
    """(windows, 1, targets): 0 for a target that was never negative, and otherwise -inf."""
    return np.where(windows.signed | (windows.targets < 0).any(axis=1), -np.inf, 0)[:, None]


def _continue_exactly(
    forecast: Array, history: Array, ahead: Array, seasons: tuple[int, ...]
) -> None:
    """Overwrites the forecasts of rows that are a straight line and a cycle, without any noise."""
    for lag in (1, *seasons):
        if history.shape[1] >= lag + max(lag, EXACT_STEPS):
            rises = history[:, lag:] - history[:, :-lag]
            rows = np.ptp(rises, axis=1) < EXACT * np.ptp(history, axis=1)
            cycles = -(-ahead // lag)
            exact = history[rows][:, ahead - 1 - cycles * lag] + cycles * rises[rows, -1:]
            forecast[rows] = exact[..., None]
