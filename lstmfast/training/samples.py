"""A data set in the forms that callers have it, from which batches are cut without copying it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..checks import Array, as_lengths, as_numbers, as_sequences, is_ragged
from ..graph.batches import step_axes
from ..layers import Layer
from ..losses import target_weights

# Which samples.
Rows: TypeAlias = slice | Array


class Minibatch(NamedTuple):
    """Samples with all that goes with them, in the forms and the layout that `fit` takes."""

    x: Any
    y: Any
    lengths: Any = None
    sample_weight: Any = None
    resets: Any = None
    target_lengths: Any = None


def as_minibatch(name: str, value: object) -> Minibatch:
    if isinstance(value, Minibatch):
        return value
    if isinstance(value, Mapping) and {"x", "y"} <= value.keys() <= set(Minibatch._fields):
        return Minibatch(**value)
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        return Minibatch(*value)
    came = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
    raise TypeError(
        f"{name} must be (x, y), (x, y, lengths), a Minibatch or a dict of its fields "
        f"{Minibatch._fields}, got {came}"
    )


class Column:
    """One entry for each sample, along the first axis."""

    def __init__(self, array: Array, per_step: bool) -> None:
        self.array, self.per_step, self.shape = array, per_step, array.shape

    def take(self, rows: Rows, steps: slice) -> Array:
        return self.array[rows, steps] if self.per_step else self.array[rows]


class ListedColumn(Column):
    """A list of sequences, with the shape that it would have if it were padded."""

    def __init__(self, name: str, sequences: Any) -> None:
        self.items, self.lengths, self.shape, self.dtype = as_sequences(name, sequences)
        self.per_step = True

    def take(self, rows: Rows, steps: slice) -> Array:
        items = self.items[rows] if isinstance(rows, slice) else [self.items[row] for row in rows]
        padded = np.zeros((len(items), steps.stop - steps.start, *self.shape[2:]), self.dtype)
        for index, item in enumerate(items):
            if len(part := item[steps]):
                padded[index, : len(part)] = part
        return padded


class Samples:
    """Checks that the parts of a data set fit each other and the model.

    With `unaligned`, each target is a sequence of its own length, whose steps are not those of x.
    """

    def __init__(
        self, model: Layer, data: Minibatch, prefix: str = "", unaligned: bool = False
    ) -> None:
        self.time_major, self.prefix = not model.batch_first, prefix
        has_time = model.uses_time or data.lengths is not None or is_ragged(data.x)
        self.x = self._column("x", data.x, has_time)
        self._check_inputs(model, has_time)
        self.count, self.steps = self.x.shape[0], self.x.shape[1] if has_time else 0
        self.lengths = None
        if isinstance(self.x, ListedColumn) and self.x.lengths.min() < self.steps:
            if data.lengths is not None:
                raise ValueError(
                    f"{prefix}lengths must be None when x is a list of sequences "
                    "of their own lengths"
                )
            self.lengths = self.x.lengths
        elif data.lengths is not None:
            self.lengths = as_lengths(data.lengths, self.count, self.steps, f"{prefix}lengths")

        per_step = has_time and not model.pools and not unaligned
        hint = "; for one target per sequence, use return_sequences=False or a pooling layer"
        self.target_lengths = None
        if unaligned:
            self.y, self.target_lengths = self._target_sequences(data.y, data.target_lengths)
        elif data.target_lengths is not None:
            raise ValueError(f"{prefix}target_lengths needs a loss that takes them, such as ctc")
        else:
            self.y = self._matching("y", data.y, per_step, hint if per_step else "")
        self.weights = self.resets = None
        if (weights := data.sample_weight) is not None:
            per_step = per_step and (_is_listed(weights) or np.ndim(weights) > 1)
            self.weights = self._matching("sample_weight", weights, per_step)
            if len(self.weights.shape) == 1:
                target_weights((self.count,), None, self.weights.array, True)
        if data.resets is not None:
            self.resets = self._matching("resets", data.resets, True)

    def windows(self, rows: Rows, size: int | None) -> list[slice]:
        """The spans of at most `size` steps that cover the longest of these samples."""
        steps = self.steps if self.lengths is None else int(self.lengths[rows].max(initial=0))
        if size is None or steps <= size:
            return [slice(0, steps)]
        return [slice(start, min(start + size, steps)) for start in range(0, steps, size)]

    def take(self, rows: Rows, steps: slice) -> Minibatch:
        """These samples over these steps, as arrays in the model's layout."""

        def cut(column: Column | None) -> Array | None:
            if column is None:
                return None
            array = column.take(rows, steps)
            return array.swapaxes(0, 1) if self.time_major and column.per_step else array

        lengths = None
        if self.lengths is not None:
            lengths = np.maximum(np.minimum(self.lengths[rows], steps.stop) - steps.start, 0)
        y, own = self._targets(rows) if self.target_lengths is not None else (cut(self.y), None)
        return Minibatch(cut(self.x), y, lengths, cut(self.weights), cut(self.resets), own)

    def live(self, sample: int, window: slice) -> dict[str, Array]:
        """One sample's x and y within a window, without padding or targets that have no weight."""
        end = self.steps if self.lengths is None else int(self.lengths[sample])
        row = slice(sample, sample + 1)
        steps = slice(window.start, max(min(end, window.stop), window.start))
        x = self.x.take(row, steps)
        y = self.y.take(row, steps) if self.target_lengths is None else self._targets(row)[0]
        if self.weights is not None:
            weights = self.weights.take(row, steps)
            y = np.where(weights.reshape(weights.shape + (1,) * (y.ndim - weights.ndim)) > 0, y, 0)
        return {"x": x[0], "y": y[0]}

    def find_non_finite(self, rows: Rows, window: slice) -> str | None:
        """Where these samples first hold a NaN or an infinity that counts."""
        for sample in np.arange(self.count)[rows]:
            for (name, values), column in zip(
                self.live(sample, window).items(), (self.x, self.y), strict=True
            ):
                if len(found := np.argwhere(~np.isfinite(values))):
                    step = f" at step {window.start + found[0][0]}" if column.per_step else ""
                    value = values[tuple(found[0])]
                    return f"{self.prefix}{name} has {value} in sample {sample}{step}"
        return None

    def _target_sequences(self, y: Any, lengths: Any) -> tuple[Column, Array]:
        name = f"{self.prefix}y"
        column = ListedColumn(name, y) if _is_listed(y) else Column(as_numbers(name, y), True)
        if len(column.shape) < 2 or column.shape[0] != self.count:
            raise ValueError(
                f"{name} must have a sequence for each of the {self.count} samples of x, "
                f"got shape {column.shape}"
            )
        own = np.full(self.count, column.shape[1])
        own = column.lengths if isinstance(column, ListedColumn) else own
        name = f"{self.prefix}target_lengths"
        if lengths is None:
            return column, own
        if (own < column.shape[1]).any():
            raise ValueError(f"{name} must be None when y is a list of their own lengths")
        return column, as_lengths(lengths, self.count, column.shape[1], name)

    def _targets(self, rows: Rows) -> tuple[Array, Array]:
        """Unaligned targets as (samples, longest, ...) in either layout, and their lengths."""
        assert self.target_lengths is not None
        lengths = self.target_lengths[rows]
        return self.y.take(rows, slice(0, int(lengths.max(initial=0)))), lengths

    def _column(self, name: str, value: Any, per_step: bool) -> Column:
        if per_step and _is_listed(value):
            return ListedColumn(self.prefix + name, value)
        array = as_numbers(self.prefix + name, value)
        swapped = per_step and self.time_major and array.ndim > 1
        return Column(array.swapaxes(0, 1) if swapped else array, per_step)

    def _as_given(self, shape: tuple[int, ...], per_step: bool) -> tuple[int, ...]:
        return (*shape[1::-1], *shape[2:]) if per_step and self.time_major else shape

    def _check_inputs(self, model: Layer, has_time: bool) -> None:
        shape, step = self.x.shape, step_axes(model)
        # The layers would take a batch that lacks an axis for one sequence.
        leading = len(shape) - len(step)
        if leading >= 1 + has_time and step in (("features",), shape[leading:]):
            return
        axes = ("time, samples" if self.time_major else "samples, time") if has_time else "samples"
        features = "".join(f", {size}" for size in step)
        raise ValueError(
            f"{self.prefix}x must have shape ({axes}{features}), "
            f"got {self._as_given(shape, has_time)}"
        )

    def _matching(self, name: str, value: Any, per_step: bool, hint: str = "") -> Column:
        column = self._column(name, value, per_step)
        expected = (self.count, self.steps)[: 1 + per_step]
        if isinstance(column, ListedColumn) and column.shape[0] == self.count:
            lengths = np.full(self.count, self.steps) if self.lengths is None else self.lengths
            if (
                not (wrong := column.lengths != lengths).any()
                or (column.lengths == self.steps).all()
            ):
                return column
            index = int(wrong.argmax())
            raise ValueError(
                f"{self.prefix}{name}[{index}] must have {lengths[index]} steps like its x, "
                f"got {column.lengths[index]}{hint}"
            )
        if column.shape[: len(expected)] != expected:
            raise ValueError(
                f"{self.prefix}{name} must have an entry for each "
                f"{'step' if per_step else 'sample'} of x, so a shape that starts with "
                f"{self._as_given(expected, per_step)}, "
                f"got {self._as_given(column.shape, per_step)}{hint}"
            )
        return column


def _is_listed(value: object) -> bool:
    """Whether this is a list of sequences, as a list of arrays is even if their lengths agree."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return getattr(value[0], "ndim", 0) > 0 or is_ragged(value)
