"""Windows over series: cutting them on demand, filling their holes, and scaling each by itself.

A span is (window + horizon, columns). Its columns are the targets, then the past, future and static
covariates. The cutoff lies between the window and the horizon.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from ..base import patch

# Spans are cut this many values at a time: several batches, to share NumPy's cost per call.
CHUNK_VALUES = 2**16
# A window is constant if it varies by less than this share of its level.
FLAT = 1e-13
# Keeps the jump that may follow a nearly constant window within float32.
LARGEST_SCALED = 1e6


class Shape(NamedTuple):
    window: int
    horizon: int
    # How far one pass forecasts: the horizon, or 1 if it is recursive.
    steps: int
    season: int
    patch_size: int
    # The number of columns of each kind.
    targets: int
    past: int
    future: int
    static: int


class Scaled(NamedTuple):
    """Spans as a model may see them: without what lies after the cutoff and is not known then."""

    # (spans, window + steps, columns), without NaN.
    x: Array
    # (spans, 1, targets). The scale of a constant window is 0.
    centre: Array
    scale: Array

    def apply(self, values: Array) -> Array:
        divisor = np.where(self.scale > 0, self.scale, np.inf)
        scaled: Array = np.clip((values - self.centre) / divisor, -LARGEST_SCALED, LARGEST_SCALED)
        return scaled


class Panel:
    """All the series end to end in one array. A cutoff is the number of the row that follows it."""

    def __init__(self, series: Sequence[Array], shape: Shape) -> None:
        self.shape, self.lengths = shape, np.array([len(values) for values in series])
        self.starts = np.cumsum(self.lengths + shape.window) - self.lengths
        # Missing values before each series keep its first windows out of its neighbour.
        self.rows = np.full((self.starts[-1] + self.lengths[-1], series[0].shape[1]), np.nan)
        for start, values in zip(self.starts, series, strict=True):
            self.rows[start : start + len(values)] = values
        deviations = np.array([moments(v[None, :, : shape.targets])[1][0] for v in series])
        self.deviations = np.where(deviations > 0, deviations, 1)

    def cutoffs(self) -> list[Array]:
        """For each series, those with enough values on both sides to learn from."""
        window, horizon = self.shape.window, self.shape.horizon
        present: Any = ~np.isnan(self.rows[:, : self.shape.targets]).all(axis=1)
        before = np.concatenate([[0], present.cumsum()])
        found = []
        for start, end in zip(self.starts, self.starts + self.lengths - horizon, strict=True):
            start += present[start : end + horizon].argmax()
            rows = np.arange(start + min(window, max((end - start) // 2, 2)), end + 1)
            known = before[rows] - before[rows - window]
            enough = known >= max(known.max(initial=0) / 2, 2)
            found.append(rows[enough & (before[rows + horizon] > before[rows])])
        return found

    def spans(self, cutoffs: Array, multiple: int = 1) -> Iterator[tuple[Array, Array]]:
        """Chunks of spans, with the deviation of each one's whole series."""
        window, length = self.shape.window, self.shape.window + self.shape.horizon
        view = np.lib.stride_tricks.sliding_window_view(self.rows, length, axis=0).swapaxes(1, 2)
        size = max(CHUNK_VALUES // view[0].size // multiple, 1) * multiple
        for first in range(0, len(cutoffs), size):
            rows = cutoffs[first : first + size]
            yield view[rows - window], self.deviations[self.starts.searchsorted(rows) - 1]


def hold_out(cutoffs: Sequence[Array], fraction: float, horizon: int) -> tuple[Array, Array]:
    """Each series' earlier and later cutoffs, without shared targets unless it is too short."""
    counts = np.array([len(rows) for rows in cutoffs])
    kept = counts - np.diff(np.ceil(fraction * counts.cumsum()), prepend=0).astype(int)
    apart = np.maximum(kept - horizon + 1, np.minimum(kept, (counts + 1) // 2))
    earlier = [rows[:end] for rows, end in zip(cutoffs, apart, strict=True)]
    later = [rows[start:] for rows, start in zip(cutoffs, kept, strict=True)]
    return np.concatenate(earlier), np.concatenate(later)


def thin(items: Any, most: int) -> Any:
    """At most so many, in order. An even stride could meet only one phase of the season."""
    if len(items) <= most:
        return items
    return items[np.sort(np.random.default_rng(0).choice(len(items), most, replace=False))]


def mean_of_present(values: Array, axis: int = 1) -> Array:
    """`np.nanmean`, but quietly 0 where all is missing."""
    present = ~np.isnan(values)
    total = np.where(present, values, 0).sum(axis, keepdims=True)
    mean: Array = total / np.maximum(present.sum(axis, keepdims=True), 1)
    return mean


def moments(values: Array) -> tuple[Array, Array]:
    centre = mean_of_present(values)
    return centre, np.sqrt(mean_of_present((values - centre) ** 2))


def fill(values: Array, season: int) -> Array:
    """Complete each (time, targets) window from its own trend, seasonal profile and neighbours."""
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
    values = values.copy()
    values[holed] = np.where(present, part, smooth + np.nan_to_num(between))
    return values


def scale(spans: Array, shape: Shape) -> Scaled:
    window, targets = shape.window, shape.targets
    history = fill(spans[:, :window, :targets], shape.season)
    centre = history.sum(axis=1, keepdims=True) / window
    history = history - centre
    spread = np.sqrt(np.einsum("stc,stc->sc", history, history) / window)[:, None]
    varies = spread > FLAT * np.abs(centre)
    x = np.zeros((len(spans), window + shape.steps, spans.shape[2]), np.float32)
    np.divide(history, np.where(varies, spread, np.inf), out=x[:, :window, :targets])
    if spans.shape[2] > targets:
        x[:, :, targets:] = np.nan_to_num(spans[:, : x.shape[1], targets:])
        x[:, window:, targets : targets + shape.past] = 0
    return Scaled(x, centre, spread * varies)


def to_tokens(x: Array, shape: Shape) -> Array:
    """The network's input: patches, each with the static columns and a flag for the horizon."""
    moving = x.shape[2] - shape.static
    before = patch(x[:, : shape.window, :moving], shape.patch_size, front=True)
    after = patch(x[:, shape.window :, :moving], shape.patch_size)
    count, known, width = before.shape
    tokens = np.zeros((count, known + after.shape[1], width + shape.static + 1), x.dtype)
    tokens[:, :known, :width], tokens[:, known:, :width] = before, after
    tokens[:, :, width:-1] = x[:, shape.window - 1, None, moving:]
    tokens[:, known:, -1] = 1
    return tokens


def from_tokens(outputs: Array, shape: Shape) -> Array:
    """The part of the network's output that lies in the horizon: (spans, steps, targets, heads)."""
    ahead = outputs[:, -shape.steps // shape.patch_size :]
    steps = ahead.reshape(len(ahead), ahead.shape[1] * shape.patch_size, shape.targets, -1)
    return steps[:, : shape.steps]
