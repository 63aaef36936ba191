"""Any input as a list of series, and forecasts back in the input's form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...checks import Array
from ...extras import require
from .series import Form, Reading, Series


def require_frames() -> None:
    for module in ("narwhals", "pandas"):
        require(module, "forecast", "reading frames")


def check_keys(id_column: Any, time_column: Any) -> None:
    for name, given in (("id_column", id_column), ("time_column", time_column)):
        if isinstance(given, list):
            raise TypeError(f"{name} must name one column, got {given}; join them into one")


def read(name: str, data: Any, reading: Reading) -> tuple[list[Series], Form]:
    if (
        isinstance(data, list | tuple)
        and data
        and np.iterable(data[0])
        and not isinstance(data[0], str)
    ):
        parts = [read(f"{name}[{index}]", item, reading) for index, item in enumerate(data)]
        if any(len(series) != 1 or "items" in form for series, form in parts):
            raise ValueError(f"each item of the list {name} must be one series")
        return [series[0] for series, _ in parts], {"items": [form for _, form in parts]}
    if not isinstance(data, np.ndarray | list | tuple):
        require_frames()
        from .frames import read_frame

        if found := read_frame(name, data, reading):
            return found
    array = np.asarray(data)
    if np.ma.is_masked(data):
        array = np.where(data.mask, np.nan, array)
    if not 1 <= array.ndim <= 3 or not array.size:
        came = f"shape {array.shape}" if array.ndim else f"{type(data).__name__} {data!r:.60}"
        raise ValueError(
            f"{name} must be a frame, a list of series, or an array of shape (time,), "
            f"(time, columns) or (series, time, columns), got {came}"
        )
    if array.ndim == 3:
        series = [Series(f"{name}[{i}]", dict(enumerate(a.T))) for i, a in enumerate(array)]
        return series, {"axes": 3}
    return [Series(name, dict(enumerate(np.atleast_2d(array.T))))], {"axes": array.ndim}


def check_orientation(series: list[Series], form: Form, columns: int, window: int) -> None:
    """Refuse a history that looks transposed: it would give a forecast from each of its rows."""
    steps, width = series[0].steps, len(series[0].columns)
    if form.get("axes") == 2 and steps < min(width, window) and width != columns:
        raise ValueError(
            f"history must be (time, columns), but has {steps} steps of {width} columns, where "
            f"training had {columns}; transpose it, or pass short series as a list"
        )
    is_listed = all(item.get("axes") == 1 for item in form.get("items", [{}]))
    if is_listed and 1 < columns < len(series) and {one.steps for one in series} == {columns}:
        raise ValueError(
            f"history is a list, so it holds {len(series)} series of {columns} steps; pass the "
            "rows of one series as an array, or such series as (series, time, 1)"
        )


def write(forecasts: Sequence[Array], series: Sequence[Series], form: Form) -> Any:
    """A (horizon, targets) array for each series, whose columns are those targets."""
    if "items" in form:
        parts = zip(forecasts, series, form["items"], strict=True)
        return [write([forecast], [one], item) for forecast, one, item in parts]
    if "axes" in form:
        if form["axes"] == 3:
            return np.stack(forecasts)
        return forecasts[0] if form["axes"] == 2 else forecasts[0][:, 0]
    from .frames import write_frame

    return write_frame(forecasts, series, form)
