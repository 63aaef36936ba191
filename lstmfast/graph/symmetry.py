"""Half the work for filters that read the same backwards, or the same with the sign changed.

Fourier and cosine bases are such filters, and so is any bank with a linear phase. An input is first
added to its mirror image, or has it subtracted, and then meets only half of the matrix.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .moves import join, reshape, sliced
from .primitives import apply, product
from .reference import evaluate
from .rewriting import Name, rewritten, with_inputs
from .values import Tensor, Value, is_known, key_of

# With a smaller matrix, the mirroring would cost what it saves.
MIN_DEPTH, MIN_COLUMNS = 64, 32
# About one level of an int16 matrix.
LEVEL_ERROR = 5e-4
NEGLIGIBLE = 1e-12


class Symmetry(NamedTuple):
    # 1 if the first term has no partner, as under a periodic window. It may have no weight either.
    start: int
    has_first_term: bool
    # Runs of columns, each with the function that joins a term to its partner.
    runs: list[tuple[slice, str]]


class Mirroring:
    """It remembers what it found in each matrix."""

    def __init__(self, is_quantized: bool) -> None:
        self.is_quantized = is_quantized
        self._found: dict[Hashable, Symmetry | None] = {}

    def applied_to(self, outputs: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        return rewritten(outputs, self._rule)

    def _tolerance(self, matrix: Tensor) -> float:
        """Partners may differ by their own rounding, as a share of their column's largest."""
        return LEVEL_ERROR if self.is_quantized else 4 * float(np.finfo(matrix.dtype).eps)

    def _rule(self, value: Value, inputs: list[Tensor]) -> Tensor:
        if value.primitive == "product" and is_known(right := inputs[1]):
            groups, *depth, columns = right.shape
            is_line = groups == 1 and math.prod(depth) == max(depth, default=1) >= MIN_DEPTH
            if is_line and columns >= MIN_COLUMNS and right.dtype.kind == "f":
                matrix = reshape(right, (1, -1, columns))
                if (key := key_of(right)) not in self._found:
                    self._found[key] = _symmetry_of(evaluate(matrix)[0], self._tolerance(matrix))
                if symmetry := self._found[key]:
                    left = reshape(inputs[0], (*value.shape[:-1], -1))
                    return _halved(left, matrix, symmetry)
        return with_inputs(value, inputs)


@np.errstate(all="ignore")
def _symmetry_of(matrix: Array, tolerance: float) -> Symmetry | None:
    for start in (0, 1):
        # Nearly every matrix fails on its first columns, which spares reading the rest.
        if not np.logical_or(*_even_and_odd(matrix[start:, :2], tolerance)).all():
            continue
        kinds = dict(
            zip(("add", "subtract"), _even_and_odd(matrix[start:], tolerance), strict=True)
        )
        for first, second in (("add", "subtract"), ("subtract", "add")):
            # A column of zeros is of both kinds, so try the middle before the first that differs.
            cuts = matrix.shape[1], matrix.shape[1] // 2, int(np.argmin(kinds[first]))
            splits = [(slice(cut), slice(cut, None)) for cut in cuts]
            for one, other in [*splits, (slice(0, None, 2), slice(1, None, 2))]:
                if kinds[first][one].all() and kinds[second][other].all():
                    runs = [(one, first), (other, second)]
                    runs = [run for run in runs if kinds[first][run[0]].size]
                    return Symmetry(start, bool(matrix[:start].any()), runs)
    return None


def _even_and_odd(matrix: Array, tolerance: float) -> list[Array]:
    sizes = np.abs(matrix).max(axis=0)
    # The sines at the highest frequency are all zero, but for their rounding. The measure for that
    # is a small column, since beside a huge one all the others would seem to be zero.
    limit = np.maximum(tolerance * sizes, NEGLIGIBLE * np.quantile(sizes, 0.1))
    gaps = [np.abs(matrix - sign * matrix[::-1]).max(axis=0) for sign in (1, -1)]
    return [(gap <= limit) & np.isfinite(gap) for gap in gaps]


def _halved(x: Tensor, matrix: Tensor, symmetry: Symmetry) -> Tensor:
    start, (_, depth, columns) = symmetry.start, matrix.shape
    half = (depth - start + 1) // 2
    low, high = slice(start, start + half), slice(None, -half - 1, -1)
    # The mean of each pair, with a middle term counted once though it is added to itself.
    shares = np.full((half, 1), 0.5, matrix.dtype)
    shares[-1] /= 1 + (depth - start) % 2
    parts = []
    for run, function in symmetry.runs:
        own = sliced(matrix, {2: run})
        pairs = apply(function, sliced(own, {1: low}), sliced(own, {1: high}))
        terms = apply(function, sliced(x, {-1: low}), sliced(x, {-1: high}))
        y = product(terms, apply("multiply", pairs, shares))
        if symmetry.has_first_term:
            first = reshape(sliced(own, {1: slice(1)}), [-1])
            y = apply("multiply_add", sliced(x, {-1: slice(1)}), first, y)
        parts.append((y, {x.ndim - 1: run}))
    return join((*x.shape[:-1], columns), parts)
