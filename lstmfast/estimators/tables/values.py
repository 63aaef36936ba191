"""How a column's values become numbers: as they are, standardised, or one-hot."""

from __future__ import annotations

import bisect
import datetime
import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...checks import Array
from .series import Category, Series

# For each covariate: a tuple of its mean and deviation, or a list of its categories.
Codes: TypeAlias = dict[Any, Any]
MOST_CATEGORIES = 256
# Squares of larger values overflow.
LARGEST = 1e150
# With a decimal comma, or with marks between the thousands.
WRITTEN_AMOUNT = re.compile(r"[-+]?(\d+|\d{1,3}([,.' ]\d{3})+)([.,]\d+)?")


def check_present(series: Series, names: Sequence[Any]) -> None:
    if absent := [name for name in names if name not in series.columns]:
        raise ValueError(f"{series.label} lacks the columns {absent}; it has {[*series.columns]}")


def numbers(series: Series, name: Any) -> Array:
    """A column as floats, with NaN where it is missing."""
    values = series.columns[name]
    if values.dtype.kind not in "fiubOU":
        raise TypeError(f"{series.label} must hold real numbers, got dtype {values.dtype}")
    try:
        floats = values.astype(np.float64, copy=False)
    except (ValueError, TypeError):
        step = next(step for step, value in enumerate(values) if not _is_number(value))
        advice = (
            "correct it, or read the file with the decimal=, thousands= or na_values= that it uses"
            if re.search(r"\d", str(values[step])) or 2 * sum(map(_is_number, values)) > len(values)
            else "a column of text must be the time_column, the id_column or a covariate, or be "
            "left out of target_columns"
        )
        raise ValueError(
            f"expected a number at {series.place(name, step)}, got {values[step]!r:.60}; {advice}"
        ) from None
    if (wrong := np.abs(floats) > LARGEST).any():
        step = int(wrong.argmax())
        raise ValueError(
            f"expected a number within ±{LARGEST:g}, or NaN for a missing one, "
            f"at {series.place(name, step)}, got {floats[step]}"
        )
    return floats


def learn_codes(series: Sequence[Series], names: Sequence[Any]) -> Codes:
    codes: Codes = {}
    for one in series:
        check_present(one, names)
    for name in names:
        values = np.concatenate([one.columns[name] for one in series])
        kinds = _distinct(name, values) if values.dtype.kind in "OU" else set()
        # A few words among numbers are typing errors, which `numbers` names.
        is_text = 2 * sum(map(_is_amount, kinds)) < len(kinds)
        if is_text or any(isinstance(kind, Category) for kind in kinds):
            if len(kinds) > MOST_CATEGORIES:
                raise ValueError(
                    f"column {name!r} must have numbers or at most {MOST_CATEGORIES} categories, "
                    f"got {len(kinds)}, such as {min(map(str, kinds))!r}"
                )
            codes[name] = sorted({str(Category.of(kind)) for kind in kinds})
            continue
        values = np.concatenate([numbers(one, name) for one in series])
        if not len(values := values[~np.isnan(values)]):
            raise ValueError(f"column {name!r} has only missing values")
        codes[name] = float(values.mean()), float(values.std()) if np.ptp(values) else 1.0
    return codes


def _distinct(name: Any, values: Array) -> set[Any]:
    """Only what can be a number or a category: as one, no later date would ever be known."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, datetime.date) or not isinstance(first, Hashable):
        raise ValueError(
            f"column {name!r} must have a number or a category in each row, got {first!r:.60}; "
            "leave it out, or make columns of numbers from it"
        )
    return set(values.tolist()) - {None}


def width(codes: Codes) -> int:
    return sum(len(code) if isinstance(code, list) else 1 for code in codes.values())


def encode(series: Series, codes: Codes) -> Array:
    """(time, width): standardised or one-hot, and NaN where missing. A new category is zeros."""
    check_present(series, list(codes))
    parts = [np.empty((series.steps, 0))]
    for name, code in codes.items():
        if isinstance(code, list):
            parts.append(one_hot(category_numbers(series.columns[name], code), len(code)))
        else:
            parts.append((numbers(series, name)[:, None] - code[0]) / code[1])
    return np.concatenate(parts, axis=1)


def encode_static(series: Series, codes: Codes) -> Array:
    """(width,): like `encode`, for columns that hold one value, in any of their rows."""
    check_present(series, list(codes))
    parts = [np.empty(0)]
    for name, code in codes.items():
        is_category = isinstance(code, list)
        values = (
            category_numbers(series.columns[name], code) if is_category else numbers(series, name)
        )
        present = ~np.isnan(values)
        first = values[present.argmax(), None]
        if (changed := present & (values != first)).any():
            place = series.place(name, int(changed.argmax()))
            raise ValueError(f"a static column must not change, but does at {place}")
        parts.append(one_hot(first, len(code))[0] if is_category else (first - code[0]) / code[1])
    return np.concatenate(parts)


def category_numbers(values: Array, categories: list[str]) -> Array:
    """Each value's place among the sorted categories, -1 for a new one, and NaN for none."""

    @functools.cache
    def number(value: Any) -> float:
        if value is None or value != value:
            return np.nan
        place = bisect.bisect_left(categories, name := Category.of(value))
        return place if categories[place : place + 1] == [name] else -1

    return np.fromiter(map(number, values.tolist()), np.float64, len(values))


def one_hot(places: Array, count: int) -> Array:
    return np.where(np.isnan(places)[:, None], np.nan, places[:, None] == np.arange(count))


def _is_amount(value: Any) -> bool:
    return _is_number(value) or bool(WRITTEN_AMOUNT.fullmatch(str(value).strip("$€£% ")))


def _is_number(value: Any) -> bool:
    try:
        return value is None or isinstance(float(value), float)
    except (ValueError, TypeError):
        return False
