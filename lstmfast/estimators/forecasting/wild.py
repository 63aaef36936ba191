"""Wild values: glitches, and numbers such as -9999 that stand for a missing one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from ..tables import Roles, Series
from .holes import moments
from .inputs import as_rows
from .panel import Panel, Windows
from .regimes import level_with_the_present

# Fewer values than this do not say what is usual.
FEWEST = 12
# How many of a series' most extreme values may be wild, besides copies of them.
MOST = 3
# A stray lies this many times the range of the other values outside that range. A spike is this
# many times a large step of its series, and SPIKE_LEAD times any other spike.
STRAY, SPIKE, SPIKE_LEAD = 2.0, 6.0, 2.5
# A value whose neighbours differ by this many times its leap is the edge of a shift, not a spike.
EDGE = 2
# In a series of mostly zeros, a stray lies at least this many times as far out.
SPARSE_TAIL = 4
# Codes for a missing value: NINES of either sign that are NINES_SIZE times all the other values,
# and any number that is CODE_SIZE times them.
NINES = (99, 99.9, 99.99, 999, 999.9, 9999, 9999.9, 99999, 999999)
NINES_SIZE, CODE_SIZE = 3, 100
# A covariate is rare this many deviations from its mean.
RARE = 3
# How many wild values a warning names.
NAMED = 3


class Found(NamedTuple):
    """Wild values, and where they were."""

    tracks: Array
    steps: Array
    targets: Array
    values: Array

    @classmethod
    def join(cls, parts: Sequence[Found]) -> Found:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def clean_panel(
    panel: Panel, seasons: tuple[int, ...], span: int | None = None
) -> tuple[Panel, Found]:
    """With NaN in place of the wild values. A track is judged whole, or `span` steps at a time."""
    parts, cutoffs = [], panel.every(span) if span else panel.ends()
    for rows, windows in panel.windows(cutoffs, span or len(panel.targets), 0):
        parts.append(clean(windows, seasons, *cutoffs.take(rows))[1])
    found = Found.join(parts)
    if len(found.values):
        targets = panel.targets.copy()
        targets[panel.starts[found.tracks] + found.steps, found.targets] = np.nan
        panel = panel.with_targets(targets)
    return panel, found


def clean(
    windows: Windows, seasons: tuple[int, ...], tracks: Array, ends: Array
) -> tuple[Windows, Found]:
    """The same for the windows that end at these cutoffs."""
    count, length, targets = windows.targets.shape
    wild = find_wild(as_rows(windows.targets), seasons).reshape(count, targets, -1).swapaxes(1, 2)
    if windows.future.shape[2]:
        # A rare offer or holiday explains a rare amount.
        centre, spread = moments(future := windows.future[:, :length])
        is_rare = (np.abs(future - centre) > RARE * spread + 1e-4).any(axis=2, keepdims=True)
        is_code = _codes(windows.targets.swapaxes(1, 2), wild.swapaxes(1, 2)).swapaxes(1, 2)
        wild &= ~is_rare | is_code
    rows, steps, columns = np.nonzero(wild)
    found = Found(tracks[rows], ends[rows] - length + steps, columns, windows.targets[wild])
    return windows._replace(targets=np.where(wild, np.nan, windows.targets)), found


def clean_covariates(series: list[Series], names: Sequence[Any]) -> list[Series]:
    """With NaN in place of codes. Other rare values are what covariates are for."""
    series, named = list(series), []
    for name in names:
        for number, one in enumerate(series):
            values = one.columns.get(name)
            if values is None or values.dtype.kind != "f" or not _may_hold_codes(values):
                continue
            found = (_strays(values[None]) | _strays(-values[None]))[0]
            if (found := found & _codes(values, found)).any():
                named += [f"{values[at]:g} at {one.place(name, at)}" for at in found.nonzero()[0]]
                columns = one.columns | {name: np.where(found, np.nan, values)}
                series[number] = one._replace(columns=columns)
    _warn(named[:NAMED], len(named))
    return series


def warn_of(found: Found, panel: Panel, series: Sequence[Series], roles: Roles) -> None:
    places = np.column_stack([found.tracks, found.steps, found.targets])
    places, firsts = np.unique(places, axis=0, return_index=True)
    named = []
    for (track, step, target), value in zip(places[:NAMED], found.values[firsts], strict=False):
        one = series[panel.owners[track]]
        name = list(roles.target_values(one))[panel.column(track, target)]
        named.append(f"{value:g} at {one.place(name, step)}")
    _warn(named, len(places))


def _warn(named: list[str], count: int) -> None:
    if named:
        more = f"; and {count - NAMED} more" * (count > NAMED)
        warnings.warn(
            f"these are so far from the other values that they count as missing: {'; '.join(named)}"
            f"{more}. If one is a glitch, set it to NaN; if all are real, set keep_outliers=True",
            stacklevel=5,
        )


def find_wild(values: Array, seasons: tuple[int, ...]) -> Array:
    """Of (series, time) with NaN for missing values: True where one is wild."""
    enough = (~np.isnan(values)).sum(axis=1) >= FEWEST
    wild = np.zeros(values.shape, bool)
    if enough.any():
        values = values[enough]
        found = _strays(values) | _strays(-values)
        for row in np.flatnonzero(found.sum(axis=1) > 1):
            found[row] &= ~_new_levels(values[row], found[row])
        # After a shift, the old level's noise is no measure of the new one's.
        found |= _spikes(level_with_the_present(np.where(found, np.nan, values), seasons), seasons)
        wild[enough] = found & ~_recurs(values, seasons, found)
    return wild


def _strays(values: Array) -> Array:
    """Values far above all the others."""
    ordered, count = np.sort(values, axis=1), (~np.isnan(values)).sum(axis=1, keepdims=True)
    low, high = _at(ordered, count // 10), _at(ordered, count - 1 - count // 10)
    least, found = _at(ordered, count // 50), np.zeros(values.shape, bool)
    top, is_sparse = _at(ordered, count - 1), _at(ordered, count // 2) == 0
    for _ in range(MOST):
        others = (ordered < top).sum(axis=1, keepdims=True)
        below = _at(ordered, others - 1)
        # A constant has no range, so its size stands in. That leaves a sale among zeros alone.
        reach = np.where(below == least, abs(below), below - least)
        # Floods and lumpy sales have long tails of their own, so a stray must lie further out.
        tail = np.clip(reach / np.maximum(2 * (high - low), abs(reach) / 15 + 1e-300), 1, None)
        # Among mostly zeros, a few sales say little about how large the next may be.
        tail = np.maximum(tail, SPARSE_TAIL * is_sparse)
        far = (top - below > STRAY * tail * reach) & (reach > 0) & (others >= 0.8 * count)
        found |= far & (values >= top)
        top = below
    return found


def _new_levels(values: Array, found: Array) -> Array:
    """Of one series' strays, those in a row that differ, or that last to its end."""
    runs, levels = np.cumsum(~found & ~np.isnan(values)), np.zeros_like(found)
    places, is_code = np.flatnonzero(found), _codes(values, found)
    for run in np.split(places, np.flatnonzero(np.diff(runs[places])) + 1):
        lasts = len(run) > 1 and runs[run[0]] == runs[-1] and not is_code[run[0]]
        levels[run] = lasts or np.ptp(values[run]) > 0
    return levels


