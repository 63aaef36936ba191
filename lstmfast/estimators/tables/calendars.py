"""Time indexes: parsing, frequency, gaps, and the times that follow.

Times are NumPy arrays (dates in UTC, periods' ordinals, or integers) beside a calendar: a dict of
"freq", "tz" and "period". Both are plain values, so a model file can hold them.
"""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from ...checks import Array

Calendar: TypeAlias = dict[str, Any]
SHOWN = 3
# In seconds.
DAY = 86_400
YEAR = 365.2425 * DAY


def date_formats(text: str) -> list[str]:
    """The ways to read this as a date."""
    with warnings.catch_warnings(action="ignore"):
        guesses = [pd.tseries.api.guess_datetime_format(text, first) for first in (False, True)]
    return [guess for guess in dict.fromkeys(guesses) if guess and not guess.startswith("%Y-%d")]


def parse_times(name: str, values: Any, date_format: str | None) -> Any:
    """A pandas index of dates, periods or integers."""
    index = pd.Index(values)
    if index.hasnans:
        raise ValueError(f"{name} has no time in row {index.isna().argmax()}")
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return index
    if pd.api.types.is_numeric_dtype(index) and date_format is None:
        if (fractional := index % 1 != 0).any():
            raise ValueError(f"{name} must hold dates or integers, got {index[fractional][0]}")
        return index.astype(np.int64)
    text = index.astype(str).str.strip()
    formats = [date_format] if date_format else date_formats(text[0]) or ["ISO8601"]
    if len(formats) > 1 and formats[0].startswith("%Y"):
        del formats[1]
    readings = [pd.to_datetime(text, format=f, errors="coerce", utc="%z" in f) for f in formats]
    whole = [dates for dates in readings if not dates.hasnans]
    if not whole:
        row = min(readings, key=lambda dates: dates.isna().sum()).isna().argmax()
        raise ValueError(
            f"{name} must hold dates in one format, got {text[row]!r} in row {row}; "
            "correct it, give the format as in date_format='%d/%m/%y', or pass the values alone"
        )
    if (differ := whole[0] != whole[-1]).any():
        raise ValueError(
            f"{name} has ambiguous dates: {text[differ][0]!r} may have the month or the day first; "
            f"set date_format={formats[0]!r} or {formats[1]!r}"
        )
    return whole[0]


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


def stated_freq(index: Any) -> Any:
    """The frequency that an index carries, as a plain value, or None."""
    freq = getattr(index, "freq", None)
    if isinstance(freq, pd.offsets.CustomBusinessDay):
        return "workdays", freq.n, freq.calendar.weekmask.tolist(), list(map(str, freq.holidays))
    # An offset without a name has a description in angle brackets instead.
    return None if freq is None or "<" in freq.freqstr else freq.freqstr


def to_index(times: Array, calendar: Calendar) -> Any:
    if "period" in calendar:
        return pd.PeriodIndex.from_ordinals(times, freq=calendar["period"])
    index = pd.Index(times)
    return index.tz_localize("UTC").tz_convert(calendar["tz"]) if "tz" in calendar else index


def following(last: Array, calendar: Calendar, steps: int) -> Any:
    freq = calendar["freq"]
    if last.dtype.kind != "M":
        return to_index(last + freq * np.arange(1, steps + 1), calendar)
    start = to_index(last, calendar)[0]
    return pd.date_range(start, periods=steps + 1, freq=_offset(freq), unit=start.unit)[1:]


def seasons(times: Array, calendar: Calendar) -> tuple[int, ...]:
    """How many steps the two shortest of an hour, a day, a week and a year hold."""
    if times.dtype.kind != "M" and "period" not in calendar:
        return ()
    freq = calendar.get("period", calendar["freq"])
    step = pd.PeriodDtype(freq).freq if "period" in calendar else to_offset(_offset(freq))
    if isinstance(step, pd.offsets.BusinessDay | pd.offsets.BusinessHour):
        days = np.busdaycalendar(step.weekmask or "1111100").weekmask.sum()
        cycles = [days, 52.18 * days]
        if isinstance(step, pd.offsets.BusinessHour):
            spans = zip(step.start, step.end, strict=True)
            hours = sum((b.hour - a.hour + (b.minute - a.minute) / 60) % 24 for a, b in spans)
            cycles = [hours, hours * days]
        return tuple(round(cycle / step.n) for cycle in cycles if cycle > 1.5 * step.n)
    start = pd.Timestamp("2001-01-01") + step
    seconds = ((start + 4 * step) - start).total_seconds() / 4
    if seconds > 7 * DAY:
        return tuple(n for n in [round(YEAR / seconds)] if n > 1)
    counts = [cycle / seconds for cycle in (DAY, 7 * DAY)]
    counts = [3600 / seconds, *counts] if seconds < 300 else counts
    whole = [round(count) for count in counts if count > 1 and count == round(count)]
    return (*whole, round(YEAR / seconds))[:2]


