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
# It takes about this many multiply-adds of vectors to move one, or take it to a point or back.
COPY_COST, TRANSFORM_COST = 3, 6


class Tiling(NamedTuple):
    """A tile of `windows` meets the kernel in `pieces` of `taps`, with a product at each point.

    A tile's windows are `window_spacing` apart, and a piece's taps `tap_spacing`, so that both
    are the same count of steps apart. That turns any stride and dilation into none.
    """

    # Fewer than the layer's where narrow ones are bundled, with zeros between them.
    groups: int
    pieces: int
    points: int = 1
    windows: int = 1
    taps: int = 1
    window_spacing: int = 1
    tap_spacing: int = 1
    # In a sequence with fewer, tiles would be too few or too empty.
    min_windows: int = 0

    def cost(self, inputs: int, outputs: int, lanes: int) -> float:
        """For one window, in multiply-adds of vectors. A single strip waits for its loads."""
        inputs, strips = inputs // self.groups, -(-outputs // self.groups // lanes)
        products = (self.pieces * inputs + 2) * max(strips, 1.3)
        moves = self.pieces * -(-inputs // lanes) * self.groups + -(-outputs // lanes)
        moves *= TRANSFORM_COST if self.points > 1 else COPY_COST
        return self.points * (self.groups * products + moves) / self.windows


def tilings_for(
    taps: Taps, inputs: int, outputs: int, groups: int, lanes: int
) -> tuple[Tiling, ...]:
    """The plain one, and then the fastest, if that saves enough."""
    common = math.gcd(taps.stride, taps.dilation)
    window_spacing, tap_spacing = taps.dilation // common, taps.stride // common

    def minimal(size: int) -> Tiling:
        windows, (whole, rest) = POINTS + 1 - size, divmod(taps.size, size * tap_spacing)
        pieces = whole * tap_spacing + min(rest, tap_spacing)
        fewest = max(3 * windows, 3 * windows * window_spacing // 2)
        return Tiling(groups, pieces, POINTS, windows, size, window_spacing, tap_spacing, fewest)

    def cost(tiling: Tiling) -> float:
        return tiling.cost(inputs, outputs, lanes)

    plain = Tiling(groups, taps.size)
    # In a tile, later steps change the rounding of earlier windows.
    is_causal = taps.before >= taps.span - 1 and not taps.after
    # A window of padding alone would get the rounding of the steps beside it.
    is_plain = is_causal or max(taps.before, taps.after) >= taps.span
    kinds = [plain] if is_plain else [plain, *map(minimal, range(2, POINTS - 1))]
    bundles = [size for size in range(1, 2 * lanes + 1) if groups % size == 0]
    best = min([own._replace(groups=groups // n) for own in kinds for n in bundles], key=cost)
    return (plain, best) if cost(best) < 0.9 * cost(plain) else (plain,)


class Filters(Packing):
    """For a `ConvolutionJob`, which takes all the groups."""

    def __init__(
        self,
        owner: Owner,
        roles: Iterable[str],
        tilings: tuple[Tiling, ...],
        backend: Backend,
        isa: str,
        inputs: int,
    ) -> None:
        self.owner, self.tilings, self.backend, self.isa = owner, tilings, backend, isa
        self.names = tuple([owner.prefix + role for role in roles])
        # Those of one of the layer's own groups.
        self.inputs = inputs // tilings[0].groups

    def prepare(self, snapshot: Sequence[Weights]) -> Any:
        own = snapshot[self.owner.place]
        if (made := own.made.get(Filters)) is None:
            weights = [self._bundled(own.arrays["weight"], tiling) for tiling in self.tilings]
            settings = self.tilings, self.backend, self.isa
            made = own.made[Filters] = PackedFilters(weights, own.arrays.get("bias"), *settings)
        return made

    def _bundled(self, weight: Array, tiling: Tiling) -> Array:
        if (size := self.tilings[0].groups // tiling.groups) == 1:
            return weight
        bundled = np.zeros((len(weight), size * self.inputs, weight.shape[2]), weight.dtype)
        blocks = self._own_blocks(bundled)
        blocks[...] = weight.reshape(blocks.shape)
        return bundled

    def _own_blocks(self, bundled: Array) -> Array:
        """A view of where the groups of each bundle meet their own inputs."""
        size, outputs = bundled.shape[1] // self.inputs, len(bundled) // self.tilings[0].groups
        blocks = bundled.reshape(-1, size, outputs, size, self.inputs * bundled.shape[2])
        return np.asarray(np.einsum("bgogi->bgoi", blocks))

    def pull_back(self, prepared: Any, gradient: tuple[Array, Array]) -> Arrays:
        weight, bias = gradient
        if weight.shape[1] > self.inputs:
            weight = self._own_blocks(weight).copy().reshape(len(weight), self.inputs, -1)
        return dict(zip(self.names, (weight, bias), strict=False))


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
