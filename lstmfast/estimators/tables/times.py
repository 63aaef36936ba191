"""Times as people write them, read by pandas into dates, periods, durations or numbers."""

from __future__ import annotations

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

# What pandas reads but does not guess. Each day may be followed by a time of day.
MONTH_FORMATS = (
    "%b %Y", "%b-%Y", "%b/%Y", "%b. %Y", "%Y %b", "%Y-%b", "%m/%Y", "%m-%Y", "%m.%Y", "%Y/%m",
    "%YM%m", "%b-%y", "%b %y",
)  # fmt: skip
DAY_FORMATS = (
    "%m/%d/%Y", "%d/%m/%Y", "%Y-%m-%d", "%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%d %b %y",
)  # fmt: skip
CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
QUARTER = re.compile(r"(?i)^(?:(\d{4})\W?Q([1-4])|Q([1-4])\W?(\d{4})|([1-4])Q\W?(\d{4}))$")
WEEK = re.compile(r"(?i)^(\d{4})\W?W(\d\d?)(?:-([1-7]))?$")
DURATION = re.compile(r"^(?:-?\d+ days? \+?)?\d+:\d\d(:\d\d(?:\.\d+)?)?$")
# Any but a year, which is a date.
NUMBER = re.compile(r"^(?![12]\d{3}$)[-+]?\d*\.?\d+([eE][-+]?\d+)?$")
# Numbers are taken for dates only within these years.
FIRST_YEAR, LAST_YEAR = 1800, 2200


