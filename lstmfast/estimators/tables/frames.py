"""Series from frames, wide or long, and back. narwhals converts; pandas does the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...checks import Array
from .series import Category, Form, Reading, Series

try:
    import narwhals as nw
    import pandas as pd

    from . import calendars
except ImportError as error:
    raise ImportError("forecasting from frames needs the 'forecast' extra") from error


def read_frame(name: str, data: Any, reading: Reading) -> tuple[list[Series], Form] | None:
    """None if `data` is neither a frame nor a series."""
    table: Any = nw.from_native(data, allow_series=True, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.LazyFrame | nw.Series):
        return None
    table = table.collect() if isinstance(table, nw.LazyFrame) else table
    form: Form = {"library": table.implementation.value, "series": isinstance(table, nw.Series)}
    if form["series"]:
        form["name"] = table.name
        reading = reading._replace(time_column=None, id_column=None)
    frame = _to_pandas(table)
    if frame.empty:
        raise ValueError(f"{name} must have rows and columns, got shape {frame.shape}")
    keys = _take_keys(name, frame, reading, form)
    if not len(frame.columns):
        raise ValueError(f"{name} must have a column of values, besides times and series ids")
    # A spreadsheet's empty rows. Without times, such a row is a step with missing values.
    if "time" in keys:
        blank = np.asarray(keys["time"].isna()) & frame.isna().all(axis=1).to_numpy()
        if blank.any():
            frame, keys = frame[~blank], {role: key[~blank] for role, key in keys.items()}
    columns = {column: _to_numpy(frame[column]) for column in frame}

    codes, ids = pd.factorize(keys["id"]) if "id" in keys else (np.zeros(len(frame), int), None)
    if codes.min() < 0:
        raise ValueError(f"{name} has no {form['id']!r} in row {codes.argmin()}")
    ids = [None] if ids is None else ids.tolist()
    labels = [name if key is None else f"series {key!r} of {name}" for key in ids]
    times, calendar = np.arange(len(frame)), None
    if "time" in keys:
        where = "the index" if "time" in form["index"] else f"column {form['time']!r}"
        index = calendars.parse_times(f"{where} of {name}", keys["time"], reading.date_format)
        times, calendar = calendars.to_times(index)
        if not isinstance(table, nw.Series) and table.schema.get(form["time"]) == nw.Date:
            form["dates"] = True
    groups = np.split(np.lexsort((times, codes)), np.bincount(codes).cumsum()[:-1])
    series = [
        Series(label, {c: values[rows] for c, values in columns.items()}, id=key)
        for label, rows, key in zip(labels, groups, ids, strict=True)
    ]
    if calendar is None:
        return series, form
    dated = [(one, times[rows]) for one, rows in zip(series, groups, strict=True)]
    return _on_calendar(dated, calendar, reading, calendars.stated_freq(index)), form


def write_frame(forecasts: Sequence[Array], series: Sequence[Series], form: Form) -> Any:
    horizon = len(forecasts[0])
    frame = pd.DataFrame(np.concatenate(forecasts), columns=list(series[0].columns))
    keys = {}
    if "id" in form:
        keys["id"] = pd.Index([one.id for one in series], name=form["id"]).repeat(horizon)
    if "time" in form:
        # Most series end together, and pandas is slow to make each range.
        ends = [one.times[-1] for one in series if one.times is not None]
        ahead = {
            end: one.stamps(horizon) for end, one in dict(zip(ends, series, strict=True)).items()
        }
        first, *rest = [ahead[end] for end in ends]
        keys["time"] = (first.append(rest) if rest else first).rename(form["time"])
    for role, key in reversed(keys.items()):
        if role not in form["index"]:
            frame.insert(0, key.name, key)
    if form["index"]:
        frame = frame.set_index([keys[role] for role in form["index"]])
    if form["library"] == "pandas":
        return frame.iloc[:, 0].rename(form["name"]) if form["series"] else frame

    columns = {}
    for name, column in frame.items():
        values, calendar = calendars.to_times(pd.Index(column))
        if values.dtype.kind == "M" and form.get("dates"):
            values = values.astype("datetime64[D]")
        made = nw.new_series(
            name, values.tolist() if values.dtype == object else values, backend=form["library"]
        )
        if "tz" in calendar:
            made = made.dt.replace_time_zone("UTC").dt.convert_time_zone(calendar["tz"])
        columns[name] = made
    return (made if form["series"] else nw.from_dict(columns)).to_native()


def _to_pandas(table: Any) -> Any:
    """Column by column, which unlike `to_pandas` needs no PyArrow."""
    if table.implementation.is_pandas():
        return pd.DataFrame(table.to_native()).copy(deep=False)
    frame = pd.DataFrame()
    for column in [table] if isinstance(table, nw.Series) else table.iter_columns():
        values = pd.Series(column.to_numpy())
        if zone := getattr(column.dtype, "time_zone", None):
            values = values.dt.tz_localize("UTC").dt.tz_convert(zone)
        frame[column.name] = values
    return frame


def _to_numpy(column: Any) -> Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        # A missing value has the code -1.
        names = np.array([*map(Category.of, column.cat.categories), None], object)
        return np.asarray(names[column.cat.codes.to_numpy()])
    numeric = column.dtype.kind in "fiub"
    values: Array = column.to_numpy(float, na_value=np.nan) if numeric else column.to_numpy(object)
    return values if numeric else np.where(column.isna(), np.array(None), values)


def _take_keys(name: str, frame: Any, reading: Reading, form: Form) -> dict[str, Any]:
    """Remove the ids and times from the frame, and note in `form` where they were."""
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    keys, in_index = {}, []
    for role, given in (("id", reading.id_column), ("time", reading.time_column)):
        if given in frame.columns and given is not None:
            keys[role] = pd.Index(frame.pop(given))
        elif given in frame.index.names and given is not None:
            keys[role] = frame.index.get_level_values(given)
            in_index.append(role)
        elif given is not None:
            raise ValueError(f"{name} has no {role}_column {given!r}, only {list(frame.columns)}")
    free = [lv for lv in levels if all(lv.name != keys[role].name for role in in_index)]
    if "time" not in keys:
        in_levels = [level for level in free if _holds_dates(level, reading.date_format)]
        dated = [column for column in frame if _holds_dates(frame[column], reading.date_format)]
        if len(dated) > 1 and not in_levels:
            raise ValueError(f"{name} has dates in the columns {dated}: set time_column")
        if dated and not in_levels:
            keys["time"] = pd.Index(frame.pop(dated[0]))
        elif free and form["library"] == "pandas":
            level = (in_levels or free)[-1]
            counts_rows = level.name is None and len(levels) == 1 and level.dtype.kind in "iu"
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


def _check_order(name: str, row_numbers: Any, ids: Any) -> None:
    """Without times, shuffled rows would pass for a series."""
    groups = np.zeros(len(row_numbers)) if ids is None else pd.factorize(ids)[0]
    if not pd.Series(row_numbers).groupby(groups).is_monotonic_increasing.all():
        raise ValueError(
            f"{name} has an integer index that is out of order: call sort_index() if it tells the "
            "time, or reset_index(drop=True) if the rows are in order"
        )


def _holds_dates(values: Any, date_format: str | None) -> bool:
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    if values.dtype.kind != "O" or not len(present := values.dropna()):
        return False
    text = str(present.array[0]).strip()
    if date_format:
        return not pd.isna(pd.to_datetime(text, format=date_format, errors="coerce"))
    return pd.isna(pd.to_numeric(text, errors="coerce")) and bool(calendars.date_formats(text))


def _on_calendar(
    series: list[tuple[Series, Array]],
    calendar: calendars.Calendar,
    reading: Reading,
    own_freq: Any,
) -> list[Series]:
    """Give the series one frequency, and a row for each of its times."""
    for one, times in series:
        calendars.check_distinct(one.label, times, calendar)
    if reading.lookup:
        return [one._replace(times=times, calendar=calendar) for one, times in series]
    longest, times = max(series, key=lambda pair: len(pair[1]))
    freq = reading.freq
    if freq is None or "period" in calendar:
        likely = own_freq, reading.usual_freq
        freq = calendars.find_freq(longest.label, times, calendar, *likely)
    calendar = calendar | {"freq": freq}
    spaced, grid = [], times[:0]
    for one, times in series:
        if not np.array_equal(grid, times):
            grid = calendars.regular(one.label, times, calendar, reading.freq is not None)
        columns = one.columns
        if len(grid) > one.steps:
            columns = {c: np.full(len(grid), None, v.dtype) for c, v in one.columns.items()}
            for column, values in one.columns.items():
                columns[column][grid.searchsorted(times)] = values
        spaced.append(one._replace(columns=columns, times=grid, calendar=calendar))
    return spaced
