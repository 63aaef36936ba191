"""A frame's rows, sorted by series and time."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...checks import Array
from . import calendars
from .keys import take_keys
from .libraries import to_numpy
from .series import Form, Reading, Series
from .times import parse_times

SHOWN = 3


class Rows(NamedTuple):
    """All the series end to end, in the order in which they first appear."""

    name: str
    columns: dict[Any, Array]
    # Of each series. The one series of a table without ids has None.
    ids: list[Any]
    lengths: Array
    # Each row's place in the frame.
    order: Array
    times: Array | None
    calendar: calendars.Calendar | None
    # The frequency that the frame's index carries.
    stated_freq: Any

    def label(self, key: Any) -> str:
        return self.name if key is None else f"series {key!r} of {self.name}"

    def series(self) -> list[Series]:
        """Views of the rows, which need not be evenly spaced."""
        edges = itertools.pairwise([0, *self.lengths.cumsum().tolist()])
        return [
            Series(
                self.label(key),
                {name: values[start:stop] for name, values in self.columns.items()},
                None if self.times is None else self.times[start:stop],
                self.calendar,
                key,
            )
            for key, (start, stop) in zip(self.ids, edges, strict=True)
        ]


def read_rows(name: str, frame: Any, reading: Reading, form: Form) -> Rows:
    """Takes apart a frame from `to_pandas`, and notes in `form` where its ids and times were."""
    _check_filled(name, frame)
    keys = take_keys(name, frame, reading, form)
    if not len(frame.columns):
        raise ValueError(f"{name} must have a column of values, besides times and series ids")
    if form.get("time") in form.pop("days", ()):
        form["dates"] = True
    kept = None
    # A spreadsheet's empty rows. Without times, such a row is a step with missing values.
    if "time" in keys and keys["time"].hasnans:
        blank = np.asarray(keys["time"].isna()) & frame.isna().all(axis=1).to_numpy()
        kept = np.flatnonzero(~blank)
        frame, keys = frame.iloc[kept], {role: key[kept] for role, key in keys.items()}
        _check_filled(name, frame)

    codes, ids = keys["id"].factorize() if "id" in keys else (np.zeros(len(frame), int), None)
    if codes.min() < 0:
        raise ValueError(f"{name} has no {form['id']!r} in row {codes.argmin()}")
    times = calendar = stated = None
    if "time" in keys:
        where = "the index" if "time" in form["index"] else f"column {form['time']!r}"
        counts = isinstance(reading.freq or reading.usual_freq, int | np.integer)
        index = parse_times(f"{where} of {name}", keys["time"], reading.date_format, counts)
        times, calendar = calendars.to_times(index)
        stated = calendars.plain_freq(getattr(index, "freq", None))
    order = _sorted(codes, times)
    rows = Rows(
        name,
        {column: to_numpy(values)[order] for column, values in frame.items()},
        [None] if ids is None else ids.tolist(),
        np.bincount(codes),
        order if kept is None else kept[order],
        None if times is None else times[order],
        calendar,
        stated,
    )
    _check_distinct(rows, codes[order])
    return rows


def listed(times: Array, calendar: calendars.Calendar) -> str:
    more = f" and {len(times) - SHOWN} more" if len(times) > SHOWN else ""
    return ", ".join(calendars.to_index(times[:SHOWN], calendar).astype(str)) + more


def _sorted(codes: Array, times: Array | None) -> Array:
    order = codes.argsort(kind="stable")
    if times is None:
        return order
    ordered, same = times[order], np.diff(codes[order]) == 0
    return np.lexsort((times, codes)) if (same & (ordered[1:] < ordered[:-1])).any() else order


def _check_filled(name: str, frame: Any) -> None:
    header = str(frame.columns[0] if len(frame.columns) else frame.index.name)
    for separator in ";\t|" if len(frame.columns) <= 1 else ():
        if separator in header and not (len(frame.columns) and frame.dtypes.iloc[0].kind in "fi"):
            raise ValueError(
                f"{name} has all its fields in one column, {header!r:.60}; read the file with "
                f"sep={separator!r}"
            )
    if frame.empty:
        raise ValueError(f"{name} must have rows and columns, got shape {frame.shape}")


def _check_distinct(rows: Rows, codes: Array) -> None:
    if rows.times is None or rows.calendar is None:
        return
    twice = 1 + np.flatnonzero((rows.times[1:] == rows.times[:-1]) & (codes[1:] == codes[:-1]))
    if len(twice):
        times = pd.unique(rows.times[twice[codes[twice] == codes[twice[0]]]])
        raise ValueError(
            f"{rows.label(rows.ids[codes[twice[0]]])} has duplicate times: "
            f"{listed(times, rows.calendar)}; keep one row for each, or set id_column if the rows "
            "belong to several series"
        )
