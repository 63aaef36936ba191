"""Many series in a few flat arrays, and the windows that are cut from them on demand.

A track is what the model forecasts as one: a series if its targets are `joint`, and otherwise one
target of a series.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ..tables import Roles, Series, encode, encode_static, width

# Windows are cut about this many steps at a time, or this many values if they are wide.
CHUNK_STEPS, CHUNK_VALUES = 2**14, 2**20


class Cutoffs(NamedTuple):
    tracks: Array
    # How many steps of each track are known.
    ends: Array

    def take(self, rows: Array | slice) -> Cutoffs:
        return Cutoffs(self.tracks[rows], self.ends[rows])


class Windows(NamedTuple):
    """What is known at some cutoffs, with NaN where it is missing or precedes the series."""

    # (windows, length, targets)
    targets: Array
    # (windows, length, past)
    past: Array
    # (windows, length + horizon, future)
    future: Array
    # (windows, static)
    static: Array
    # (windows, targets): whether a value before the window was negative.
    signed: Array

    def last(self, length: int) -> Windows:
        """Cut or padded at the front, to this length."""
        more = length - self.targets.shape[1]
        targets, past, future = (
            np.pad(part, [(0, 0), (more, 0), (0, 0)], constant_values=np.nan)
            if more > 0
            else part[:, -more:]
            for part in self[:3]
        )
        return Windows(targets, past, future, self.static, self.signed)

    def part(self, rows: Array, start: int, stop: int) -> Windows:
        """Some windows, as they stood after step `stop` - 1, without the steps before `start`."""
        targets, past = self.targets[rows, start:stop], self.past[rows, start:stop]
        return Windows(
            targets, past, self.future[rows, start:], self.static[rows], self.signed[rows]
        )


class Panel(NamedTuple):
    # (steps of all tracks, targets), and each track's first row, length and series.
    targets: Array
    starts: Array
    lengths: Array
    owners: Array
    # (steps of all series, width), and each series' first row.
    past: Array
    future: Array
    offsets: Array
    # (series, width)
    static: Array
    # (tracks, targets): the step of the first negative value, which may precede the panel.
    first_negative: Array

    @classmethod
    def of(cls, series: Sequence[Series], roles: Roles) -> Panel:
        tracks, counts = [], []
        for one in series:
            columns = list(roles.target_values(one).values())
            tracks += [np.stack(columns, axis=1)] if roles.joint else [c[:, None] for c in columns]
            counts.append(1 if roles.joint else len(columns))
        steps = np.array([one.steps for one in series])
        past, future = (
            np.concatenate([encode(one, codes) for one in series], dtype=np.float32)
            if codes
            else np.empty((steps.sum(), 0), np.float32)
            for codes in (roles.past, roles.future)
        )
        static = np.empty((len(series), width(roles.static)), np.float32)
        for row, one in zip(static, series if roles.static else (), strict=False):
            row[:] = encode_static(one, roles.static)
        return cls.assemble(np.concatenate(tracks), steps, np.array(counts), past, future, static)

    @classmethod
    def assemble(
        cls, targets: Array, steps: Array, counts: Array, past: Array, future: Array, static: Array
    ) -> Panel:
        """`steps` and `counts` are each series' length and number of tracks."""
        lengths, owners = steps.repeat(counts), np.arange(len(steps)).repeat(counts)
        parts = _starts(lengths), lengths, owners, past, future, _starts(steps), static
        return cls(targets, *parts, np.empty(0)).with_targets(targets)

    def with_targets(self, targets: Array) -> Panel:
        rows = np.where(targets < 0, np.arange(len(targets))[:, None], 2**62)
        first = np.minimum.reduceat(rows, self.starts) - self.starts[:, None]
        return self._replace(targets=targets, first_negative=first)

    def signed(self) -> Panel:
        """As if each target had been negative before any window."""
        return self._replace(first_negative=np.full_like(self.first_negative, -(2**62)))

    def column(self, track: int, target: int) -> int:
        """Which of its series' targets this is."""
        return int(track - self.owners.searchsorted(self.owners[track]) + target)

    def ends(self) -> Cutoffs:
        return Cutoffs(np.arange(len(self.lengths)), self.lengths)

    def every(self, span: int) -> Cutoffs:
        """After every `span` steps of each track, and at its end."""
        counts = -(-self.lengths // span)
        tracks = np.arange(len(counts)).repeat(counts)
        ends = span * _ranges(np.ones_like(counts), counts)
        return Cutoffs(tracks, np.minimum(ends, self.lengths[tracks]))

    def observed(self) -> tuple[Array, Array]:
        """Each track's first step with a value, and the one after its last. Both 0 without any."""
        rows = np.flatnonzero(~np.isnan(self.targets).all(axis=1))
        low, high = rows.searchsorted(self.starts), rows.searchsorted(self.starts + self.lengths)
        rows, any_value = np.append(rows, 0), high > low
        return (rows[low] - self.starts) * any_value, (rows[high - 1] + 1 - self.starts) * any_value

    def tails(self, window: int) -> Panel:
        """A copy of the last steps of each series."""
        steps = np.diff(self.offsets, append=len(self.past))
        kept, lengths = np.minimum(steps, window), np.minimum(self.lengths, window)
        rows = _ranges(self.offsets + steps - kept, kept)
        targets = self.targets[_ranges(self.starts + self.lengths - lengths, lengths)]
        first_negative = self.first_negative - (self.lengths - lengths)[:, None]
        return Panel(
            targets, _starts(lengths), lengths, self.owners, self.past[rows], self.future[rows],
            _starts(kept), self.static, first_negative,
        )  # fmt: skip

    def followed_by(self, later: Panel, own: Sequence[int], gaps: Sequence[int]) -> Panel:
        """Each series of `later`, after this panel's series `own` and so many missing steps."""
        targets: list[Array] = []
        past: list[Array] = []
        future: list[Array] = []
        for number, (earlier, gap) in enumerate(zip(own, gaps, strict=True)):
            pairs = zip(self._rows(earlier), later._rows(number), strict=True)
            for joined, (before, after) in zip((targets, past, future), pairs, strict=True):
                padded = np.pad(before, [(0, 0), (0, gap), (0, 0)], constant_values=np.nan)
                joined += list(np.concatenate([padded, after], axis=1))
        steps, counts = np.array([*map(len, past)]), np.bincount(later.owners)
        rows = map(np.concatenate, (targets, past, future))
        return self.assemble(next(rows), steps, counts, next(rows), next(rows), later.static)

    def _rows(self, series: int) -> tuple[Array, Array, Array]:
        """A series' targets, and its past and future covariates, each as (parts, time, width)."""
        first, end = self.owners.searchsorted([series, series + 1])
        steps, start, offset = self.lengths[first], self.starts[first], self.offsets[series]
        targets = self.targets[start : start + (end - first) * steps].reshape(
            end - first, steps, -1
        )
        own = slice(offset, offset + steps)
        return targets, self.past[None, own], self.future[None, own]

    def sample(self, low: Array, high: Array, most: int, rng: np.random.Generator) -> Cutoffs:
        """In order, at most so many of the cutoffs from each track's `low` to its `high`."""
        counts = np.maximum(high - low + 1, 0)
        total, firsts = int(counts.sum()), _starts(counts)
        picks = np.sort(rng.choice(total, min(most, total), replace=False, shuffle=False))
        tracks = firsts.searchsorted(picks, "right") - 1
        return Cutoffs(tracks, low[tracks] + picks - firsts[tracks])

    def cut(self, cutoffs: Cutoffs, length: int, horizon: int) -> Windows:
        tracks, ends = cutoffs
        steps, owners = ends[:, None] + np.arange(-length, horizon), self.owners[tracks]
        before, lengths = steps[:, :length], self.lengths[tracks]
        return Windows(
            _gather(self.targets, self.starts[tracks], lengths, before),
            _gather(self.past, self.offsets[owners], lengths, before),
            _gather(self.future, self.offsets[owners], lengths, steps),
            self.static[owners],
            self.first_negative[tracks] < (ends - length)[:, None],
        )

    def actual(self, cutoffs: Cutoffs, horizon: int) -> Array:
        """What follows each cutoff: (cutoffs, horizon, targets)."""
        tracks, steps = cutoffs.tracks, cutoffs.ends[:, None] + np.arange(horizon)
        return _gather(self.targets, self.starts[tracks], self.lengths[tracks], steps)

    def windows(
        self, cutoffs: Cutoffs, window: int, horizon: int
    ) -> Iterator[tuple[Array, Windows]]:
        """Chunks of windows of like lengths, each with their places among the cutoffs."""
        lengths = np.minimum(cutoffs.ends, window)
        own = np.minimum(cutoffs.ends - self.observed()[0][cutoffs.tracks], lengths)
        order, targets = np.lexsort((-own, -lengths)), self.targets.shape[1]
        columns = targets + self.past.shape[1] + self.future.shape[1]
        while len(order):
            length = int(lengths[order[0]])
            size = min(CHUNK_STEPS // targets, CHUNK_VALUES // columns) // (length + horizon)
            rows, order = np.split(order, [max(size, 1)])
            yield rows, self.cut(cutoffs.take(rows), length, horizon)


def side_by_side(forecasts: Array) -> Array:
    """One series' (tracks, ..., targets) as (..., all its targets)."""
    return forecasts[0] if len(forecasts) == 1 else np.concatenate(list(forecasts), axis=-1)


def _starts(lengths: Array) -> Array:
    return np.asarray(lengths.cumsum() - lengths)


def _ranges(starts: Array, lengths: Array) -> Array:
    return np.asarray(np.arange(lengths.sum()) + (starts - _starts(lengths)).repeat(lengths))


def _gather(rows: Array, starts: Array, lengths: Array, steps: Array) -> Array:
    if not rows.shape[1]:
        return np.empty((*steps.shape, 0), rows.dtype)
    found = rows.take(starts[:, None] + steps, axis=0, mode="clip")
    found[(steps < 0) | (steps >= lengths[:, None])] = np.nan
    return found
