"""Times at a frequency: those between two times, those that follow, and their seasons.

Times are NumPy arrays (dates in UTC, durations, periods' ordinals, or numbers) beside a calendar: a
dict of "freq", "tz" and "period". Both are plain values, so a model file can hold them.

A frequency is a number, one of pandas' names, or a tuple for what has no name:
("months", count) for a day in mid-month, ("weekly", seconds) for opening hours that count from the
start of Monday, and (class, count, options) for an offset with holidays or hours of its own.
"""

from __future__ import annotations

import datetime
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from ...checks import Array

Calendar: TypeAlias = dict[str, Any]
# In seconds.
HOUR, DAY, WEEK, YEAR = 3600, 86_400, 604_800, 31_556_952
OFFSETS = (
    "BusinessHour", "CustomBusinessDay", "CustomBusinessHour", "CustomBusinessMonthBegin",
    "CustomBusinessMonthEnd", "DateOffset",
)  # fmt: skip
# Times that are floats may be off by this share of a step, as they are rounded in files.
ROUNDING = 0.1


def to_times(index: Any) -> tuple[Array, Calendar]:
    if isinstance(index, pd.PeriodIndex):
        return index.asi8, {"freq": index.freq.n, "period": index.freqstr}
    if getattr(index, "tz", None) is not None:
        return index.tz_convert(None).to_numpy(), {"tz": _zone_name(index.tz)}
    return index.to_numpy(), {}


def _zone_name(zone: Any) -> str:
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is None:
        raise ValueError(
            f"times must be in a named zone or at a fixed offset, got {zone!r}; convert them, "
            "as with tz_convert('Europe/Paris')"
        )
    return str(datetime.timezone(offset))


def to_index(times: Array, calendar: Calendar) -> Any:
    if "period" in calendar:
        return pd.PeriodIndex.from_ordinals(times, freq=calendar["period"])
    index = pd.Index(times)
    return index.tz_localize("UTC").tz_convert(calendar["tz"]) if "tz" in calendar else index


def plain_freq(freq: Any) -> Any:
    """A frequency for a pandas offset or a duration. Anything else stays as it is."""
    if isinstance(freq, datetime.timedelta):
        freq = to_offset(freq)
    if not isinstance(freq, pd.offsets.BaseOffset):
        return freq
    if (kind := type(freq).__name__) not in OFFSETS:
        # An offset without a name has a description in angle brackets instead.
        return None if "<" in freq.freqstr else freq.freqstr
    options = {key: value for key, value in freq.kwds.items() if isinstance(value, int)}
    lists = {key: list(map(str, freq.kwds[key])) for key in freq.kwds.keys() & {"holidays"}}
    lists |= {
        key: [f"{at:%H:%M}" for at in freq.kwds[key]] for key in freq.kwds.keys() & {"start", "end"}
    }
    if "calendar" in freq.kwds:
        lists["weekmask"] = freq.calendar.weekmask.tolist()
    return kind, freq.n, options | lists


