"""Variations of the training series, which keep a network from learning a few of them by heart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array
from ..training import Minibatch
from .sequences import Sequences

# In a series this short, each step means something of its own.
SHORT = 24
PROBED_SAMPLES = 128
# A shift may change a series by at most this much, against the difference between two samples.
LARGEST_CHANGE = 1.3


def usable_warp(x: Sequences, limit: float) -> float:
    """`limit`, or less for series that are short or finely aligned, as spectra are."""
    rows = np.flatnonzero(x.lengths)
    rows = rows[:: -(-len(rows) // PROBED_SAMPLES)]
    steps = int(x.lengths[rows].mean())
    if (longest := limit * (steps - SHORT)) < 0.5:
        return 0.0
    places = np.linspace(0, 1, steps) * (x.lengths[rows, None] - 1)
    aligned = x.values[x.starts[rows, None] + places.round().astype(np.intp)]
    allowed, usable = LARGEST_CHANGE * 2 * aligned.var(axis=0).mean(), 0.0
    for shift in np.unique(np.geomspace(1, max(longest, 1), 8).round().astype(int)):
        if np.square(aligned[:, shift:] - aligned[:, :-shift]).mean() > allowed:
            break
        usable = min(shift + 0.5, longest)
    return float(usable / steps)


def warped_steps(lengths: Array, warp: float, rng: np.random.Generator) -> Array:
    """(samples, longest) steps that move each end by up to `warp` of the sample's length."""
    start, end = rng.uniform(-warp, warp, (2, len(lengths), 1))
    steps = np.rint(start * lengths[:, None] + (1 + end - start) * np.arange(lengths.max()))
    return np.asarray(np.minimum(np.maximum(steps, 0), lengths[:, None] - 1), np.intp)


def mix(batch: Minibatch, strength: float, rng: np.random.Generator) -> Minibatch:
    """Mixup: blend each sample with another. y becomes rows of (label, other label, its share)."""
    shares = rng.beta(strength, strength, len(batch.y))
    shares = np.minimum(shares, 1 - shares)
    x = batch.x + shares.astype(batch.x.dtype)[:, None, None] * (batch.x[::-1] - batch.x)
    return batch._replace(x=x, y=np.column_stack([batch.y, batch.y[::-1], shares]))


def mixed_loss(loss: Callable[..., Any]) -> Callable[..., Any]:
    """`loss`, for plain labels and for those that `mix` gives."""

    def both(logits: Array, y: Array, **options: Any) -> Any:
        if y.ndim == 1:
            return loss(logits, y, **options)
        labels, shares = y[:, :2].T.ravel().astype(np.intp), np.concatenate([1 - y[:, 2], y[:, 2]])
        value, gradient = loss(np.concatenate([logits, logits]), labels, sample_weight=shares)
        return value, gradient[: len(y)] + gradient[len(y) :]

    return both