def _may_hold_codes(values: Array) -> bool:
    """A quick look, as a panel has many covariates and few codes."""
    sizes = np.sort(abs(values[~np.isnan(values)]))
    least = max(NINES[0], NINES_SIZE * sizes[len(sizes) // 2]) if len(sizes) >= FEWEST else np.inf
    return bool((sizes >= least).any())


def _codes(values: Array, found: Array) -> Array:
    """Where the series has a number that, if it comes again, is no amount but a code."""
    others = np.where(found, 0, np.nan_to_num(values))
    factors = np.where(np.isin(abs(values), NINES), NINES_SIZE, CODE_SIZE)
    is_huge = abs(values) > factors * abs(others).max(axis=-1, keepdims=True)
    is_only_negative = (values < 0) & (others >= 0).all(axis=-1, keepdims=True)
    return np.asarray(is_huge | is_only_negative)


def _spikes(values: Array, seasons: tuple[int, ...]) -> Array:
    """The one value, if any, that leaves both its neighbours far more than any other does."""
    before, after = values[:, :-2], values[:, 2:]
    jumps = np.zeros(values.shape)
    jumps[:, 1:-1] = values[:, 1:-1] - np.clip(
        values[:, 1:-1], np.minimum(before, after), np.maximum(before, after)
    )
    # The first value of a new level may overshoot it, but leaves only one neighbour far behind.
    jumps[:, 1:-1] *= np.abs(jumps[:, 1:-1]) * EDGE > np.abs(after - before)
    jumps = np.nan_to_num(jumps)
    sizes, moves = np.abs(jumps), np.diff(values, axis=1)
    usual, surprises = _large(moves), np.nan_to_num(np.abs(moves))
    for season in seasons:
        if 2 * season < values.shape[1]:
            # What a neighbouring cycle also did is no surprise.
            unlike = np.abs(jumps[:, season:] - jumps[:, :-season])
            sizes[:, season:] = np.minimum(sizes[:, season:], unlike)
            sizes[:, :-season] = np.minimum(sizes[:, :-season], unlike)
            usual = np.fmin(usual, _large(unlike := moves[:, season:] - moves[:, :-season]))
            surprises[:, season:] = np.fmin(surprises[:, season:], np.abs(unlike))
    second, first = np.split(np.partition(sizes, -2, axis=1)[:, -2:], 2, axis=1)
    # Among many zeros, a lone value is a sale.
    dense = (values == 0).mean(axis=1, keepdims=True) < 0.2
    # Where other spikes are large too, as in a river's flow, the lead must be greater.
    lead = SPIKE_LEAD * np.clip(second / np.maximum(2.5 * usual, 1e-300), 1, 4)
    found: Array = (sizes == first) & (first > np.maximum(SPIKE * usual, lead * second))
    # The last value may begin a new level, so it must leap twice as far, and as none did before.
    earlier = surprises[:, :-1].max(axis=1)
    found[:, -1] = surprises[:, -1] > np.maximum(2 * SPIKE * usual[:, 0], SPIKE_LEAD * earlier)
    # A series that seldom moves gives no measure, but for being the only spike.
    found[:, :-1] &= (usual > 0) | (second == 0)
    found[:, -1:] &= usual > 0
    return np.asarray(found & dense)


def _recurs(values: Array, seasons: tuple[int, ...], found: Array) -> Array:
    """Those that were found in two cycles in a row, at the same phase: a yearly peak, say."""
    again = np.zeros(values.shape, bool)
    if not found.any():
        return again
    # The same amount may come again, as a rent does.
    is_amount = ~_codes(values, found)
    for season in seasons:
        both = found[:, season:] & found[:, :-season]
        both &= (values[:, season:] != values[:, :-season]) | is_amount[:, season:]
        again[:, season:] |= both
        again[:, :-season] |= both
    return again


def _large(moves: Array) -> Array:
    """The size that four moves in five stay within."""
    count = (~np.isnan(moves)).sum(axis=1, keepdims=True)
    return _at(np.sort(np.abs(moves), axis=1), count * 4 // 5)


def _at(ordered: Array, places: Array) -> Array:
    return np.take_along_axis(ordered, places.clip(0), axis=1)
