"""One argument's entries for all the samples, from which batches are cut without copying it."""

from __future__ import annotations

import copy
from typing import Any, Self, TypeAlias

import numpy as np

from ..checks import Array, as_sequences, is_ragged

# Which samples.
Chosen: TypeAlias = slice | Array


class Column:
    """An entry for each sample, along the first axis. `name` is the argument's."""

    # With `per_step`: each sample's steps, or None if it has all.
    lengths: Array | None = None
    # Whether those are the steps of the model's first sequence, which may be cut into windows.
    is_windowed = False

    def __init__(self, name: str, array: Any, per_step: bool) -> None:
        self.name, self.array, self.per_step = name, array, per_step
        self.shape: tuple[int, ...] = np.shape(array)

    def take(self, rows: Chosen, steps: slice) -> Array:
        array: Array = self.array[rows, steps] if self.per_step else self.array[rows]
        return array

    def span(self, rows: Chosen, window: slice) -> tuple[slice, Array | None]:
        """Its steps that go with this window of these samples, and their lengths there."""
        lengths = None if self.lengths is None else self.lengths[rows]
        if not self.is_windowed:
            return slice(0, None if lengths is None else int(lengths.max(initial=0))), lengths
        if lengths is not None:
            lengths = np.maximum(np.minimum(lengths, window.stop) - window.start, 0)
        return window, lengths

    def part(self, rows: slice) -> Self:
        part = copy.copy(self)
        part.array = self.array[rows]
        part.shape = (len(part.array), *self.shape[1:])
        part.lengths = None if self.lengths is None else self.lengths[rows]
        return part


class ListedColumn(Column):
    """A list of sequences, with the shape that it would have if it were padded."""

    def __init__(self, name: str, sequences: Any, prefix: str) -> None:
        self.array, self.listed, self.shape, self.dtype = as_sequences(prefix + name, sequences)
        self.name, self.per_step = name, True

    def take(self, rows: Chosen, steps: slice) -> Array:
        items = self.array[rows] if isinstance(rows, slice) else [self.array[row] for row in rows]
        count = (self.shape[1] if steps.stop is None else steps.stop) - steps.start
        padded = np.zeros((len(items), count, *self.shape[2:]), self.dtype)
        for index, item in enumerate(items):
            if len(part := item[steps]):
                padded[index, : len(part)] = part
        return padded


def is_listed(value: object) -> bool:
    """Whether this is a list of sequences, as a list of arrays is even if their lengths agree."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return getattr(value[0], "ndim", 0) > 0 or is_ragged(value)
