"""Training for a target in each row of a long table, from that row and those before it.

Here the targets and weights of `Examples` have an entry for each step, not for each sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checks import Array
from ..training import Minibatch
from .holdout import is_spread, last_share, whole_groups
from .sequences import Examples, Sequences

# A longer series is learnt in stretches, each after some steps that only set the state.
WHOLE, STRETCH, LEAD_IN = 512, 192, 192
# An automatic batch has about this many rows.
BATCH_ROWS = 1024
PROBED_ROWS = 20_000
UPDATES, LEARNING_RATE = 800, 0.004
# Targets are smooth if a step changes them by less than this share of their deviation.
SMOOTH = 0.05
# Training then adds this share of a channel's own noise, unless that correlates with the targets.
JITTER, RELATED = 0.7, 0.1
# With coupled gates the state is a running mean, at first of about 20 steps. A plain LSTM tends to
# count the steps instead, and learns a few long series by heart.
CELLS: dict[str, dict[str, Any]] = {"lstm": {"forget_gate": "coupled", "forget_bias": 3.0}}


def keep(data: Examples, mask: Array) -> Examples:
    """Only these rows count. The rows before them stay, as their history."""
    weights, x = data.weights * mask, data.x
    steps = np.arange(len(weights)) - x.starts.repeat(x.lengths)
    lengths = np.maximum.reduceat(np.where(weights > 0, steps + 1, 0), x.starts)
    rows = steps < lengths.repeat(x.lengths)
    return Examples(Sequences(x.values[rows], lengths[lengths > 0]), data.y[rows], weights[rows])


def split(
    data: Examples, groups: Array | None, fraction: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """Hold out whole groups, or whole series, or else the end of each series."""
    counts = data.weights > 0
    series = np.arange(len(data.x)).repeat(data.x.lengths)[counts]
    held = np.zeros(len(counts), bool)
    if groups is not None or is_spread(series):
        held[counts] = whole_groups(series if groups is None else groups[counts], fraction, rng)
    else:
        held[counts] = last_share(np.bincount(series), fraction)
    if not held.any():
        raise ValueError(f"early_stopping needs rows to hold out, got {counts.sum()} with a target")
    return keep(data, ~held), keep(data, held)


def jitter(data: Examples) -> Array:
    """The deviation of the noise to add to each channel, so that a series is not known by its own.

    It is zero unless the targets change slowly, as wear does, and ignore the channel's changes.
    """
    pairs = (data.weights[1:] > 0) & (data.weights[:-1] > 0)
    pairs[data.x.starts[1:] - 1] = False
    rows = np.flatnonzero(pairs)
    rows = rows[:: max(len(rows) // PROBED_ROWS, 1)]
    none = np.zeros(data.x.values.shape[1], data.x.values.dtype)
    if data.y.ndim == 1 or len(rows) < 2:
        return none
    moves, changes = data.y[rows + 1] - data.y[rows], data.x.values[rows + 1] - data.x.values[rows]
    if (moves.std(axis=0) >= SMOOTH * data.y[rows].std(axis=0)).any():
        return none
    related = np.maximum(_correlation(changes, moves), _correlation(np.abs(changes), moves))
    # For normal noise, the median change is 0.954 deviations. Rare events count for nothing.
    noise = np.median(np.abs(changes), axis=0) / 0.954
    return np.where(related < RELATED, JITTER * noise, none).astype(none.dtype)


def _correlation(a: Array, b: Array) -> Array:
    """Of each column of `a`, the strongest with any of `b`."""
    a, b = ((part - part.mean(axis=0)) / (part.std(axis=0) + 1e-12) for part in (a, b))
    return np.asarray(np.abs(a.T @ b).max(axis=1) / len(a))


class Stretches:
    """The parts of the series that training sees, each as a sample."""

    def __init__(self, data: Examples) -> None:
        self.data, lengths = data, data.x.lengths
        self._jitter = jitter(data)
        self._counts = np.where(lengths > WHOLE, -(-lengths // STRETCH), 1)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def automatic_batch_size(self) -> int:
        return min(max(round(BATCH_ROWS * len(self) / len(self.data.y)), 4), 256)

    def automatic_updates(self, batch_size: float) -> float:
        """More with more rows, though fewer epochs."""
        growth = math.sqrt(max(len(self.data.y) / 20_000, 1))
        return max(UPDATES * growth, 3 * len(self) / batch_size)

    def draw(self, batches: int, rng: np.random.Generator) -> Iterator[Minibatch]:
        """An epoch. The cuts move, so that each row is seen after histories of several lengths."""
        x, counts = self.data.x, self._counts
        series = np.arange(len(x)).repeat(counts)
        number = np.arange(len(series)) - (counts.cumsum() - counts)[series]
        edges = number + np.array([[0], [1]])
        moved = (edges + rng.uniform(-0.5, 0.5)) / counts[series]
        shares = np.where(edges == 0, 0, np.where(edges == counts[series], 1, moved))
        firsts, stops = x.starts[series] + (shares * x.lengths[series]).astype(np.intp)
        starts = np.maximum(firsts - LEAD_IN, x.starts[series])
        for rows in np.array_split(rng.permutation(len(series)), batches):
            batch = minibatch(self.data, starts[rows], firsts[rows], stops[rows])
            if self._jitter.any():
                noise = rng.standard_normal(batch.x.shape, np.float32)
                batch = batch._replace(x=batch.x + self._jitter * noise)
            yield batch


def minibatch(data: Examples, starts: Array, firsts: Array, stops: Array) -> Minibatch:
    """The rows from `starts` to `stops`, of which those from `firsts` on are scored."""
    rows = starts[:, None] + np.arange((stops - starts).max())
    scored = (rows >= firsts[:, None]) & (rows < stops[:, None])
    x, y, weights = (part.take(rows, axis=0, mode="clip") for part in (data.x.values, *data[1:3]))
    return Minibatch(x, y, stops - starts, weights * scored)


def whole_series(data: Examples) -> list[Minibatch]:
    starts, stops = data.x.starts, data.x.starts + data.x.lengths
    return [minibatch(data, starts[rows], starts[rows], stops[rows]) for rows in data.x.chunks()]
