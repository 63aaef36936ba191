"""Weights never change in place: an update swaps in a new set, which running calls do not see.

A plan knows only where its weights come from, as packings, so it outlives any update.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program import Program
from .._weights import Backend, PackedWeights
from ..cells.frames import Grid, as_kernel, as_matrix
from ..cells.levels import SCALES, in_words, rounded
from ..checks import Array, Arrays
from .sparse import RowGradient

# Held through an update, so that two of them cannot undo each other. Calls need no lock.
update_lock = threading.RLock()
os.register_at_fork(
    before=update_lock.acquire,
    after_in_parent=update_lock.release,
    after_in_child=update_lock.release,
)


class Weights:
    """A layer's parameters at one moment, and what has been made from them on first use."""

    __slots__ = ("arrays", "made")

    def __init__(self, arrays: Arrays) -> None:
        for array in arrays.values():
            array.setflags(write=False)
        self.arrays = arrays
        self.made: dict[Any, Any] = {}


class Owner(NamedTuple):
    """A layer within a model: its place in a snapshot, and the prefix of its parameters' names."""

    place: int
    prefix: str


class Packing:
    """How a node gets its weights from a snapshot, and how their gradient leads back."""

    # The model's names for the parameters that it reads.
    names: tuple[str, ...]

    def prepare(self, snapshot: Sequence[Weights]) -> Any:
        raise NotImplementedError

    def pull_back(self, prepared: Any, gradient: Any) -> Arrays:
        """From the gradient that the node's job gives to those of the parameters."""
        raise NotImplementedError


class Parameter(Packing):
    """An array that a job reads as it is."""

    def __init__(self, owner: Owner, name: str, shape: tuple[int, ...]) -> None:
        self.owner, self.name, self.shape, self.names = owner, name, shape, (owner.prefix + name,)

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        return snapshot[self.owner.place].arrays[self.name]


class Table(Parameter):
    def pull_back(self, prepared: Array, gradient: Any) -> Arrays:
        if isinstance(gradient, tuple):
            gradient = RowGradient(gradient[0], gradient[1], self.shape)
        return {self.names[0]: gradient}


class Row(Parameter):
    """A whole parameter as a table of one row, which a look-up makes a value of."""

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        return np.ascontiguousarray(super().prepare(snapshot)).reshape(1, -1)

    def pull_back(self, prepared: Array, gradient: Array) -> Arrays:
        return {self.names[0]: gradient.reshape(self.shape)}


class Vector(Parameter):
    """Attention's, whose gradient comes with a row for each sequence."""

    @np.errstate(all="ignore")
    def pull_back(self, prepared: Array, gradient: Array) -> Arrays:
        total = gradient.sum(0, np.float64).astype(gradient.dtype)
        return {self.names[0]: total.reshape(self.shape)}


class Matrices(Packing):
    """A program's parameters, packed for each direction. A direction's names end in its suffix.

    With `table`, an embedding's, that is the "weight", rounded to any `precision`.
    """

    def __init__(
        self,
        owner: Owner,
        program: Program,
        backend: Backend,
        roles: Iterable[str],
        suffixes: tuple[str, ...] = ("",),
        *,
        grid: Grid | None = None,
        folds: bool = False,
        table: Table | None = None,
        precision: str | None = None,
    ) -> None:
        self.owner, self.program, self.backend, self.suffixes = owner, program, backend, suffixes
        self.roles, self.grid, self.folds = tuple(roles), grid, folds
        self.table, self.precision = table, precision
        self.places = {
            owner.prefix + role + suffix: (way, role)
            for way, suffix in enumerate(suffixes)
            for role in self.roles
        }
        self.names = tuple(self.places)
        self.names += table.names if table else ()

    def prepare(self, snapshot: Sequence[Weights]) -> Any:
        """It hangs from its own layer's weights, so an update of another layer leaves it."""
        own, key = snapshot[self.owner.place], (type(self), self.suffixes)
        table = self.table.prepare(snapshot) if self.table else None
        made = own.made.get(key)
        if made is None or made[0] is not table:
            made = own.made[key] = table, self.pack(own.arrays, table)
        return made[1]

    def pack(self, arrays: Arrays, table: Array | None) -> Any:
        tied: Arrays = {}
        if table is not None:
            tied = rounded("weight", table, self.precision) if self.precision else {"weight": table}
        return [self._packed(tied | self.by_role(arrays, suffix)) for suffix in self.suffixes]

    def by_role(self, arrays: Arrays, suffix: str) -> Arrays:
        """One direction's parameters and their scales, under the program's names."""
        return {
            role + part: arrays[name]
            for role in self.roles
            for part in ("", *SCALES)
            if (name := role + suffix + part) in arrays
        }

    def _packed(self, arrays: Arrays) -> PackedWeights:
        if self.grid:
            arrays = {role: as_matrix(array, self.folds) for role, array in arrays.items()}
        return PackedWeights(self.program, in_words(arrays, self.program), self.backend)

    def pull_back(self, prepared: Any, gradient: list[Arrays]) -> Arrays:
        grads = {name: gradient[way][role] for name, (way, role) in self.places.items()}
        if self.grid:
            grads = {name: as_kernel(own, self.grid, self.folds) for name, own in grads.items()}
        if self.table and "weight" in gradient[0]:
            grads[self.table.names[0]] = gradient[0]["weight"]
        return grads


class Transposed(Matrices):
    """A matrix that is stored as (inputs, outputs), as it stands on the right of `@`."""

    def by_role(self, arrays: Arrays, suffix: str) -> Arrays:
        return {role: own.T.copy() for role, own in super().by_role(arrays, suffix).items()}

    def pull_back(self, prepared: Any, gradient: list[Arrays]) -> Arrays:
        return {name: own.T.copy() for name, own in super().pull_back(prepared, gradient).items()}
