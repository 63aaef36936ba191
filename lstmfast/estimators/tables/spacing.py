"""Series at even steps: the frequency of their times, and a row for each time that has none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ...checks import Array
from . import calendars
from .calendars import DAY, WEEK, Calendar
from .rows import Rows, listed
from .series import Reading, Series

# With its gaps, a series may have this many steps for each row, or else this many in all.
MOST_STEPS_PER_ROW, FEW_STEPS = 100, 100_000
# A stray time counts for this many gaps, so that it is named only if it is really one.
STRAY = 100
# Opening hours are taken from this many days or weeks at least, and must be kept this well.
REPEATS, KEPT = 3, 0.8


def evenly_spaced(rows: Rows, reading: Reading) -> list[Series]:
    """The series, with one frequency and a step for each of its times."""
    assert rows.times is not None and rows.calendar is not None
    times, series = rows.times, rows.series()
    allows_gaps = reading.freq is not None or reading.fill_value is not None
    freq = calendars.plain_freq(reading.freq)
    if freq in (None, "infer") or "period" in rows.calendar:
        longest = series[rows.lengths.argmax()]
        freq = _find_freq(longest, allows_gaps, rows.stated_freq, reading.usual_freq)
    calendar = rows.calendar | {"freq": freq}
    step = calendars.step_size(times, freq)
    if times.dtype.kind in "iu" and step % 1:
        raise ValueError(f"freq must be an integer for times that are integers, got {freq!r}")

    # Most tables have one grid for all their series, so each need not make its own.
    ends = np.array([times.min(), times.max()])
    shared = calendars.between(ends, calendar) if _is_dense(ends, step, len(times)) else times[:0]
    places, starts = calendars.find(times, shared), rows.lengths.cumsum() - rows.lengths
    on_shared = np.minimum.reduceat(places, starts) >= 0
    if times.dtype.kind == "f":
        on_shared &= len(series) == 1
    firsts, stops = places[starts], places[starts + rows.lengths - 1] + 1
    if reading.fill_value is not None:
        stops[:] = len(shared)
    spaced = []
    for one, start, first, stop, fits in zip(series, starts, firsts, stops, on_shared, strict=True):
        if fits and stop - first == one.steps:
            spaced.append(one._replace(calendar=calendar))
            continue
        one = one._replace(calendar=calendar)
        if fits:
            grid, own = shared[first:stop], places[start : start + one.steps] - first
        else:
            grid, own = _own_grid(one, step)
        if len(grid) > one.steps:
            if not allows_gaps:
                raise ValueError(_gap_message(one, np.delete(grid, own)))
            one = _filled(one, grid, own, reading)
        spaced.append(one)
    return spaced


def _is_dense(times: Array, step: Any, rows: int) -> bool:
    return bool((times[-1] - times[0]) / step <= max(MOST_STEPS_PER_ROW * rows, FEW_STEPS))


def _own_grid(one: Series, step: Any) -> tuple[Array, Array]:
    assert one.times is not None and one.calendar is not None
    times, calendar = one.times, one.calendar
    if not _is_dense(times, step, len(times)):
        widest = int(np.diff(times).argmax())
        raise ValueError(
            f"{one.label} would be nearly all gaps at the frequency {_named(calendar)}, the widest "
            f"between {listed(times[widest : widest + 2], calendar)}; correct a wrong time, "
            "resample it, or pass the values without times"
        )
    grid = calendars.between(times, calendar)
    places = calendars.find(times, grid)
    if len(stray := times[(places < 0) | (np.diff(places, prepend=-1) == 0)]):
        raise ValueError(
            f"{one.label} has times that are off its frequency {_named(calendar)}: "
            f"{listed(stray, calendar)}; resample it, set another freq, or pass the values "
            "without times"
        )
    return grid, places


def _filled(one: Series, grid: Array, places: Array, reading: Reading) -> Series:
    columns = {}
    for name, values in one.columns.items():
        is_target = name in reading.targets if reading.targets else name not in reading.covariates
        columns[name] = np.full(len(grid), reading.fill_value if is_target else None, values.dtype)
        columns[name][places] = values
    return one._replace(columns=columns, times=grid)


def _named(calendar: Calendar) -> str:
    freq = calendar.get("period", calendar["freq"])
    return "of its calendar" if isinstance(freq, tuple) else repr(freq)


def _gap_message(one: Series, absent: Array) -> str:
    assert one.calendar is not None
    freq = "'infer'" if isinstance(one.calendar["freq"], tuple) else _named(one.calendar)
    return (
        f"{one.label} has gaps: no row for {listed(absent, one.calendar)}; set freq={freq} if "
        "their values are missing, as on holidays, or fill_value=0 if they are zero, as on days "
        "without a sale; or pass the values without times"
    )


def _find_freq(one: Series, allows_gaps: bool, *likely: Any) -> Any:
    """The frequency whose grid holds all the series' times with the fewest gaps."""
    assert one.times is not None and one.calendar is not None
    times, calendar = one.times, one.calendar
    if "period" in calendar:
        return calendar["freq"]
    if times.dtype.kind != "M":
        return _common_step(one.label, times, likely[-1])
    best, fewest = None, np.inf
    for freq in _candidates(calendars.to_index(times, calendar), likely):
        if not _is_dense(times, calendars.step_size(times, freq), len(times)):
            continue
        grid = calendars.between(times, calendar | {"freq": freq})
        shared = int((calendars.find(times, grid) >= 0).sum())
        faults = len(grid) - shared + (len(times) - shared) * (FEW_STEPS if allows_gaps else STRAY)
        if not faults:
            return freq
        if faults < fewest:
            best, fewest = freq, faults
    if best is None:
        raise ValueError(
            f"{one.label} has times with no regular spacing ({listed(times, calendar)}); "
            "resample it, set freq, or pass the values without times"
        )
    return best


