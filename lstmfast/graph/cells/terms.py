"""One step of a cell, for one sequence, as a list of terms. Each term is a flat row of units."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...checks import Array
from ..reference import FUNCTIONS

# The first term is the step's input, and the states follow it.
INPUT, FIRST_STATE = 0, 1


class Term(NamedTuple):
    """Operands index the terms before it.

    | kind | is | setting |
    | --- | --- | --- |
    | "input", "state" | what the step is given | a state's place |
    | "number" | the same in each unit | the number |
    | "vector" | weights | their name |
    | "gate" | a bias, and a product with each operand | its group, and its place in that |
    | "route", "largest" | in each unit, the sum or the maximum of some of its operand's | `Runs` |
    | one of `FUNCTIONS` | a map | |
    """

    kind: str
    width: int
    operands: tuple[int, ...] = ()
    setting: Any = None

    @property
    def is_map(self) -> bool:
        return self.kind in FUNCTIONS


class Group(NamedTuple):
    """Gates of one width and the same operands, whose products are taken together."""

    width: int
    gates: int
    sources: tuple[int, ...]
    # The names of its weights.
    matrices: tuple[str, ...]
    bias: str | None


# The fields of each `lf_run` (include/kernels.h): source, target, count, and each side's step.
Runs: TypeAlias = tuple[tuple[int, int, int, int, int], ...]


def runs_between(sources: Array, targets: Array) -> Runs:
    """The runs that bring each of these source units to its target unit."""
    steps = [*zip(np.diff(sources).tolist(), np.diff(targets).tolist(), strict=True), (0, 0)]
    runs, first = [], 0
    while first < len(steps):
        step, last = steps[first] if steps[first] in ((0, 1), (1, 0)) else (1, 1), first
        while steps[last] == step:
            last += 1
        runs.append((int(sources[first]), int(targets[first]), last + 1 - first, *step))
        first = last + 1
    return tuple(runs)


def units_of(runs: Runs) -> tuple[Array, Array]:
    """The way back from `runs_between`."""
    sources = [first + step * np.arange(count) for first, _, count, step, _ in runs]
    targets = [first + step * np.arange(count) for _, first, count, _, step in runs]
    return np.concatenate(sources), np.concatenate(targets)