def step_size(times: Array, freq: Any) -> Any:
    """One step in the times' own type, or about one where steps differ."""
    if (times.dtype.kind in "Mm") == isinstance(freq, float | int | np.number):
        raise ValueError(f"freq must be like 'D' for dates and a number otherwise, got {freq!r}")
    if times.dtype.kind not in "Mm":
        return freq
    if _is_weekly(freq):
        return np.timedelta64(WEEK * 1000 // len(freq[1]), "ms")
    start = pd.Timestamp("2001-01-01") + (offset := _offset(freq))
    return ((start + offset * 4 - start) / 4).to_timedelta64()


def between(ends: Array, calendar: Calendar) -> Array:
    """Every time at the calendar's frequency, from the first of `ends` to the last."""
    freq = calendar["freq"]
    if ends.dtype.kind != "M":
        step = step_size(ends, freq)
        slack = ROUNDING * step if ends.dtype.kind == "f" else 0 * step
        return np.asarray(ends[0] + step * np.arange((ends[-1] - ends[0] + slack) // step + 1))
    first, last = to_index(ends[[0, -1]], calendar)
    return to_times(_dates(first, freq, last=last))[0]


def following(last: Array, calendar: Calendar, steps: int) -> Any:
    """An index of the `steps` times after the one in `last`."""
    freq = calendar["freq"]
    if last.dtype.kind == "M":
        return _dates(to_index(last, calendar)[0], freq, count=steps + 1)[1:]
    times = last + step_size(last, freq) * np.arange(1, steps + 1)
    if times.dtype.kind == "f":
        # So that 0.1 and 0.2 make 0.3.
        times = times.round(9 - int(np.floor(np.log10(freq))))
    return to_index(times.astype(last.dtype) if last.dtype.kind == "m" else times, calendar)


def find(times: Array, grid: Array) -> Array:
    """The place of each time among the sorted times of `grid`, or -1."""
    if not len(grid):
        return np.full(len(times), -1)
    if "f" not in (times.dtype.kind, grid.dtype.kind):
        places = grid.searchsorted(times).clip(max=len(grid) - 1)
        return np.where(grid[places] == times, places, -1)
    slack = ROUNDING * np.diff(grid).min() if len(grid) > 1 else 1e-9 * abs(grid[0])
    places = grid.searchsorted(times - slack).clip(max=len(grid) - 1)
    return np.where(np.abs(grid[places] - times) <= slack, places, -1)


def wall_clock(index: Any) -> Any:
    """Without the zone. A day that begins at 1:00, as the clocks skip midnight, begins at 0:00."""
    if index.tz is None:
        return index
    days = (wall := index.tz_localize(None)).normalize()
    return wall.where(_in_zone(days, index.tz) != index, days)


def seasons(times: Array, calendar: Calendar) -> tuple[int, ...]:
    """How many steps the two shortest of an hour, a day, a week and a year hold."""
    if times.dtype.kind != "M" and "period" not in calendar:
        return ()
    if "period" in calendar:
        start = to_index(times[:1], calendar)[0]
        seconds = ((start + 12).start_time - start.start_time).total_seconds() / 12
    elif opening := _steps_when_open(calendar["freq"]):
        day, week = opening
        return tuple(round(n) for n in (day, week, week * YEAR / WEEK) if n > 1.5)[:2]
    else:
        seconds = step_size(times, calendar["freq"]) / np.timedelta64(1, "s")
    if seconds > WEEK:
        # Months differ in length, and so would their number in a year.
        half_months = round(24 * seconds / YEAR)
        in_year = (
            24 / half_months
            if abs(half_months * YEAR / 24 / seconds - 1) < 0.06
            else YEAR / seconds
        )
        return (max(round(in_year), 1),)
    counts = [cycle / seconds for cycle in (HOUR, DAY, WEEK)][0 if seconds < 300 else 1 :]
    whole = [round(count) for count in counts if count > 1 and abs(count - round(count)) < 1e-6]
    return (*whole, round(YEAR / seconds))[:2]


def _steps_when_open(freq: Any) -> tuple[float, float] | None:
    """In a day and in a week, for a frequency that skips nights or weekends."""
    if _is_weekly(freq):
        _, each_day = np.unique(np.array(freq[1]) // DAY, return_counts=True)
        return 0 if np.ptp(each_day) else each_day[0], len(freq[1])
    offset, hours = _offset(freq), 1.0
    if isinstance(offset, pd.offsets.BusinessHour):
        spans = zip(offset.start, offset.end, strict=True)
        hours = sum((b.hour - a.hour + (b.minute - a.minute) / 60) % 24 for a, b in spans)
    elif not isinstance(offset, pd.offsets.BusinessDay):
        return None
    days = offset.calendar.weekmask.sum() if "calendar" in offset.kwds else 5
    return hours / offset.n, hours * days / offset.n


def _is_weekly(freq: Any) -> bool:
    return isinstance(freq, tuple) and freq[0] == "weekly"


def _offset(freq: Any) -> Any:
    match freq:
        case ("months", count):
            return pd.DateOffset(months=count)
        case ("workdays", count, week, holidays):  # As version 0.1 saved them.
            return pd.offsets.CustomBusinessDay(count, weekmask=tuple(week), holidays=holidays)
        case (kind, count, dict(options)) if kind in OFFSETS:
            week = {"weekmask": tuple(options["weekmask"])} if "weekmask" in options else {}
            return getattr(pd.offsets, kind)(count, **(options | week))
    return to_offset(freq)


def _dates(first: Any, freq: Any, last: Any = None, count: int | None = None) -> Any:
    """From `first`, up to `last` or `count` of them."""
    offset = None if _is_weekly(freq) else _offset(freq)
    elapses = isinstance(offset, pd.offsets.Tick) and not isinstance(offset, pd.offsets.Day)
    if first.tz is not None and not elapses:
        first_wall, last_wall = wall_clock(pd.DatetimeIndex([first, last or first]))
        return _in_zone(_dates(first_wall, freq, last and last_wall, count), first.tz)
    if offset is not None:
        return pd.date_range(first, last, count, offset, unit=first.unit)
    monday = first.normalize() - pd.Timedelta(days=first.day_of_week)
    weeks = 2 + (count // len(freq[1]) if count else (last - first).days // 7)
    seconds = (WEEK * np.arange(weeks)[:, None] + freq[1]).ravel()
    dates = (monday + pd.to_timedelta(seconds, "s")).as_unit(first.unit)
    dates = dates[dates >= first]
    return dates[:count] if count else dates[dates <= last]


def _in_zone(wall: Any, zone: Any) -> Any:
    """Of a time that occurs twice the first, and for one that is skipped the next that exists."""
    return wall.tz_localize(zone, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")
