"""How the jobs of a convolution along time get its (outputs, inputs of a group, taps) weight."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._program import Program
from .._weights import Backend
from ..cells.frames import as_matrix
from ..checks import Array, Arrays
from .weights import Matrices, Owner, Packing, Weights


class Filters(Matrices):
    """One group's, as the matrix that multiplies a window's taps side by side."""

    def __init__(
        self,
        owner: Owner,
        program: Program,
        backend: Backend,
        roles: Iterable[str],
        size: int,
        group: int,
        groups: int,
    ) -> None:
        super().__init__(owner, program, backend, roles)
        self.size, self.group, self.groups = size, group, groups
        # It keeps the packed copies of the groups apart.
        self.suffixes = (str(group),)

    def by_role(self, arrays: Arrays, suffix: str) -> Arrays:
        own = super().by_role(arrays, "")
        return {role: as_matrix(self._part(array)) for role, array in own.items()}

    def _part(self, array: Array) -> Array:
        count = len(array) // self.groups
        return array[self.group * count :][:count]

    def pull_back(self, prepared: Any, gradient: list[Arrays]) -> Arrays:
        grads = {}
        for name, own in super().pull_back(prepared, gradient).items():
            if own.ndim == 2:
                own = own.reshape(len(own), self.size, -1).transpose(0, 2, 1)
            grads[name] = np.zeros((self.groups * len(own), *own.shape[1:]), own.dtype)
            self._part(grads[name])[...] = own
        return grads


class ChannelFilters(Packing):
    """A row of outputs for each tap and each input of a group, and last a row for the bias."""

    def __init__(self, owner: Owner, roles: Iterable[str], size: int) -> None:
        self.owner, self.size = owner, size
        self.names = tuple([owner.prefix + role for role in roles])

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        arrays = snapshot[self.owner.place].arrays
        matrix = as_matrix(arrays["weight"])
        rows = np.empty((matrix.shape[1] + 1, len(matrix)), matrix.dtype)
        rows[:-1], rows[-1] = matrix.T, arrays.get("bias", 0)
        return rows

    @np.errstate(all="ignore")
    def pull_back(self, prepared: Array, gradient: Array) -> Arrays:
        """The gradient has such rows for each sequence."""
        total = gradient.sum(0, np.float64).astype(gradient.dtype)
        weight = total[:-1].reshape(self.size, -1, total.shape[1]).T
        return dict(zip(self.names, (weight.copy(), total[-1]), strict=False))
