"""Plain cases that the network misjudges: a large shift in level, and steep compound growth."""

from __future__ import annotations

import numpy as np

from ...checks import Array
from .holes import fill, mean_of_present, moments

# A shift is this many times any other step, and has so many values before it and after it.
SHIFT_LEAD, BEFORE, AFTER = 3, 12, 3
# Compound growth or decay spans this ratio, and its logarithm correlates with time this well, over
# so many values or more.
SPAN, STEADINESS, FEWEST = 50, 0.99, 5


def level_with_the_present(history: Array, seasons: tuple[int, ...]) -> Array:
    """Of (rows, time) values, moves those before one clear and lasting shift to the new level.

    The network would expect a return to the old level, with an interval that leaves out the new.
    """
    if history.shape[1] < BEFORE + AFTER:
        return history
    moves = np.diff(history, axis=1)
    sizes = np.nan_to_num(np.abs(moves))
    for season in seasons:
        # What a neighbouring cycle also did is no shift.
        unlike = np.abs(moves[:, season:] - moves[:, :-season])
        sizes[:, season:] = np.fmin(sizes[:, season:], unlike)
        sizes[:, :-season] = np.fmin(sizes[:, :-season], unlike)
    second, first = np.partition(sizes, -2, axis=1)[:, -2:].T
    history = history.copy()
    for row in np.flatnonzero(first > SHIFT_LEAD * second):
        step = sizes[row].argmax() + 1
        history[row, :step] = _moved(history[row, :step], history[row, step:], seasons)
    return history


def _moved(past: Array, present: Array, seasons: tuple[int, ...]) -> Array:
    old, new = past[~np.isnan(past)], present[~np.isnan(present)]
    if len(old) < BEFORE or len(new) < AFTER:
        return past
    noises = np.array([np.median(np.abs(np.diff(part))) for part in (old, new)])
    # A burst that fades is no new level. Nor is a standstill, as when stock has run out.
    if max(np.ptp(old[-AFTER:]), np.ptp(new)) > abs(new[0] - old[-1]) / 2 or not noises.all():
        return past
    start, end = _levels(past, present, seasons)
    if min(old.min(), new.min(), start) > 0:
        # The shift multiplied the series if its noise changed more like its level than not at all.
        change, ratio = np.log(noises[1] / noises[0]), np.log(end / start)
        if abs(change - ratio) < abs(change) or old.min() + end - start <= 0:
            return np.asarray(past * (end / start))
    moved = past + (end - start)
    return np.asarray(moved.clip(0) if min(old.min(), new.min()) >= 0 else moved)


def _levels(past: Array, present: Array, seasons: tuple[int, ...]) -> tuple[float, float]:
    """The mean that the first steps after a shift would have had without it, and their own."""
    shown = [season for season in seasons if 2 * season <= len(past)]
    lag = max(shown, default=min(BEFORE, len(present)))
    after = present[:lag]
    rise = mean_of_present(past[lag:] - past[:-lag], 0)
    expected = fill(past[None, :, None], lag)[0, -lag:, 0][: len(after)] + rise
    return float(expected[~np.isnan(after)].mean()), float(np.nanmean(after))


def is_compound(history: Array) -> Array:
    """For each row of positive values, whether it grows or decays steadily and far."""
    logarithms = np.log(history)
    time = np.where(np.isnan(history), np.nan, np.arange(history.shape[1]))
    (level, spread), (middle, duration) = moments(logarithms), moments(time)
    covariance = mean_of_present((logarithms - level) * (time - middle))
    is_steady = np.abs(covariance) > STEADINESS * spread * duration
    span = np.fmax.reduce(logarithms, axis=1) - np.fmin.reduce(logarithms, axis=1)
    has_enough = (~np.isnan(history)).sum(axis=1) >= FEWEST
    return np.asarray(is_steady[:, 0] & (span > np.log(SPAN)) & has_enough)
