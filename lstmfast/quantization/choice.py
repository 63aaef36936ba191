"""The precision of each matrix: the lowest that is faster, and that the model can bear."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ..cells.levels import fitting_precision
from ..checks import Array
from .filters import selects_frequencies, selects_inputs

# The matrices that are not named stay in float32.
Precisions: TypeAlias = dict[str, str]

# How far the outputs may move, by norm: 54 dB and 32 dB.
MAX_ERROR = {"int16": 2e-3, "int8": 2.5e-2}
# Each group of matrices takes one planning and one run of the samples.
MAX_GROUPS = 16


class Candidate(NamedTuple):
    matrix: Array
    # The (outputs, inputs) of the products that it takes part in, which decide what is faster.
    sides: tuple[int, ...]
    # A logarithm or a root of its results would magnify the error of the quiet ones.
    is_compressed: bool = False


def by_rule(candidates: Mapping[str, Candidate], precision: str) -> Precisions:
    chosen = {}
    for name, (matrix, sides, is_compressed) in candidates.items():
        own = fitting_precision(sides, precision)
        if own and selects_frequencies(matrix):
            own = None if is_compressed else "int16"
        if own and not selects_inputs(matrix):
            chosen[name] = own
    return chosen


class Measurement(NamedTuple):
    """`error_of` runs a copy of the model, and says how far that is from the original."""

    error_of: Callable[[Precisions], float]
    limit: float
    sizes: Mapping[str, int]

    def refined(self, chosen: Precisions) -> Precisions:
        """As `chosen`, but finer where the error would be too large."""
        if self.error_of(chosen) <= self.limit:
            return chosen
        kept = self._with_bearable({}, list(chosen), "int16")
        return self._with_bearable(kept, [name for name in kept if chosen[name] == "int8"], "int8")

    def _with_bearable(self, kept: Precisions, names: list[str], precision: str) -> Precisions:
        """The most weights whose errors, which add as independent ones do, are within the limit."""
        every = kept | dict.fromkeys(names, precision)
        if not names or self.error_of(every) <= self.limit:
            return every
        cuts = np.array_split(np.arange(len(names)), min(len(names), MAX_GROUPS))
        groups = [{names[index]: precision for index in cut} for cut in cuts]
        squares = np.square([min(self.error_of(kept | group), 1) for group in groups])
        weights = [sum(self.sizes[name] for name in group) for group in groups]
        room = self.limit**2
        for index in np.argsort(squares / weights):
            if squares[index] <= room:
                kept, room = kept | groups[index], room - squares[index]
        return kept
