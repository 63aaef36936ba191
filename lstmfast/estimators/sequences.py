"""Samples of any lengths, from the forms in which people have them to padded batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import Array, as_integers, as_numbers, is_ragged
from .vocabulary import TokenIds

if TYPE_CHECKING:
    from .tables.long import LongTable

# A padded batch in inference holds about this many steps at most, unless one sample has more.
CHUNK_STEPS = 1 << 14


class Sequences:
    """All samples' steps end to end, so that one long sample does not pad the others."""

    def __init__(self, values: Array, lengths: Array, table: LongTable | None = None) -> None:
        self.values, self.lengths, self.starts = values, lengths, lengths.cumsum() - lengths
        # The long table that they were read from.
        self.table = table

    def with_values(self, values: Array) -> Sequences:
        return Sequences(values, self.lengths, self.table)

    @classmethod
    def from_array(cls, array: Array) -> Sequences:
        return cls(array.reshape(-1, *array.shape[2:]), np.full(len(array), array.shape[1]))

    @classmethod
    def from_list(cls, arrays: Sequence[Array]) -> Sequences:
        filled = [array for array in arrays if len(array)] or arrays
        return cls(np.concatenate(filled), np.array([len(array) for array in arrays]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Array) -> Sequences:
        lengths = self.lengths[rows]
        moved = np.repeat(self.starts[rows] - (lengths.cumsum() - lengths), lengths)
        return Sequences(self.values[np.arange(len(moved)) + moved], lengths)

    def padded(self, rows: Array, fill: float = 0, steps: Array | None = None) -> Array:
        """These samples as (rows, longest, ...). `steps` picks which step goes in each place."""
        lengths = self.lengths[rows, None]
        places = np.arange(lengths.max())
        chosen = self.starts[rows, None] + (places if steps is None else steps)
        batch: Array = self.values.take(chosen, axis=0, mode="clip")
        batch[places >= lengths] = fill
        return batch

    def chunks(self) -> Iterator[Array]:
        """Every row once, in groups of similar length."""
        order = (-self.lengths).argsort(kind="stable")
        while len(order):
            size = max(CHUNK_STEPS // max(int(self.lengths[order[0]]), 1), 1)
            yield order[:size]
            order = order[size:]

    def locate(self, position: int) -> str:
        sample = int(np.searchsorted(self.starts, position, "right")) - 1
        return f"in sample {sample} at step {position - self.starts[sample]}"


class Examples(NamedTuple):
    x: Sequences
    y: Any
    weights: Array

    def subset(self, rows: Array) -> Examples:
        return Examples(self.x[rows], self.y[rows], self.weights[rows])


def check_unmasked(name: str, targets: Any) -> None:
    """scikit-learn's checks drop a mask, and take what it hides as data."""
    if np.ma.is_masked(targets):
        raise ValueError(f"{name} has masked values; fill them, or leave out their samples")


def one_each(y: Array, weights: Array) -> Array:
    if len(y) != len(weights):
        raise ValueError(
            f"y must have an entry for each of the {len(weights)} samples, got {len(y)}; a value "
            "for each step needs X as a long table, with id_column"
        )
    return y


def has_several(y: Any) -> bool:
    """Whether this is a list of sequences that differ in length."""
    return is_ragged(y) and not any(isinstance(item, str | bytes) for item in y)


def column_names(table: Any) -> list[Any]:
    """Of a pandas, polars or Arrow frame, and none of anything else."""
    return list(getattr(table, "column_names" if hasattr(table, "num_rows") else "columns", ()))


def channel_names(samples: list[Any]) -> list[str] | None:
    """Those of the first sample that is a frame with named columns."""
    for sample in samples:
        if (names := column_names(sample)) and isinstance(names[0], str):
            return list(map(str, names))
    return None


def in_order(samples: list[Any], names: list[str]) -> list[Any]:
    """The samples, with the columns of each frame matched to these by name."""
    ordered = []
    for index, sample in enumerate(samples):
        own = channel_names([sample]) or names
        if sorted(own) != sorted(names):
            raise ValueError(f"X[{index}] must have the columns {names}, got {own}")
        if own != names:
            sample = sample.select(names) if hasattr(sample, "num_rows") else sample[names]
        ordered.append(sample)
    return ordered


def as_list(X: Any) -> list[Any] | None:
    """The samples, if they come one by one and not as a table or one array of numbers."""
    if isinstance(X, list | tuple):
        if not X:
            return None
        nested = isinstance(X[0], list | tuple) and any(isinstance(v, list) for v in X[0][:1])
        separate = nested or len(getattr(X[0], "shape", ())) or is_ragged(X) or _is_text(X)
        return list(X) if separate else None
    if hasattr(X, "columns") and X.shape[1:] == (1,) and np.asarray(X).dtype.kind in "OUT":
        return as_list(np.asarray(X)[:, 0].tolist())
    if len(getattr(X, "shape", ())) == 1 and np.asarray(X).dtype.kind in "OUT" and len(X):
        return list(np.asarray(X))
    return list(X) if isinstance(X, np.ndarray) and X.dtype.kind in "UT" and X.ndim == 2 else None


def _is_text(samples: Sequence[Any]) -> bool:
    for sample in samples:
        if isinstance(sample, str):
            return True
        if isinstance(sample, list | tuple | np.ndarray) and np.ndim(sample[:1]) and len(sample):
            return isinstance(sample[0], str)
    return False


def kind_of(samples: list[Any] | None) -> str:
    """Whether these are "words", the "ids" of a Vocabulary, or "numbers"."""
    if samples and isinstance(samples[0], TokenIds):
        return "ids"
    return "words" if samples and _is_text(samples) else "numbers"


def read_ids(samples: Any) -> Sequences:
    arrays = [as_integers(f"X[{index}]", sample) for index, sample in enumerate(samples)]
    for index, array in enumerate(arrays):
        if array.ndim != 1:
            raise ValueError(f"X[{index}] must be token ids of shape (time,), got {array.shape}")
    ids = Sequences.from_list(arrays)
    if len(wrong := np.flatnonzero(ids.values < 0)):
        raise ValueError(
            f"X must hold token ids from 0 up, got {ids.values[wrong[0]]} {ids.locate(wrong[0])}"
        )
    return ids


def read_series(samples: Array | list[Any], channels_first: bool) -> Sequences:
    """Finite numbers or NaN, with values of shape (steps, channels)."""
    if isinstance(samples, list):
        series = Sequences.from_list(_each_series(samples, channels_first))
    elif samples.ndim == 2:
        series = Sequences.from_array(samples[..., None])
    elif samples.ndim == 3 and all(samples.shape):
        series = Sequences.from_array(samples.swapaxes(1, 2) if channels_first else samples)
    else:
        axes = "channels, time" if channels_first else "time, channels"
        raise ValueError(
            f"X must have shape (samples, {axes}) or (samples, time), got {samples.shape}"
        )
    if (infinite := np.isinf(series.values)).any():
        position, channel = np.argwhere(infinite)[0]
        raise ValueError(
            f"X must hold finite numbers, or NaN for a missing one, got "
            f"{series.values[position, channel]} {series.locate(position)}, channel {channel}"
        )
    return series


def _each_series(samples: list[Any], channels_first: bool) -> list[Array]:
    arrays, width = [], None
    for index, sample in enumerate(samples):
        given = _as_numbers(f"X[{index}]", sample)
        array = given[:, None] if given.ndim == 1 else given.T if channels_first else given
        if array.ndim == 2 and len(array):
            width = width or array.shape[1]
        if array.ndim != 2 or (len(array) and array.shape[1] != (width or 1)):
            axes = ("time", width or "channels")[:: -1 if channels_first else 1]
            raise ValueError(
                f"X[{index}] must have shape ({axes[0]}, {axes[1]}), as channels_first is "
                f"{channels_first}, got {given.shape}"
            )
        arrays.append(array)
    return arrays


def _as_numbers(name: str, sample: Any) -> Array:
    """With NaN for whatever marks a missing value: None, a mask, or pandas' NA."""
    if np.ma.is_masked(sample):
        return np.asarray(sample.astype(np.float64).filled(np.nan))
    try:
        return as_numbers(name, sample)
    except (TypeError, ValueError):
        for column in column_names(sample):
            if _as_floats(sample[column]) is None:
                raise TypeError(
                    f"{name} must hold numbers, but has text or dates in column {column!r}; leave "
                    "it out, or join the frames into a long table, which may have categories"
                ) from None
        if (floats := _as_floats(sample)) is None:
            raise
        return floats


def _as_floats(values: Any) -> Array | None:
    try:
        is_pandas = hasattr(values, "iloc")
        items = values.to_numpy(object, na_value=np.nan) if is_pandas else np.asarray(values)
        return None if items.dtype.kind in "Mmc" or not items.ndim else items.astype(np.float64)
    except (ValueError, TypeError):
        return None
