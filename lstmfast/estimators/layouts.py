"""Forms of X that could pass for another: numbers as text, nested frames and long tables."""

from __future__ import annotations

import itertools
import re
import warnings
from typing import Any

import numpy as np

from ..checks import Array, as_numbers
from .sequences import column_names

PROBED_WORDS = 1000
# Texts count as numbers if this share of their words is.
MOSTLY = 0.9
# An id and a time are looked for among so many columns at each side of a table.
PROBED_COLUMNS = 4
# Fewer even steps in a column may be chance.
FEWEST_STEPS = 16
ID_NAME = re.compile(r"(?i)(^|[_ ])(id|unit|series|subject|item)$")
WAYS_TO_SAY = (
    "If the rows are steps, set id_column and time_column; if each row is a whole series, pass "
    "X.to_numpy()"
)


def number_kind(samples: list[Any]) -> type | None:
    """`float` or `int` if these texts are numbers written out, and otherwise None."""
    texts = (sample for sample in samples if isinstance(sample, str | list | tuple | np.ndarray))
    words = list(itertools.islice(itertools.chain.from_iterable(map(_words, texts)), PROBED_WORDS))
    values = [_number(word) for word in words]
    if not words or sum(value is not None for value in values) < MOSTLY * len(words):
        return None
    is_decimal = (
        value is not None and re.search(r"\.|\de", str(word))
        for word, value in zip(words, values, strict=True)
    )
    return float if any(is_decimal) else int


def from_text(samples: list[Any]) -> list[Array]:
    arrays = []
    for index, sample in enumerate(samples):
        values = [_number(word) for word in _words(sample)]
        if None in values:
            step = values.index(None)
            raise ValueError(
                f"X holds numbers as text, but has {_words(sample)[step]!r:.60} in sample {index} "
                f"at step {step}; correct it, or set vocabulary=Vocabulary() to read them as words"
            )
        arrays.append(np.array(values))
    return arrays


def _words(sample: Any) -> list[Any]:
    return sample.split() if isinstance(sample, str) else list(sample)


def _number(word: Any) -> float | None:
    try:
        return np.nan if word is None or word == "" else float(word)
    except (ValueError, TypeError):
        return None


def unnest(X: Any, names: list[str] | None) -> list[Array] | None:
    """The (time, channels) samples of a frame with a series in each cell, as sktime has them."""
    own = column_names(X)
    if len(own) < 2 or not len(X) or not np.ndim(np.asarray(X[own[0]])[0]):
        return None
    if names and isinstance(own[0], str) and sorted(own) != sorted(names):
        raise ValueError(f"X must have the columns {names}, got {own}")
    chosen = names if names and isinstance(own[0], str) else own
    samples = []
    for index, cells in enumerate(zip(*(np.asarray(X[name]) for name in chosen), strict=True)):
        parts = [
            as_numbers(f"X[{name!r}][{index}]", cell)
            for name, cell in zip(chosen, cells, strict=True)
        ]
        if len({part.shape for part in parts}) > 1 or parts[0].ndim != 1:
            shapes = dict(zip(chosen, (part.shape for part in parts), strict=True))
            raise ValueError(f"row {index} of X must have series of one length, got {shapes}")
        samples.append(np.column_stack(parts))
    return samples


def check_rows_are_samples(X: Any) -> None:
    """Refuse a frame that looks like a long table, whose columns would be read as time steps."""
    names = column_names(X)
    if len(names) < 2 or len(set(names)) < len(names):
        return
    probed = dict.fromkeys(names[:PROBED_COLUMNS] + names[-PROBED_COLUMNS:])
    probed |= dict.fromkeys(name for name in names if ID_NAME.search(str(name)))
    columns = {name: np.asarray(X[name]) for name in probed}
    for name, values in columns.items():
        if values.dtype.kind in "Mm" or (len(values) and _is_label(values[0])):
            raise ValueError(
                f"X has dates or text in column {name!r}, but each of its rows is read as a series "
                "of numbers. If the rows are steps, set id_column and time_column; or leave it out"
            )
    numeric = {name: values for name, values in columns.items() if values.dtype.kind in "fiu"}
    for key, ids in numeric.items():
        if not 1 < len(np.unique(ids)) <= len(ids) / 4:
            continue
        clocks = [name for name, times in numeric.items() if name != key and _ticks(ids, times)]
        if clocks or ID_NAME.search(str(key)):
            time = f" and times in {clocks[0]!r}" if clocks else ""
            raise ValueError(f"X looks like a long table, with ids in {key!r}{time}. {WAYS_TO_SAY}")
    if _has_time_index(X) and not all(re.search(r"\d", str(name)) for name in names):
        sign = "times in its index"
    elif getattr(getattr(X, "index", None), "nlevels", 1) > 2:
        sign = f"the index levels {list(X.index.names)}"
    else:
        return
    warnings.warn(
        f"X has {sign}, but its columns {names[:3]} are read as the time steps of each row. "
        f"{WAYS_TO_SAY}",
        stacklevel=7,
    )


def warn_if_out_of_order(samples: list[Any]) -> None:
    """Only a long table is sorted by its times."""
    for place, sample in enumerate(samples):
        if _has_time_index(sample) and not sample.index.is_monotonic_increasing:
            warnings.warn(
                f"the times in the index of X[{place}] are out of order, but its rows are read as "
                "they come; call sort_index() on each sample",
                stacklevel=7,
            )
            return


def _has_time_index(table: Any) -> bool:
    return getattr(getattr(getattr(table, "index", None), "dtype", None), "kind", "i") in "Mm"


def _is_label(value: Any) -> bool:
    return hasattr(value, "year") or (isinstance(value, str) and _number(value) is None)


def _ticks(ids: Array, times: Array) -> bool:
    """Whether the times never repeat within an id, and mostly advance by one step."""
    order = np.lexsort((times, ids))
    steps = np.diff(times[order].astype(np.float64))[np.diff(ids[order]) == 0]
    return bool(
        len(steps) >= FEWEST_STEPS
        and steps.min() > 0
        and np.isclose(steps, steps.min(), atol=0).mean() >= MOSTLY
    )
