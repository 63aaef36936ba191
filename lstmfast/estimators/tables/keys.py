"""Which columns or index levels of a frame tell each row's series and time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .libraries import to_pandas_index
from .series import Form, Reading
from .times import holds_times, join_parts

# A column of numbers with one of these names tells the time, if no series has a value twice.
TIME_NAMES = (
    "date", "ds", "timestamp", "time", "year", "quarter", "month", "week", "day", "period", "step",
    "cycle", "seconds", "t",
)  # fmt: skip
# These start again, so their order need not be that of time.
CYCLES = ("quarter", "month", "week", "day")
# Dates that are spread over columns, the finest first.
DATE_PARTS = (("year", "month", "day"), ("year", "month"), ("year", "week"), ("year", "quarter"))


def take_keys(name: str, frame: Any, reading: Reading, form: Form) -> dict[str, Any]:
    """Remove the "id" and the "time" from the frame, and note in `form` where they were."""
    levels = [to_pandas_index(frame.index.get_level_values(n)) for n in range(frame.index.nlevels)]
    keys, in_index, free = {}, [], list(levels)
    for role, given in (("id", reading.id_column), ("time", reading.time_column)):
        if given is None:
            continue
        if given in frame.columns:
            keys[role] = pd.Index(frame.pop(given))
        elif given in frame.index.names:
            keys[role] = levels[frame.index.names.index(given)]
            free = [level for level in free if level is not keys[role]]
            in_index.append(role)
        else:
            raise ValueError(f"{name} has no {role}_column {given!r}, only {list(frame.columns)}")
    if "time" not in keys:
        dated = [level for level in free if holds_times(level, reading.date_format)]
        named = [level for level in free if str(level.name).lower() in TIME_NAMES]
        level = (dated or named or free or [None])[-1] if form["library"] == "pandas" else None
        counts_rows = len(levels) == 1 and levels[0].name is None and levels[0].dtype.kind in "iu"
        may_be_named = not form["series"] and (level is None or counts_rows)
        column = None if dated else _take_time(name, frame, reading, keys.get("id"), may_be_named)
        if column is not None:
            keys["time"] = column
        elif level is not None:
            if counts_rows and not reading.lookup:
                _check_order(name, level, keys.get("id"))
            if not (counts_rows and ("id" in keys or reading.lookup)):
                keys["time"], free = level, [other for other in free if other is not level]
                in_index.append("time")
    if "id" not in keys and len(levels) == 2 and len(free) == 1:
        keys["id"] = free[0]
        in_index.insert(0, "id")
    form.update({role: key.name for role, key in keys.items()}, index=in_index)
    return keys


def _take_time(name: str, frame: Any, reading: Reading, ids: Any, may_be_named: bool) -> Any:
    """The column that holds dates, or else one whose name says that it tells the time."""
    types = {
        column: dtype
        for column, dtype in frame.dtypes.items()
        if column not in reading.covariates and column not in reading.targets
    }
    dated = [
        column
        for column, dtype in types.items()
        if dtype.kind in "OMm" and holds_times(frame[column], reading.date_format)
    ]
    if len(dated) > 1:
        raise ValueError(f"{name} has dates in the columns {dated}: set time_column")
    if dated:
        return pd.Index(frame.pop(dated[0]))
    if not may_be_named:
        return None
    named = {str(column).strip().lower(): column for column in types}
    for parts in DATE_PARTS:
        if named.keys() >= set(parts):
            dates = join_parts(name, {part: frame.pop(named[part]) for part in parts})
            return dates.rename("date")
    for word in TIME_NAMES if len(frame.columns) > 1 else ():
        if word in named and _tells_time(name, frame[named[word]], ids, word):
            return pd.Index(frame.pop(named[word]))
    return None


def _tells_time(name: str, column: Any, ids: Any, word: str) -> bool:
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    present = ~np.isnan(values)
    if word in ("year", "date"):
        # Twice in a series is then a fault, for the message on duplicate times.
        return bool(present.any())
    groups = np.zeros(len(values), int) if ids is None else pd.factorize(ids)[0]
    pairs = pd.DataFrame({"id": groups[present], "time": values[present]})
    if pairs.empty or pairs.duplicated().any():
        return False
    changes = pairs.groupby("id")["time"].diff().dropna()
    if (changes > 0).all() or (changes < 0).all():
        return True
    if word in CYCLES and (changes < 0).groupby(pairs["id"]).sum().max() == 1:
        raise ValueError(
            f"column {column.name!r} of {name} falls back once, so it may start again or the rows "
            "may be out of order; add a column of dates, or set time_column to sort by it"
        )
    # Fractions in no order are measurements, such as the time that something took.
    return bool((pairs["time"] % 1 == 0).all())


def _check_order(name: str, row_numbers: Any, ids: Any) -> None:
    """Without times, shuffled rows would pass for a series."""
    if row_numbers.is_monotonic_increasing:
        return
    groups = np.zeros(len(row_numbers)) if ids is None else pd.factorize(ids)[0]
    if (pd.Series(row_numbers).groupby(groups).diff() < 0).any():
        raise ValueError(
            f"{name} has an integer index that is out of order: set time_column, call sort_index() "
            "if the index tells the time, or reset_index(drop=True) if the rows are in order"
        )
