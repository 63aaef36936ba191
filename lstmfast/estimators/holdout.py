"""Which samples to hold out, so that none of them shares its steps or its group with training."""

from __future__ import annotations

import math

import numpy as np

from ..checks import Array
from .sequences import Sequences

# Two samples overlap if one begins with about this many values from within the other.
MATCHED_VALUES = 8
# With fewer series, each is needed in training, and their ends are held out instead.
FEWEST_SERIES = 8
ODD = np.uint64(0x9E3779B97F4A7C15)


def split_samples(
    x: Sequences, strata: Array, groups: Array | None, fraction: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The samples to train on, and those to hold out."""
    if groups is not None:
        held = whole_groups(groups, fraction, rng)
        return np.flatnonzero(~held), np.flatnonzero(held)
    series, starts = find_overlaps(x)
    if not have_overlaps(series):
        held = _by_stratum(strata, fraction, rng)
        return np.setdiff1d(np.arange(len(x)), held), held
    if is_spread(series):
        return split_samples(x, strata, series, fraction, rng)
    # The last windows of each series, and in training only those that end before them.
    order = np.lexsort((starts, series))
    held = np.zeros(len(x), bool)
    held[order] = last_share(np.unique(series, return_counts=True)[1], fraction)
    borders = np.full(len(x), np.inf)
    np.minimum.at(borders, series[held], starts[held])
    apart = starts + x.lengths <= borders[series]
    kept = apart if 2 * apart.sum() >= (~held).sum() else ~held
    return np.flatnonzero(kept), np.flatnonzero(held)


def have_overlaps(series: Array) -> bool:
    """Whether more than a few of the samples, given the series of each, are windows of one."""
    return len(np.unique(series)) <= 0.9 * len(series)


def is_spread(series: Array) -> bool:
    """Whether there are enough series, with none that has most of the data, to hold out some."""
    sizes = np.unique(series, return_counts=True)[1]
    return len(sizes) >= FEWEST_SERIES and 2 * sizes.max() <= len(series)


def whole_groups(groups: Array, fraction: float, rng: np.random.Generator) -> Array:
    """A mask of random groups, which together come nearest to `fraction` of the data."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError("groups must have two groups at least, to hold one out, got 1")
    order = rng.permutation(len(sizes))
    # A group with most of the data is needed in training.
    order = order[np.argsort(2 * sizes[order] > len(groups), kind="stable")]
    count = 1 + np.abs(sizes[order[:-1]].cumsum() - fraction * len(groups)).argmin()
    return np.isin(numbers, order[:count])


def last_share(lengths: Array, fraction: float) -> Array:
    """A mask of the ends of runs of these lengths, which never takes a whole run."""
    left = lengths.cumsum().repeat(lengths) - np.arange(lengths.sum())
    return np.asarray(left <= np.minimum(np.ceil(fraction * lengths), lengths - 1).repeat(lengths))


def find_overlaps(x: Sequences) -> tuple[Array, Array]:
    """For windows that were cut from longer series, in any order: each one's series and start.

    A series goes by the number of its first window. A sample that overlaps none is its own.
    """
    parents, starts = np.arange(len(x)), np.zeros(len(x), np.int64)
    if x.values.ndim == 1:
        return parents, starts
    size = max(-(-MATCHED_VALUES // x.values.shape[1]), 2)
    size = min(size, max(int(np.median(x.lengths)) // 2, 1))
    rows, runs = np.flatnonzero(x.lengths > size), _hash_runs(x.values, size)
    if not len(rows):
        return parents, starts
    # Where each sample's first run occurs within a sample, nearest to that one's start.
    firsts, kinds = np.unique(runs[x.starts[rows]], return_inverse=True)
    matches = firsts.searchsorted(runs).clip(max=len(firsts) - 1)
    places = np.flatnonzero(firsts[matches] == runs)
    owners = x.starts.searchsorted(places, "right") - 1
    offsets = places - x.starts[owners]
    inside = np.flatnonzero((offsets > 0) & (offsets + size <= x.lengths[owners]))
    inside = inside[offsets[inside].argsort(kind="stable")]
    found, nearest = np.unique(matches[places[inside]], return_index=True)
    links = np.full(len(firsts), -1)
    links[found] = inside[nearest]
    rows, links = rows[links[kinds] >= 0], links[kinds][links[kinds] >= 0]
    owners, offsets = owners[links], offsets[links]
    # Flat stretches and coarse values match by chance, so the rest of the overlap must match too.
    last = np.minimum(x.lengths[owners] - offsets, x.lengths[rows]) - size
    own, other = x.starts[rows], x.starts[owners] + offsets
    is_real = (runs[own] != runs[own + 1]) & (rows != owners)
    for step in (last // 2, last):
        is_real &= runs[own + step] == runs[other + step]
    parents[rows[is_real]], starts[rows[is_real]] = owners[is_real], offsets[is_real]
    for _ in range(len(x).bit_length()):
        starts, parents = starts + starts[parents], parents[parents]
    return parents, starts


def _hash_runs(values: Array, size: int) -> Array:
    """A number for each `size` steps in a row."""
    steps = np.zeros(len(values), np.uint64)
    for column in values.T:
        steps = (steps ^ (steps >> np.uint64(29))) * ODD + column.astype(np.float64).view(np.uint64)
    runs = np.zeros(max(len(steps) - size + 1, 0), np.uint64)
    for step in range(size):
        runs = (runs ^ (runs >> np.uint64(29))) * ODD + steps[step : step + len(runs)]
    return runs


def _by_stratum(strata: Array, fraction: float, rng: np.random.Generator) -> Array:
    """The same share of each stratum, and never a stratum's only sample."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    spare = order[1:][np.diff(strata[order]) == 0]
    if not len(spare):
        raise ValueError(f"early_stopping needs samples to hold out, got {len(order)} sample(s)")
    count = min(math.ceil(fraction * len(order)), len(spare))
    return np.asarray(spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)])