def _common_step(label: str, times: Array, usual: Any) -> Any:
    """Of numbers or durations."""
    steps = np.diff(times)
    if not len(steps):
        if usual and isinstance(usual, str) == (times.dtype.kind == "m"):
            return usual
        if times.dtype.kind in "iu":
            return 1
        raise ValueError(f"{label} has only one time, which does not tell its step; set freq")
    if times.dtype.kind == "f":
        counts = np.rint(steps / np.sort(steps)[len(steps) // 4]).clip(min=1)
        return float(f"{(times[-1] - times[0]) / counts.sum():.12g}")
    step = np.gcd.reduce(steps.astype(np.int64)).astype(steps.dtype)
    return calendars.plain_freq(pd.Timedelta(step)) if times.dtype.kind == "m" else int(step)


def _candidates(index: Any, likely: tuple[Any, ...]) -> Iterator[Any]:
    """Lazily, as the first is usually right. Short runs show the frequency between gaps."""
    stated, usual = likely
    if stated:
        yield stated
    # One that is too fine would win where the times have gaps, or are too few to show theirs.
    if isinstance(usual, str | tuple):
        times, calendar = calendars.to_times(index[:1])
        if (
            len(index) == 1
            or calendars.following(times, calendar | {"freq": usual}, 1)[0] >= index[1]
        ):
            yield usual
    starts, seen = np.linspace(0, max(len(index) - 3, 0), 12).astype(int), {None}
    for run in (index, *(index[start : start + size] for size in (8, 3) for start in starts)):
        if (freq := pd.DatetimeIndex(run, freq="infer").freqstr) not in seen:
            seen.add(freq)
            yield freq
    if len(index) > 1:
        yield from _sparse_candidates(calendars.wall_clock(index))


def _sparse_candidates(wall: Any) -> Iterator[Any]:
    """For times that may have no even run at all, and for opening hours."""
    months = int(np.gcd.reduce(np.diff(12 * wall.year + wall.month)))
    if months and (wall.day == wall.day[0]).all():
        yield "MS" if months == wall.day[0] == 1 else ("months", months)
    elif months and wall.is_month_end.all():
        yield f"{months}ME" if months > 1 else "ME"
    seconds = np.asarray((wall - wall[0].normalize()).total_seconds()) + DAY * wall[0].day_of_week
    if (seconds % 1).any():
        return
    seconds = seconds.astype(np.int64)
    days, rest = divmod(int(np.gcd.reduce(np.diff(seconds))), DAY)
    if not rest:
        yield f"{days}D" if days > 1 else "D"
    span = seconds[-1] - seconds[0]
    if span >= (REPEATS - 0.5) * WEEK:
        slots, counts = np.unique(seconds % WEEK, return_counts=True)
    elif span >= (REPEATS - 0.5) * DAY and rest:
        passed = np.arange(seconds[0] // DAY, seconds[-1] // DAY)
        open_days = np.setdiff1d(np.arange(7), np.setdiff1d(passed, seconds // DAY) % 7)
        hours, counts = np.unique(seconds % DAY, return_counts=True)
        slots = (DAY * open_days[:, None] + hours).ravel()
    else:
        return
    if counts.min() > 1 and len(seconds) >= KEPT * len(slots) * span / WEEK:
        yield "weekly", slots.tolist()
