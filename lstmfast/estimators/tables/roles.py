"""Which column plays which part: target, or past, future or static covariate."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from .series import Series
from .values import Codes, check_present, encode, learn_codes, numbers


class Roles(NamedTuple):
    """The targets, and how each kind of covariate becomes numbers."""

    targets: list[Any]
    # Whether the targets were named, or are just the columns that have no other part.
    named: bool
    joint: bool
    past: Codes
    future: Codes
    static: Codes

    @classmethod
    def learn(
        cls, series: Sequence[Series], targets: Any, covariates: Sequence[Any], joint: bool
    ) -> Roles:
        groups = [as_names(given) for given in (targets, *covariates)]
        taken = [name for group in groups for name in group]
        if twice := [name for name in taken if taken.count(name) > 1]:
            raise ValueError(f"column {twice[0]!r} can have only one part, but is named twice")
        names = groups[0] or [name for name in series[0].columns if name not in taken]
        empty = [name for name in names if _is_empty(series, name)]
        # Beside others, it may be a product that is not yet on sale.
        if empty and (joint or empty == names):
            raise ValueError(f"column {empty[0]!r} has only missing values")
        return cls(names, bool(groups[0]), joint, *(learn_codes(series, g) for g in groups[1:]))

    def target_values(self, series: Series) -> dict[Any, Array]:
        """The targets by name: floats of shape (time,), with NaN where one is missing."""
        return {name: numbers(series, name) for name in self._target_names(series)}

    def future_values(self, tails: list[Series], known: list[Series], horizon: int) -> list[Array]:
        """For each series, the (horizon, width) future covariates of the steps that follow it."""
        if known[0].id is not None and tails[0].id is not None:
            by_id = {one.id: one for one in known}
            if absent := [tail.id for tail in tails if tail.id not in by_id]:
                raise ValueError(
                    f"future has no rows for the series {absent!r:.200}; add them, or pass a "
                    "history without the series that have ended"
                )
            known = [by_id[tail.id] for tail in tails]
        elif len(known) not in (1, len(tails)):
            raise ValueError(
                f"future must be one table for all series or one for each of the {len(tails)}, got "
                f"{len(known)}; pass the rows of one table as an array"
            )
        found, wanted = [], _times_after(tails, horizon)
        for times, one in zip(wanted, itertools.cycle(known)):
            if list(one.columns) == list(range(len(self.future))) and (
                one.columns.keys() != self.future.keys()
            ):
                one = one._replace(
                    columns=dict(zip(self.future, one.columns.values(), strict=True))
                )
            rows = _rows_at(times, one, horizon)
            for name, code in self.future.items():
                _check_known(one, name, code, rows)
            found.append(encode(one, self.future)[rows])
        return found

    def _target_names(self, series: Series) -> list[Any]:
        covariates = self.past | self.future | self.static
        free = [name for name in series.columns if name not in covariates]
        if not free:
            raise ValueError(f"{series.label} must have a target besides {list(covariates)}")
        if not (self.named or self.joint):
            return free
        # Where one side has positions for names, as arrays do, the order tells.
        if len(free) == len(self.targets) and not set(self.targets) <= set(free):
            sides = [free] if self.named else [free, self.targets]
            if any(isinstance(name, int) for side in sides for name in side[:1]):
                return free
        check_present(series, self.targets)
        return self.targets


def as_names(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def _is_empty(series: Sequence[Series], name: Any) -> bool:
    own = [one for one in series if name in one.columns]
    return bool(own) and all(np.isnan(numbers(one, name)).all() for one in own)


def _check_known(future: Series, name: Any, code: Any, rows: Array) -> None:
    values = encode(future, {name: code})[rows]
    if len(missing := rows[np.isnan(values[:, 0])]):
        raise ValueError(f"a value is missing at {future.place(name, missing[0])}")
    if isinstance(code, list) and len(new := rows[~values.any(axis=1)]):
        warnings.warn(
            f"the category {future.columns[name].tolist()[new[0]]!r} at "
            f"{future.place(name, new[0])} counts as none of those in training, {code!r:.200}",
            stacklevel=6,
        )


def _times_after(tails: list[Series], horizon: int) -> Iterator[Series | None]:
    """For each series with times, one without columns that has the times of its horizon."""
    made: dict[Any, Series] = {}
    for tail in tails:
        if tail.times is None or tail.calendar is None:
            yield None
            continue
        from .calendars import to_times

        # Most series end together, and pandas is slow to make each range.
        if (end := tail.times[-1]) not in made or made[end].calendar != tail.calendar:
            made[end] = Series("", {}, to_times(tail.stamps(horizon))[0], tail.calendar)
        yield made[end]


def _rows_at(wanted: Series | None, known: Series, horizon: int) -> Array:
    if wanted is None or wanted.times is None or known.times is None:
        if known.steps != horizon:
            raise ValueError(
                f"without times to match, {known.label} must have {horizon} rows, got {known.steps}"
            )
        return np.arange(horizon)
    from .calendars import find

    rows = find(wanted.times, known.times) if _kind(wanted) == _kind(known) else np.full(1, -1)
    if rows.min() < 0:
        raise ValueError(f"{known.label} has no row for the time {wanted.stamps()[rows.argmin()]}")
    return rows


def _kind(series: Series) -> tuple[Any, ...]:
    """Times can be compared only if this is the same."""
    assert series.times is not None and series.calendar is not None
    kind = series.times.dtype.kind
    return kind if kind in "Mm" else "", "tz" in series.calendar, series.calendar.get("period")
