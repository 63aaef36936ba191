"""Frames of pandas, polars and Arrow as pandas frames with NumPy's types, and back."""

from __future__ import annotations

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from ...checks import Array
from . import calendars
from .series import Category, Form


def to_pandas(data: Any) -> tuple[Any, Form] | None:
    """A frame of our own, and what it came as. None if `data` is neither a frame nor a series."""
    table: Any = nw.from_native(data, allow_series=True, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.LazyFrame | nw.Series):
        return None
    table = table.collect() if isinstance(table, nw.LazyFrame) else table
    form: Form = {"library": table.implementation.value, "series": isinstance(table, nw.Series)}
    if form["series"]:
        form["name"] = table.name
    if table.implementation.is_pandas():
        frame = pd.DataFrame(table.to_native()).copy(deep=False)
        for place, dtype in enumerate(frame.dtypes):
            if isinstance(dtype, pd.ArrowDtype):
                frame.isetitem(place, _from_arrow(frame.iloc[:, place]).array)
        return frame, form
    columns = [table] if form["series"] else [*filter(_is_data, table.iter_columns())]
    if days := [column.name for column in columns if column.dtype == nw.Date]:
        form["days"] = days
    return pd.DataFrame({column.name: _from_column(column) for column in columns}, copy=False), form


def to_pandas_index(level: Any) -> Any:
    is_arrow = isinstance(level.dtype, pd.ArrowDtype)
    return pd.Index(_from_arrow(level), name=level.name) if is_arrow else level


def to_numpy(column: Any) -> Array:
    """Floats with NaN, durations in seconds among them, or else objects with None."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        # A missing value has the code -1.
        names = np.array([*map(Category.of, column.cat.categories), None], object)
        return np.asarray(names[column.cat.codes.to_numpy()])
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    numeric = column.dtype.kind in "fiub"
    values: Array = column.to_numpy(float, na_value=np.nan) if numeric else column.to_numpy(object)
    return values if numeric else np.where(column.isna(), np.array(None), values)


def from_pandas(frame: Any, form: Form) -> Any:
    if form["library"] == "pandas":
        return frame.iloc[:, 0].rename(form["name"]) if form["series"] else frame
    columns = {}
    for name, column in frame.items():
        # Only pandas has periods.
        is_period = isinstance(column.dtype, pd.PeriodDtype)
        values, calendar = calendars.to_times(pd.Index(column.astype(str) if is_period else column))
        if values.dtype.kind == "M" and form.get("dates"):
            values = values.astype("datetime64[D]")
        elif values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "s":
            values = values.astype(f"{values.dtype.kind}8[ms]")
        made = nw.new_series(
            name, values.tolist() if values.dtype == object else values, backend=form["library"]
        )
        if "tz" in calendar:
            made = made.dt.replace_time_zone("UTC").dt.convert_time_zone(calendar["tz"])
        columns[name] = made
    return (made if form["series"] else nw.from_dict(columns)).to_native()


def _is_data(column: Any) -> bool:
    """Not the row numbers that pandas leaves in an Arrow table or a Parquet file."""
    return not (column.name.startswith("__index_level_") and column.dtype.is_integer())


def _from_arrow(column: Any) -> Any:
    return column.array.__arrow_array__().to_pandas(date_as_object=False)


def _from_column(column: Any) -> Any:
    """Unlike `to_pandas`, this needs no PyArrow for polars."""
    if column.dtype in (nw.Categorical, nw.Enum):
        return pd.Series(column.to_list(), dtype="category")
    values = pd.Series(column.to_numpy())
    if zone := getattr(column.dtype, "time_zone", None):
        values = values.dt.tz_localize("UTC").dt.tz_convert(zone)
    return values
