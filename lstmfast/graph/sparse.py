"""Gradients and updates of a large table that cost only as much as the rows in use."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple, Self

import numpy as np

from ..checks import Array, as_floats, check_shape


@dataclasses.dataclass(eq=False)
class RowGradient:
    """The gradient of a table of this `shape`: `values` in the rising `rows`, and zero elsewhere.

    It can be scaled, and added to another. To NumPy it is the dense array.

    >>> np.asarray(RowGradient(np.array([1]), np.array([[2.0]]), (3, 1)) * 2).ravel()
    array([0., 4., 0.])
    """

    rows: Array
    values: Array
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        dense = np.zeros(self.shape, dtype or self.values.dtype)
        dense[self.rows] = self.values
        return dense

    def __mul__(self, factor: float) -> RowGradient:
        return RowGradient(self.rows, self.values * float(factor), self.shape)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> RowGradient:
        return self * (1 / divisor)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, RowGradient):
            return np.asarray(self) + other
        rows = np.union1d(self.rows, other.rows)
        values = np.zeros((len(rows), self.shape[1]), self.values.dtype)
        for part in (self, other):
            values[rows.searchsorted(part.rows)] += part.values
        return RowGradient(rows, values, self.shape)

    __radd__ = __add__


def rows_in_use(name: str, gradient: Any, table: Array) -> tuple[Array, Array]:
    """The rows that are not zero and their values, whether the gradient is sparse or dense."""
    if isinstance(gradient, RowGradient) and gradient.shape == table.shape:
        rows, values = gradient.rows, gradient.values
    else:
        values = check_shape(name, as_floats(name, gradient, table.dtype), table.shape)
        rows = np.arange(len(table))
    used = values.any(axis=1)
    return rows[used], values[used]


class Version(NamedTuple):
    memory: Array
    # Every view of the table keeps this one alive, so it is dead once nothing can read the memory.
    table: weakref.ref[Array]


class TableVersions:
    """Weights never change under a reader, but a copy for each update would cost the whole table.

    So two blocks of memory take turns, and one is brought up to date when its last reader is gone.
    """

    latest: Version | None = None
    # The version before it, and the rows in which the two differ.
    earlier: tuple[Version, Array] | None = None

    def changed(self, table: Array, rows: Array, values: Array) -> Array:
        """A table like this one, the current, but for these rows."""
        latest, earlier, self.latest, self.earlier = self.latest, self.earlier, None, None
        if latest and latest.table() is not table:
            # Something else has replaced the weights.
            latest = earlier = None
        if earlier and earlier[0].table() is None:
            memory, stale = earlier[0].memory, earlier[1]
            memory[stale] = table[stale]
        else:
            memory = table.copy()
        memory[rows] = values
        # Through a memoryview, or NumPy would make `memory` itself the base of later views.
        result = np.asarray(memory.data)
        self.latest, self.earlier = Version(memory, weakref.ref(result)), latest and (latest, rows)
        return result

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()
