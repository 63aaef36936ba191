"""Quantiles of a forecast, from the errors that the forecaster made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import losses
from ...checks import Array, as_numbers
from .windows import Shape, fill, mean_of_present

LEVELS = np.linspace(0, 1, 201)
WEIGHTS = np.linspace(0, 1, 11)


class Errors(NamedTuple):
    """In units of each window's roughness, with NaN where there is no actual value."""

    # (spans, horizon, targets): the actual value less the forecast.
    errors: Array
    # (spans, horizon, targets, quantiles): the network's quantiles less its point forecast.
    spreads: Array


class Calibration(NamedTuple):
    # (LEVELS, horizon, targets): quantiles of the errors.
    table: Array
    # For the quantiles that the network learns: the forecast + gain × spread + offset.
    quantiles: list[float]
    gain: Array
    offsets: Array

    def distances(self, levels: Sequence[float], spreads: Array, units: Array) -> Array:
        """From the forecast to each of these rising levels: (spans, horizon, targets, levels)."""
        found = []
        for level in levels:
            if level in self.quantiles:
                head = self.quantiles.index(level)
                found.append(self.gain * spreads[..., head] + units * self.offsets[..., head])
            else:
                row, part = divmod(level * (len(LEVELS) - 1), 1)
                below, above = self.table[int(row) : int(row) + 2]
                found.append(units * (below + part * (above - below)))
        return np.sort(np.stack(found, axis=-1), axis=-1)


def check_levels(name: str, given: Any) -> list[float]:
    levels = np.round(as_numbers(name, given).astype(float), 7)
    if levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"{name} must be numbers between 0 and 1, got {given!r}")
    return [float(level) for level in np.unique(levels)]


def roughness(spans: Array, shape: Shape) -> Array:
    """How much each window defies the best of three naive forecasts: (spans, 1, targets).

    Errors grow with this, rather than with the window's trend or seasonal swing.
    """
    history = fill(spans[:, : shape.window, : shape.targets], shape.season)
    lags = {1, shape.season if shape.window >= 2 * shape.season else 1}
    changes = [(history[:, lag:] - history[:, :-lag]).std(axis=1) for lag in lags]
    spread = history.std(axis=1)
    units: Array = np.maximum(np.min([spread, *changes], axis=0), 0.01 * spread)
    return units[:, None]


def calibrate(
    unseen: Errors, seen: Errors, every: Errors, share: float, quantiles: list[float]
) -> Calibration:
    """Take the errors' distribution from all the data, and their size from the held-out part.

    `unseen` and `seen` are errors on that part, of a model that was trained on the `share` of the
    data before it, and of the final one. Their ratio is far steadier than a quantile of so few
    errors would be.
    """
    honest, flattered = (mean_of_present(np.abs(part.errors), 0)[0] for part in (unseen, seen))
    stretch = np.divide(honest, flattered, np.ones_like(honest), where=flattered > 0).clip(1)
    # Some of the difference is that the first model had less data.
    stretch = 1 + (stretch - 1) * 2 * share / (1 + share)

    def offsets(part: Errors, weight: float) -> Array:
        found = np.zeros(part.spreads.shape[1:])
        for head, level in enumerate(quantiles):
            found[..., head] = _quantile(part.errors - weight * part.spreads[..., head], level)
        return found

    def loss(weight: float) -> float:
        bounds = weight * unseen.spreads + offsets(unseen, weight)
        present = ~np.isnan(unseen.errors)
        return losses.quantile(bounds, unseen.errors, quantiles=quantiles, sample_weight=present)[0]

    weight = min(WEIGHTS, key=loss) if quantiles else 0.0
    table = stretch * _quantile(every.errors, LEVELS)
    return Calibration(
        table, quantiles, stretch * weight, stretch[..., None] * offsets(every, weight)
    )


def _quantile(errors: Array, levels: Any) -> Array:
    errors = np.where(np.isnan(errors).all(axis=0), 0, errors)
    found: Array = np.nanquantile(errors, levels, axis=0, method="weibull")
    return found
