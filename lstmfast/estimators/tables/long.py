"""A long table as samples: one for each series, whose steps are its rows in the order of time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ...checks import Array
from .libraries import to_numpy, to_pandas
from .rows import read_rows
from .series import Reading, Series
from .values import category_numbers, check_present, learn_codes, numbers, one_hot

Result = TypeVar("Result")


class LongTable:
    """The series are in the order of their sorted ids, whatever the order of the rows."""

    def __init__(self, name: str, data: Any, reading: Reading) -> None:
        if (found := to_pandas(data)) is None:
            raise TypeError(
                f"{name} must be a pandas, polars or Arrow frame, as id_column or time_column is "
                f"set, got {type(data).__name__}"
            )
        self._frame, self._form = found
        self._rows = rows = read_rows(name, self._frame.copy(deep=False), reading, self._form)
        if len(rows.order) < len(self._frame):
            blank = np.setdiff1d(np.arange(len(self._frame)), rows.order)[0]
            raise ValueError(f"row {blank} of {name} is empty; leave it out")
        ids, ranks = pd.Index(rows.ids).factorize(sort=True, use_na_sentinel=False)[::-1]
        self.ids = ids.rename(self._form.get("id"))
        self.lengths: Array = rows.lengths[ranks.argsort()]
        self._by_id = ranks.repeat(rows.lengths).argsort(kind="stable")
        # The row of the frame that each step comes from.
        self.order: Array = rows.order[self._by_id]
        self._appears_sorted = bool((np.diff(ranks) > 0).all())

    @property
    def names(self) -> list[Any]:
        return list(self._rows.columns)

    def times(self) -> Any:
        """Each step's time as the table has it, or else its row's label."""
        frame, key = self._frame, self._form.get("time")
        given = frame[key] if key in frame.columns else frame.index.get_level_values(-1)
        return pd.Index(given).take(self.order)

    def learn_columns(self) -> dict[Any, list[str] | None]:
        """Each column's categories, or None for numbers. Empty columns are left out."""
        names = [name for name, values in self._rows.columns.items() if pd.notna(values).any()]
        if not names:
            raise ValueError(f"{self._rows.name} has only missing values")
        codes = self._on_all_rows(lambda series: learn_codes(series, names))
        return {name: code if isinstance(code, list) else None for name, code in codes.items()}

    def values(self, columns: Mapping[Any, list[str] | None]) -> Array:
        """(steps, channels), with NaN where missing. A category is one-hot, and a new one zeros."""
        check_present(Series(self._rows.name, self._rows.columns), list(columns))
        parts = self._on_all_rows(lambda series: [_channels(one, columns) for one in series])
        values: Array = np.concatenate(parts)[self._by_id]
        return values

    def align(self, name: str, given: Any, expects_steps: bool) -> tuple[Any, bool]:
        """Values for each step or each series, in their order, and whether they are for steps.

        Where each series has one step, the count cannot tell, and `expects_steps` does.
        """
        if isinstance(given, Mapping):
            given = pd.Series(
                list(given.values()), pd.Index(list(given), name=self.ids.name or "id")
            )
        elif not isinstance(given, np.ndarray | list | tuple) and (found := to_pandas(given)):
            given = found[0].iloc[:, 0].rename(found[1]["name"]) if found[1]["series"] else found[0]
        if not np.ndim(given[:1] if isinstance(given, list | tuple) else given):
            raise TypeError(
                f"{name} must hold a value for each row or each series, got {given!r:.60}"
            )
        if not isinstance(given, pd.Series | pd.DataFrame):
            given = pd.Series(given) if _is_flat_list(given) else np.asanyarray(given)
        has_each_row = len(given) == len(self.order) and not self._is_by_id(given)
        if has_each_row and (expects_steps or len(self.order) > len(self.ids)):
            return self._for_steps(name, given), True
        return self._for_series(name, given), False

    def to_rows(self, values: Array) -> Array:
        """From the order of the steps to that of the frame's rows."""
        placed = np.empty_like(values)
        placed[self.order] = values
        return placed

    def check_apart(self, y: Any) -> None:
        """Refuse a target that is also an input, which would leave nothing to learn."""
        columns = dict(y.items()) if isinstance(y, pd.DataFrame) else {getattr(y, "name", None): y}
        for name in columns.keys() & self._rows.columns.keys():
            own = self._frame[name].iloc[self.order].reset_index(drop=True)
            if own.equals(columns[name].reset_index(drop=True)):
                raise ValueError(f"X has the column {name!r}, which is also y; leave it out of X")

    def warn_if_reordered(self) -> None:
        """Where the table shows an order of its series, answers in another could be mistaken."""
        firsts = np.minimum.reduceat(self.order, starts := self.lengths.cumsum() - self.lengths)
        in_blocks = (np.maximum.reduceat(self.order, starts) - firsts < self.lengths).all()
        if in_blocks and not self._appears_sorted:
            warnings.warn(
                f"the answers are in the order of the sorted ids, {list(self.ids[:3])}..., which "
                "is not that of the table; sort its rows by id to make them alike",
                stacklevel=6,
            )

    def _on_all_rows(self, work: Callable[[list[Series]], Result]) -> Result:
        """At once for speed, and after a fault series by series, for a message with its place."""
        try:
            return work([Series(self._rows.name, self._rows.columns)])
        except ValueError:
            pass
        return work(self._rows.series())

    def _is_by_id(self, given: Any) -> bool:
        """Values for more series than the table has may be as many as its rows by chance."""
        index = getattr(given, "index", None)
        return index is not None and index.name == (self.ids.name or "id") and index.is_unique

    def _for_steps(self, name: str, given: Any) -> Any:
        if isinstance(given, np.ndarray):
            return given[self.order]
        keys = [self._form.get("id"), self._form.get("time")]
        if isinstance(given, pd.DataFrame) and all(key in given for key in keys):
            given = given.set_index(keys)
            given = given.iloc[:, 0] if given.shape[1] == 1 else given
        own, index = given.index, self._frame.index
        if own.nlevels == 2 and index.nlevels == 1 and all(key in self._frame for key in keys):
            index = pd.MultiIndex.from_frame(self._frame[keys])
        is_keyed = own.nlevels == 2 and None not in own.names and {*own.names} == {*index.names}
        own = own.reorder_levels(index.names) if is_keyed else own
        if is_keyed and not (found := index.isin(own)).all():
            raise ValueError(f"{name} has no value for the row {index.tolist()[found.argmin()]!r}")
        if own.nlevels == index.nlevels and own.is_unique and not own.equals(index):
            places = own.get_indexer(index)
            if places.min() >= 0 and own.nlevels == 2:
                return given.iloc[places[self.order]]
            if places.min() >= 0 and self._form["library"] == "pandas" and index.is_unique:
                raise ValueError(
                    f"{name} has the index of X in another order; pass {name}.loc[X.index] to "
                    f"match them by index, or {name}.to_numpy() to match them by position"
                )
        return given.iloc[self.order]

    def _for_series(self, name: str, given: Any) -> Any:
        key = self.ids.name
        if isinstance(given, pd.DataFrame) and key in given:
            given = given.set_index(key)
            given = given.iloc[:, 0] if given.shape[1] == 1 else given
        if not isinstance(given, np.ndarray) and given.index.is_unique:
            places = (
                given.index.get_indexer(self.ids) if given.index.nlevels == 1 else np.full(1, -1)
            )
            # Integers without a name may be only the row numbers that pandas gives.
            has_ids = given.index.name is not None or given.index.dtype.kind not in "iu"
            if has_ids and given.index.nlevels == 1 and places.min() < 0:
                raise ValueError(
                    f"{name} has no value for the series {self.ids.tolist()[places.argmin()]!r}"
                )
            counts_rows = isinstance(given.index, pd.RangeIndex) and not has_ids
            if places.min() >= 0 and not counts_rows and (has_ids or len(given) == len(self.ids)):
                return given.iloc[places]
        if len(given) != len(self.ids):
            raise ValueError(
                f"{name} must have a value for each of the {len(self.ids)} series or each of the "
                f"{len(self.order)} rows, got {len(given)}"
            )
        if not self._appears_sorted:
            raise ValueError(
                f"{name} has a value for each series, but the ids are not sorted, so it may follow "
                f"their sorted order or the table's; pass it as a dict from id to value, or as "
                f"pd.Series(values, pd.Index(ids, name={key or 'id'!r}))"
            )
        return given


def channels_of(name: str, rows: Any, columns: Mapping[Any, list[str] | None]) -> Array:
    """(rows, channels) from a frame or a list of dicts, in the order in which the rows come."""
    frame = found[0] if (found := to_pandas(rows)) else pd.DataFrame(rows)
    series = Series(name, {column: to_numpy(values) for column, values in frame.items()})
    check_present(series, list(columns))
    return _channels(series, columns)


def _channels(series: Series, columns: Mapping[Any, list[str] | None]) -> Array:
    return np.column_stack([
        numbers(series, name) if categories is None else _one_hot(series, name, categories)
        for name, categories in columns.items()
    ])  # fmt: skip


def _one_hot(series: Series, name: Any, categories: list[str]) -> Array:
    values = series.columns[name]
    places = category_numbers(values, categories)
    if (new := places < 0).any():
        warnings.warn(
            f"the category {values[new].tolist()[0]!r} in column {name!r} counts as none of "
            f"those in training, {categories!r:.200}",
            stacklevel=2,
        )
    return one_hot(places, len(categories))


def _is_flat_list(given: Any) -> bool:
    """As a series it keeps each label's type, where NumPy would make text of a NaN."""
    return isinstance(given, list | tuple) and bool(given) and not np.ndim(given[0])
