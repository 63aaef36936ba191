"""A series with named columns, which is what the forecaster makes of any input."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...checks import Array

# What came in, in plain values that a model file can hold.
Form: TypeAlias = dict[str, Any]


class Category(str):
    """A value that its column's type declares a category, even if it reads as a number."""

    @classmethod
    def of(cls, value: Any) -> Category:
        # 3 and 3.0 are one category, as a missing value turns a column of integers into floats.
        is_number = isinstance(value, numbers.Real | np.bool_)
        return cls(repr(float(value)).removesuffix(".0") if is_number else value)


class Series(NamedTuple):
    label: str
    columns: dict[Any, Array]
    # Sorted and evenly spaced on the calendar; None where the input has only positions.
    times: Array | None = None
    calendar: dict[str, Any] | None = None
    id: Any = None
    # The position of its first step, if it is the end of a longer series.
    first: int = 0

    @property
    def steps(self) -> int:
        return len(next(iter(self.columns.values())))

    def head(self, steps: int) -> Series:
        columns = {name: values[:steps] for name, values in self.columns.items()}
        return self._replace(
            columns=columns, times=None if self.times is None else self.times[:steps]
        )

    def tail(self, steps: int) -> Series:
        """A copy of the last steps, which does not keep the rest in memory."""
        return self._replace(
            columns={name: values[-steps:].copy() for name, values in self.columns.items()},
            times=None if self.times is None else self.times[-steps:].copy(),
            first=self.first + max(self.steps - steps, 0),
        )

    def seasons(self) -> tuple[int, ...]:
        """The cycles of its calendar in steps, shortest first: (48, 336) for half hours."""
        if self.times is None or self.calendar is None:
            return ()
        from .calendars import seasons

        return seasons(self.times, self.calendar)

    def stamps(self, ahead: int = 0) -> Any:
        """Its times, or else those of the `ahead` steps that follow it, as users know them."""
        if self.times is None or self.calendar is None:
            return self.first + (self.steps + np.arange(ahead) if ahead else np.arange(self.steps))
        from .calendars import following, to_index

        if ahead:
            return following(self.times[-1:], self.calendar, ahead)
        return to_index(self.times, self.calendar)

    def place(self, column: Any, step: int) -> str:
        when = f" ({self.stamps()[step]})" if self.times is not None else ""
        return f"{self.label}, step {step}{when}, column {column!r}"


class Reading(NamedTuple):
    """An estimator's options for frames."""

    time_column: Any
    id_column: Any
    date_format: str | None
    freq: Any = None
    # The frequency that it was fitted on.
    usual_freq: Any = None
    # Rows to be looked up by time, which need not be evenly spaced.
    lookup: bool = False
    # What the targets hold at a time without a row.
    fill_value: float | None = None
    # The columns that were given a part by name.
    covariates: tuple[Any, ...] = ()
    targets: tuple[Any, ...] = ()
