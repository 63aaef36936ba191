"""How the jobs of a convolution along time get its (outputs, inputs of a group, taps) weight."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program import Program
from .._steps import PackedFilters
from .._weights import Backend
from ..cells.frames import as_matrix
from ..checks import Array, Arrays
from .resampling import Taps
from .weights import Matrices, Owner, Packing, Weights

# Of minimal filtering, as in include/filtering.h.
POINTS = 8
# What it costs to take an element to a point or back, in multiply-adds.
TRANSFORM_COST = 6


class Tiling(NamedTuple):
    """A tile of `windows` meets the kernel in `pieces` of `taps`, with a product at each point.

    A tile's windows are `window_spacing` apart, and a piece's taps `tap_spacing`, so that both
    are the same count of steps apart. That turns any stride and dilation into none.
    """

    pieces: int
    points: int = 1
    windows: int = 1
    taps: int = 1
    window_spacing: int = 1
    tap_spacing: int = 1
    # In a sequence with fewer, tiles would be too few or too empty.
    min_windows: int = 0

    def cost(self, inputs: int, outputs: int) -> float:
        """For one window of a group, in multiply-adds."""
        depth = self.pieces * inputs
        moves = (depth + outputs) * (TRANSFORM_COST if self.points > 1 else 2)
        return self.points * (depth * outputs + moves) / self.windows


def tilings_for(taps: Taps, inputs: int, outputs: int) -> tuple[Tiling, ...]:
    """The plain one, and then the best of minimal filtering, if that saves enough."""
    plain = Tiling(taps.size)
    # In a tile, later steps change the rounding of earlier windows.
    if taps.before >= taps.span - 1 and not taps.after:
        return (plain,)
    common = math.gcd(taps.stride, taps.dilation)
    window_spacing, tap_spacing = taps.dilation // common, taps.stride // common

    def minimal(size: int) -> Tiling:
        windows, (whole, rest) = POINTS + 1 - size, divmod(taps.size, size * tap_spacing)
        pieces = whole * tap_spacing + min(rest, tap_spacing)
        fewest = max(3 * windows, 3 * windows * window_spacing // 2)
        return Tiling(pieces, POINTS, windows, size, window_spacing, tap_spacing, fewest)

    best = min(map(minimal, range(2, POINTS - 1)), key=lambda own: own.cost(inputs, outputs))
    saves = best.cost(inputs, outputs) < 0.9 * plain.cost(inputs, outputs)
    return (plain, best) if saves else (plain,)


class Filters(Packing):
    """For a `ConvolutionJob`, which takes all the groups."""

    def __init__(
        self,
        owner: Owner,
        roles: Iterable[str],
        groups: int,
        tilings: tuple[Tiling, ...],
        backend: Backend,
        isa: str,
    ) -> None:
        self.owner, self.backend, self.settings = owner, backend, (groups, tilings, backend, isa)
        self.names = tuple([owner.prefix + role for role in roles])

    def prepare(self, snapshot: Sequence[Weights]) -> Any:
        own = snapshot[self.owner.place]
        if (made := own.made.get(Filters)) is None:
            made = PackedFilters(own.arrays["weight"], own.arrays.get("bias"), *self.settings)
            own.made[Filters] = made
        return made

    def pull_back(self, prepared: Any, gradient: tuple[Array, Array]) -> Arrays:
        return dict(zip(self.names, gradient, strict=False))


class WindowMatrix(Matrices):
    """For a dense product of a window's taps side by side."""

    def __init__(
        self, owner: Owner, program: Program, backend: Backend, roles: Iterable[str], size: int
    ) -> None:
        super().__init__(owner, program, backend, roles)
        self.size = size

    def by_role(self, arrays: Arrays, suffix: str) -> Arrays:
        return {role: as_matrix(own) for role, own in super().by_role(arrays, suffix).items()}

    def pull_back(self, prepared: Any, gradient: list[Arrays]) -> Arrays:
        return {
            name: own.reshape(len(own), self.size, -1).swapaxes(1, 2).copy()
            if own.ndim == 2
            else own
            for name, own in super().pull_back(prepared, gradient).items()
        }


class ChannelFilters(Packing):
    """For a depthwise convolution: a row of outputs for each tap, and last a row for the bias."""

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
