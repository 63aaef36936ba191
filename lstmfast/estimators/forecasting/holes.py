"""Missing values: averages that skip them, and estimates in their place."""

from __future__ import annotations

import numpy as np

from ...checks import Array


def mean_of_present(values: Array, axis: int = 1) -> Array:
    """`np.nanmean`, but quietly 0 where all is missing."""
    present = ~np.isnan(values)
    total = np.where(present, values, 0).sum(axis, keepdims=True)
    mean: Array = total / np.maximum(present.sum(axis, keepdims=True), 1)
    return mean


def moments(values: Array) -> tuple[Array, Array]:
    centre = mean_of_present(values)
    return centre, np.sqrt(mean_of_present((values - centre) ** 2))


def fill(values: Array, season: int, fade: bool = False) -> Array:
    """Complete each (time, targets) window from its own trend, seasonal profile and neighbours.

    With `fade`, neighbours count only as far as deviations last from one value to the next.
    Otherwise one noisy value beside a hole would look like two, and so like a new level.
    """
    holed = np.isnan(values).any(axis=(1, 2))
    if not holed.any():
        return values
    part = values[holed]
    count, steps, width = part.shape
    time = np.arange(steps)[:, None]
    changes = (part[:, season:] - part[:, :-season]) / season
    slope, noise = moments(changes)
    # A slope counts as far as it stands out from its own error.
    error = noise**2 / np.maximum((~np.isnan(changes)).sum(1, keepdims=True) - 1, 1e-3)
    trend = time * slope * (slope**2 / np.maximum(slope**2 + error, np.finfo(float).tiny))
    trend += mean_of_present(part - trend)
    cycles = np.full((count, -(-steps // season) * season, width), np.nan)
    cycles[:, :steps] = part - trend
    profile = mean_of_present(cycles.reshape(count, -1, season, width))[:, 0]
    smooth = trend + profile[:, time[:, 0] % season]

    rest, present = part - smooth, ~np.isnan(part)
    left = np.maximum.accumulate(np.where(present, time, -1), axis=1)
    right = np.minimum.accumulate(np.where(present, time, steps)[:, ::-1], axis=1)[:, ::-1]
    left, right = np.where(left < 0, right, left), np.where(right == steps, left, right)
    before, after = (np.take_along_axis(rest, end % steps, 1) for end in (left, right))
    between = before + (after - before) * (time - left) / np.maximum(right - left, 1)
    if fade:
        # Each value is paired with the one before it across any hole, as no two may be adjacent.
        covariance = mean_of_present(rest[:, 1:] * before[:, :-1])
        correlation = (covariance / (mean_of_present(rest**2) + np.finfo(float).tiny)).clip(0, 1)
        # This is the best guess between two values of a first-order autoregression.
        between *= 2 * correlation / (1 + correlation**2)
    values = values.copy()
    values[holed] = np.where(present, part, smooth + np.nan_to_num(between))
    return values