def holds_times(values: Any, date_format: str | None) -> bool:
    """Whether a column's type or its first text says that it holds times."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.dtype.categories
    if values.dtype.kind in "Mm" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    if values.dtype.kind != "O" or not len(present := values[:1000].dropna()):
        return False
    return is_time(str(present.array[0]).strip(), date_format)


def is_time(text: str, date_format: str | None) -> bool:
    if date_format:
        return _fits(text, date_format)
    if not re.search(r"\d", text) or not pd.isna(pd.to_numeric(text, errors="coerce")):
        return False
    return any(kind.match(text) for kind in (QUARTER, WEEK, DURATION)) or bool(_formats(text))


def parse_times(name: str, values: Any, date_format: str | None, counts: bool = False) -> Any:
    """A pandas index. With `counts`, integers such as 202401 stay integers."""
    index = pd.Index(values)
    if index.hasnans:
        raise ValueError(f"{name} has no time in row {index.isna().argmax()}")
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return index
    # A long table repeats each time for each series.
    codes, distinct = index.factorize()
    distinct = pd.Index(np.asarray(distinct))
    if pd.api.types.is_numeric_dtype(distinct) and date_format is None:
        return _from_numbers(name, distinct, counts).take(codes)
    if distinct.dtype.kind in "Mm":
        return distinct.take(codes)
    text = distinct.astype(str).str.strip()
    readings = _readings(text, date_format)
    whole = {form: times for form, times in readings.items() if not times.hasnans}
    if not whole:
        wrong = min(readings.values(), key=lambda times: times.isna().sum()).isna().argmax()
        raise ValueError(
            f"{name} must hold dates in one format, got {text[wrong]!r:.60} in row "
            f"{(codes == wrong).argmax()}; correct it, leave out a row of titles, units or totals, "
            "give the format as in date_format='%d/%m/%y', or pass the values alone"
        )
    (form, times), *others = whole.items()
    for other_form, other in others:
        if (differ := times != other).any():
            raise ValueError(
                f"{name} has ambiguous dates: {text[differ][0]!r} may have the month or the day "
                f"first; set date_format={form!r} or {other_form!r}"
            )
    return (_from_numbers(name, times, counts) if form == "numbers" else times).take(codes)


def join_parts(name: str, parts: dict[str, Any]) -> Any:
    """Text dates from a year and its "quarter" or "week", or its "month" and maybe "day"."""
    if absent := [part for part, values in parts.items() if values.isna().any()]:
        raise ValueError(f"{name} has no {absent[0]} in row {parts[absent[0]].isna().argmax()}")
    text = {
        part: pd.Index(values).astype(str).str.strip().str.removesuffix(".0")
        for part, values in parts.items()
    }
    if "month" in text:
        return text["year"] + "-" + text["month"] + "-" + text.get("day", "1")
    part, letter = ("quarter", "Q") if "quarter" in text else ("week", "W")
    return text["year"] + letter + text[part].str.upper().str.lstrip(letter)


def _readings(text: Any, date_format: str | None) -> dict[str, Any]:
    """Each way to read the first text, applied to all, with a missing value where it fails."""
    first = text[0]
    if not date_format:
        if QUARTER.match(first):
            quarters = text.str.replace(QUARTER, r"\1\4\6Q\2\3\5", regex=True)
            return {"quarters": pd.PeriodIndex(quarters.where(text.str.match(QUARTER)), freq="Q")}
        if week := WEEK.match(first):
            days = text.str.replace(WEEK, r"\1-\2-" + (r"\3" if week[3] else "1"), regex=True)
            return {"weeks": pd.to_datetime(days, format="%G-%V-%u", errors="coerce")}
        if clock := DURATION.match(first):
            return {
                "durations": pd.to_timedelta(text + ("" if clock[1] else ":00"), errors="coerce")
            }
        if NUMBER.match(first):
            return {"numbers": pd.to_numeric(text, errors="coerce")}
    formats = [date_format] if date_format else _formats(first)
    # "Jan-16" is a month only if "Feb-16" comes next, and not "Jan-17".
    if not date_format and len(text) > 1 and text[1][:3] == first[:3]:
        formats = [form for form in formats if not re.fullmatch("%[bB].%y", form)]
    # ISO 8601 lets the precision vary, as from 00:00:00 to 00:00:00.5.
    if not date_format and (not formats or formats[0].startswith("%Y-%m-%d")):
        formats = ["ISO8601"]
    zoned = re.search(r":\d\d(\.\d+)? ?(Z|[-+]\d\d:?\d\d)$", first) is not None
    return {
        form: pd.to_datetime(text, format=form, errors="coerce", utc=zoned or "%z" in form)
        for form in formats
    }


def _formats(text: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        guesses = [pd.tseries.api.guess_datetime_format(text, first) for first in (False, True)]
    found = [guess for guess in guesses if guess and not re.match(r"%Y\W?%d", guess)]
    if not found and re.fullmatch(r"\w+\W+\w+(\W+\d+( [\d:]+( [AP]M)?)?)?|\d+M\d+", text):
        clocks = CLOCK_FORMATS[1:] if ":" in text else CLOCK_FORMATS[:1]
        known = [day + clock for day in DAY_FORMATS for clock in clocks]
        known = known if len(re.findall(r"\w+", text)) > 2 else list(MONTH_FORMATS)
        known = [form for form in known if _marks(form.replace("%", "")) == _marks(text)]
        known += [form.replace("%b", "%B") for form in known if "%b" in form]
        found = [form for form in known if _fits(text, form)]
    # May is both a month's whole name and its short one.
    found += [form.replace(*swap) for form in found for swap in (("%b", "%B"), ("%B", "%b"))]
    return list(dict.fromkeys(found))


def _marks(text: str) -> str:
    return re.sub(r"\w", "", text)


def _fits(text: str, date_format: str) -> bool:
    return not pd.isna(pd.to_datetime(text, format=date_format, errors="coerce"))


def _from_numbers(name: str, numbers: Any, counts: bool) -> Any:
    """Floats, integers, or the dates that integers such as 202401 and 20240131 spell."""
    if not np.isfinite(values := numbers.to_numpy()).all():
        raise ValueError(f"{name} must hold finite times, got {values[~np.isfinite(values)][0]}")
    if (values % 1 != 0).any():
        return numbers.astype(np.float64)
    numbers, low, high = numbers.astype(np.int64), values.min(), values.max()
    spellings = []
    if not counts and low >= FIRST_YEAR * 10**4 and high < LAST_YEAR * 10**4:
        spellings = [(numbers, "%Y%m%d")]
    elif not counts and low >= FIRST_YEAR * 100 and high < LAST_YEAR * 100:
        spellings = [(numbers * 100 + 1, "%Y%m%d")]
        # Within one year, weeks cannot be told from a count.
        spellings += [(numbers * 10 + 1, "%G%V%u")] if low // 100 < high // 100 else []
    for digits, form in spellings:
        if not (dates := pd.to_datetime(digits.astype(str), format=form, errors="coerce")).hasnans:
            return dates
    return numbers
