"""Point forecasts and quantiles at any level, from the network's mean and quantiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from ...checks import Array, as_numbers
from .network import LEVELS

LOSSES = ("mse", "mae", "huber", "smape")
# Equally likely values, which stand for the whole distribution.
GRID = (np.arange(21) + 0.5) / 21


def check_levels(name: str, given: Any) -> list[float]:
    levels = np.round(as_numbers(name, given).astype(float), 7)
    if levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"{name} must be numbers between 0 and 1, got {given!r}")
    return [float(level) for level in np.unique(levels)]


def check_not_levels(history: Any) -> None:
    """Levels that are passed in the history's place would be forecast as a series."""
    is_list = isinstance(history, list | tuple) and all(isinstance(v, float) for v in history)
    if is_list and history and (np.diff([0, *history, 1]) > 0).all():
        raise ValueError(
            f"the first argument is the history, but {history!r:.60} looks like levels: pass them "
            "as quantiles=. If it is a history, pass it as an array"
        )


def summarise(forecast: Array, floors: Array, loss: str, levels: Sequence[float]) -> Array:
    """From (..., 1 + LEVELS) to (1 + levels, ...): the point with the least loss, and quantiles."""
    mean, quantiles = np.maximum(forecast[..., 0], floors), forecast[..., 1:]

    def at(wanted: Any) -> Array:
        return np.asarray(np.maximum(_interpolate(quantiles, wanted), floors))

    if loss == "mse":
        point = mean
    elif loss == "mae":
        point = at([0.5])[0]
    elif loss == "huber":
        low, point, high = at([0.16, 0.5, 0.84])
        values, deviation = at(GRID), (high - low) / 2
        for _ in range(8):
            point = point + np.clip(values - point, -deviation, deviation).mean(axis=0)
    else:
        values = at(GRID)
        errors = [(abs(values - v) / (abs(values) + abs(v) + 1e-300)).sum(axis=0) for v in values]
        point = np.take_along_axis(values, np.argmin(errors, axis=0)[None], axis=0)[0]
    return np.concatenate([point[None], at(levels)])


def pinball(errors: Array) -> Array:
    """The mean loss of the errors (..., LEVELS) of quantiles."""
    losses = np.maximum(LEVELS * errors, (LEVELS - 1) * errors) / np.sqrt(LEVELS * (1 - LEVELS))
    return np.asarray(losses.mean(axis=-1))


def _interpolate(quantiles: Array, levels: Any) -> Array:
    """Straight between the network's levels, and beyond them, on the scale of a normal law."""
    known, wanted = ndtri(LEVELS), ndtri(np.asarray(levels, float))
    left = (known.searchsorted(wanted) - 1).clip(0, len(known) - 2)
    shares = (wanted - known[left]) / (known[left + 1] - known[left])
    below, above = quantiles[..., left], quantiles[..., left + 1]
    return np.maximum.accumulate(np.moveaxis(below + shares * (above - below), -1, 0))
