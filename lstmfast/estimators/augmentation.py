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
PROBED_SAMPLES, LABELLED_SAMPLES = 128, 512
# A label is tied to a step that explains this many times as much of it as any other.
STANDS_OUT = 2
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


def telling_step(x: Sequences, y: Array) -> int | None:
    """How far from the nearer end a step lies that tells much more of the labels than any other.

    A warp would move another step into its place, and teach the network to ignore it.
    """
    rows = np.flatnonzero(x.lengths)
    rows = rows[:: -(-len(rows) // LABELLED_SAMPLES)]
    labels = y[rows] if y.ndim == 2 else y[rows, None] == np.unique(y[rows])
    directions, sizes, _ = np.linalg.svd(labels - labels.mean(axis=0), full_matrices=False)
    directions = directions[:, sizes > 1e-6].astype(x.values.dtype)
    steps, freedom = int(np.median(x.lengths[rows])), directions.shape[1]
    # What the best of so many unrelated values reaches once in a hundred times.
    surprise = np.log(100 * steps * x.values.shape[1])
    chance = (freedom + 2 * np.sqrt(freedom * surprise) + 2 * surprise) / len(rows)
    ends = x.lengths[rows, None] - 1
    for places in (np.arange(steps), ends - np.arange(steps))[: 2 if np.ptp(ends) else 1]:
        chosen = x.starts[rows, None] + places.clip(0, ends)
        # The share of each step's variance that the labels explain: (channels, steps).
        explained = np.array([_explained(column[chosen], directions) for column in x.values.T])
        channel, step = np.unravel_index(explained.argmax(), explained.shape)
        others = explained[channel, np.abs(np.arange(steps) - step) > 1]
        if explained[channel, step] > max(chance, STANDS_OUT * others.max(initial=0)):
            return int(min(step, steps - 1 - step))
    return None


def _explained(values: Array, directions: Array) -> Array:
    centred = values - values.mean(axis=0)
    total = np.square(centred).sum(axis=0)
    return np.asarray(np.square(directions.T @ centred).sum(axis=0) / np.where(total > 0, total, 1))


def warped_steps(lengths: Array, warp: float, rng: np.random.Generator) -> Array:
    """(samples, longest) steps that move each end by up to `warp` of the sample's length."""
    start, end = rng.uniform(-warp, warp, (2, len(lengths), 1))
    steps = np.rint(start * lengths[:, None] + (1 + end - start) * np.arange(lengths.max()))
    return np.asarray(np.minimum(np.maximum(steps, 0), lengths[:, None] - 1), np.intp)


def mix(batch: Minibatch, strength: float, rng: np.random.Generator) -> Minibatch:
    """Mixup: blend each sample with another. Indicators are blended too, and labels become rows of
    (label, other label, its share).
    """
    shares = rng.beta(strength, strength, len(batch.y))
    shares = np.minimum(shares, 1 - shares)
    x = batch.x + shares.astype(batch.x.dtype)[:, None, None] * (batch.x[::-1] - batch.x)
    if batch.y.ndim == 2:
        return batch._replace(x=x, y=batch.y + shares[:, None] * (batch.y[::-1] - batch.y))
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