def check_distinct(label: str, times: Array, calendar: Calendar) -> None:
    if len(repeated := np.unique(times[1:][times[1:] == times[:-1]])):
        raise ValueError(
            f"{label} has duplicate times: {_listed(repeated, calendar)}; keep one row for each, "
            "or set id_column if the rows belong to several series"
        )


def find_freq(label: str, times: Array, calendar: Calendar, *likely: Any) -> Any:
    """The frequency whose grid holds all these sorted, distinct times with the fewest gaps."""
    if "period" in calendar:
        return calendar["freq"]
    if times.dtype.kind != "M":
        return int(np.gcd.reduce(np.diff(times))) or 1
    best, fewest = None, np.inf
    for freq in _candidates(to_index(times, calendar), likely):
        grid = _grid(times, calendar | {"freq": freq})
        # A stray time counts for more than a gap, so that it is named only if it is really one.
        shared = np.isin(times, grid).sum()
        faults = len(grid) - shared + 100 * (len(times) - shared)
        if not faults:
            return freq
        if faults < fewest:
            best, fewest = freq, faults
    if best is None:
        raise ValueError(
            f"{label} has times with no regular spacing ({_listed(times, calendar)}); "
            "resample it, or set freq"
        )
    return best


def regular(label: str, times: Array, calendar: Calendar, allow_gaps: bool) -> Array:
    """Every time from the first to the last, at the calendar's frequency."""
    grid, freq = _grid(times, calendar), calendar.get("period", calendar["freq"])
    if np.array_equal(grid, times):
        return grid
    if len(stray := np.setdiff1d(times, grid)):
        raise ValueError(
            f"{label} has times that are off its frequency {freq!r}: {_listed(stray, calendar)}; "
            "resample it, or set another freq"
        )
    if not allow_gaps:
        may_be_dates = not calendar.keys() - {"freq"} and times.dtype.kind != "M" and times[0] > 1e5
        raise ValueError(
            f"{label} has gaps: no row for {_listed(np.setdiff1d(grid, times), calendar)}; set "
            f"freq={freq!r} to treat them as missing values, or pass the values without times"
            + ("; dates such as 202401 need date_format='%Y%m'" if may_be_dates else "")
        )
    return grid


def _offset(freq: Any) -> Any:
    """Tuples stand for what pandas has no name for: a day in mid-month, and custom working days."""
    match freq:
        case ("months", count):
            return pd.DateOffset(months=count)
        case ("workdays", count, week, holidays):
            return pd.offsets.CustomBusinessDay(count, weekmask=tuple(week), holidays=holidays)
    return freq


def _grid(times: Array, calendar: Calendar) -> Array:
    if (times.dtype.kind == "M") == isinstance(freq := calendar["freq"], int | np.integer):
        raise ValueError(f"freq must be like 'D' for dates and an integer otherwise, got {freq!r}")
    if times.dtype.kind != "M":
        return np.arange(times[0], times[-1] + 1, freq)
    first, last = to_index(times[[0, -1]], calendar)
    return to_times(pd.date_range(first, last, freq=_offset(freq), unit=first.unit))[0]


def _candidates(index: Any, likely: tuple[Any, ...]) -> Iterator[Any]:
    """Lazily, as the first is usually right. Short runs show the frequency between gaps."""
    for freq in likely:
        # One that is far too fine for these times would make a huge grid.
        if isinstance(freq, str | tuple) and (
            len(index) == 1 or index[0] + to_offset(_offset(freq)) >= index[1]
        ):
            yield freq
    starts, seen = np.linspace(0, max(len(index) - 3, 0), 12).astype(int), {None}
    for run in (index, *(index[start : start + size] for size in (8, 3) for start in starts)):
        if (freq := pd.DatetimeIndex(run, freq="infer").freqstr) not in seen:
            seen.add(freq)
            yield freq
    if len(index) > 1 and (index.day == index.day[0]).all():
        months = np.gcd.reduce(np.diff(12 * index.year + index.month))
        yield from [("months", int(months))] if months else []


def _listed(times: Array, calendar: Calendar) -> str:
    more = f" and {len(times) - SHOWN} more" if len(times) > SHOWN else ""
    return ", ".join(to_index(times[:SHOWN], calendar).astype(str)) + more
