"""Series to forecast from a frame, which is wide, long or has its dates across, and back."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...checks import Array
from .libraries import from_pandas, to_pandas
from .rows import Rows, read_rows
from .series import Form, Reading, Series
from .spacing import evenly_spaced
from .times import FIRST_YEAR, LAST_YEAR, holds_times, is_time, parse_times

# The names that a table with its dates across gives to its times and its values.
TIME, VALUE = "time", "value"
# The text of a number, maybe with a currency or a unit, has a digit near its start.
AMOUNT = re.compile(r"\W{0,3}\d")


def read_frame(name: str, data: Any, reading: Reading) -> tuple[list[Series], Form] | None:
    """None if `data` is neither a frame nor a series."""
    if (found := to_pandas(data)) is None:
        return None
    frame, form = found
    if form["series"]:
        reading = reading._replace(time_column=None, id_column=None)
    elif dates := _dates_across(name, frame, reading):
        frame, reading = _stacked(name, frame, dates, reading, form)
    rows = read_rows(name, frame, reading, form)
    if rows.times is None or reading.lookup:
        return rows.series(), form
    if not reading.targets:
        counts_rows = form["time"] is None and rows.times.dtype.kind == "i" and not rows.calendar
        rows = _without_remarks(rows, reading, not counts_rows)
    return evenly_spaced(rows, reading), form


def write_frame(forecasts: Sequence[Array], series: Sequence[Series], form: Form) -> Any:
    horizon, keys = len(forecasts[0]), {}
    if "across" in form:
        return _write_across(forecasts, series, form)
    frame = pd.DataFrame(np.concatenate(forecasts), columns=list(series[0].columns))
    if "id" in form:
        keys["id"] = pd.Index([one.id for one in series], name=form["id"]).repeat(horizon)
    if "time" in form:
        keys["time"] = _times_ahead(series, horizon).rename(form["time"])
    for role, key in reversed(keys.items()):
        if role not in form["index"]:
            frame.insert(0, key.name, key)
    if form["index"]:
        frame = frame.set_index([keys[role] for role in form["index"]])
    return from_pandas(frame, form)


def _times_ahead(series: Sequence[Series], horizon: int) -> Any:
    if len(series) == 1:
        return series[0].stamps(horizon)
    # Most series end together, and pandas is slow to make each range.
    ends = np.array([one.times[-1] for one in series if one.times is not None])
    _, examples, codes = np.unique(ends, return_index=True, return_inverse=True)
    first, *rest = [series[number].stamps(horizon) for number in examples]
    return first.append(rest).take((horizon * codes[:, None] + np.arange(horizon)).ravel())


def _without_remarks(rows: Rows, reading: Reading, has_times: bool) -> Rows:
    """Leave out the columns that have no part and nothing to forecast."""
    free = {name: values for name, values in rows.columns.items() if name not in reading.covariates}
    idle = [
        name for name in free if isinstance(name, str) and _is_idle(name, free[name], has_times)
    ]
    if len(idle) == len(free):
        return rows
    if named := [name for name in idle if not name.startswith("Unnamed: ")]:
        warnings.warn(
            f"the columns {named!r:.200} of {rows.name} have no numbers to forecast, and are left "
            "out; name them as covariates if they matter, or set target_columns",
            stacklevel=6,
        )
    return rows._replace(columns={c: v for c, v in rows.columns.items() if c not in idle})


def _is_idle(name: str, values: Array, has_times: bool) -> bool:
    """Empty, remarks, or the row numbers that pandas writes to a file."""
    if values.dtype != object:
        counts_rows = name == "Unnamed: 0" and np.array_equal(np.sort(values), range(len(values)))
        return counts_rows or bool(np.isnan(values).all())
    kinds = [str(value) for value in pd.unique(values) if value is not None]
    # Without times to show it, a column of text may be the ids of several series.
    return not kinds or (has_times and 2 * sum(bool(AMOUNT.match(k)) for k in kinds) < len(kinds))


def _dates_across(name: str, frame: Any, reading: Reading) -> list[Any]:
    """The columns whose names are dates, if the rows have no times of their own."""
    labels, form = frame.columns, reading.date_format
    if reading.time_column is not None or len(labels) < 2 or labels.nlevels > 1:
        return []
    shapes = labels.astype(str).str.strip().str.replace(r"\d", "0", regex=True)
    years = pd.to_numeric(labels.astype(str).where(shapes == "0000"))
    is_year = (years >= FIRST_YEAR) & (years < LAST_YEAR)
    # Labels of one shape are alike, and there may be many.
    examples = dict(zip(shapes[::-1], labels[::-1], strict=True))
    dated = [shape for shape, label in examples.items() if is_time(str(label).strip(), form)]
    dates = list(labels[shapes.isin(dated) | is_year])
    others = labels.difference(dates, sort=False)
    if 2 * len(dates) < len(labels) + 1 or holds_times(frame.index, form):
        return []
    if any(holds_times(frame[column], form) for column in others):
        return []
    if not dated:
        if not is_year[shapes == "0000"].all():
            return []
        if not len(others) and frame.index.dtype.kind != "O":
            raise ValueError(
                f"the columns of {name}, {dates[0]} to {dates[-1]}, may be years or the names of "
                "series; for years transpose it, and for names give them a prefix"
            )
    return dates


def _stacked(
    name: str, frame: Any, dates: list[Any], reading: Reading, form: Form
) -> tuple[Any, Reading]:
    """The long table of one that has a row for each series and a column for each date."""
    others = list(frame.columns.difference(dates, sort=False))
    key = reading.id_column
    if key is None:
        key = _id_column(frame, [own for own in others if own not in reading.covariates])
    in_index = key not in others
    ids = frame.index if in_index else pd.Index(frame[key])
    if ids.nlevels > 1 or not ids.is_unique:
        raise ValueError(f"{name} has its dates across, so needs one distinct id for each row")
    form["across"] = (ids.name, in_index)
    if all(re.fullmatch(r"\d{4}", str(date).strip()) for date in dates):
        form["years"] = "str" if isinstance(dates[0], str) else "int64"
    times = parse_times(f"the header of {name}", pd.Index(dates), reading.date_format)
    each = np.arange(len(frame)).repeat(len(dates))
    long = frame[[column for column in others if column in reading.covariates]].iloc[each]
    long.index = pd.MultiIndex.from_arrays(
        [ids[each], times[np.tile(np.arange(len(dates)), len(frame))]], names=["id", TIME]
    )
    long[VALUE] = frame[dates].to_numpy().ravel()
    return long.infer_objects(), reading._replace(
        id_column="id", time_column=TIME, date_format=None
    )


def _id_column(frame: Any, free: list[Any]) -> Any:
    """Text, or else numbers in the first column. Other numbers may be each row's total or mean."""
    names = [column for column in free if frame[column].dtype.kind == "O"]
    counts_rows = frame.index.name is None and frame.index.dtype.kind in "iu"
    names += [column for column in frame.columns[:1] if counts_rows and column in free]
    return next((column for column in names if frame[column].is_unique), None)


def _write_across(forecasts: Sequence[Array], series: Sequence[Series], form: Form) -> Any:
    name, in_index = form["across"]
    times = series[0].stamps(len(forecasts[0]))
    if "years" in form:
        times = getattr(times, "year", times).astype(form["years"])
    is_pandas = form["library"] == "pandas"
    frame = pd.DataFrame(
        np.stack(forecasts)[..., 0],
        pd.Index([one.id for one in series], name=name),
        times if is_pandas else pd.Index(times).astype(str),
    )
    return from_pandas(frame if in_index else frame.reset_index(), form)
