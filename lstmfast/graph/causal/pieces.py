"""Cutting a chunk of any length into pieces of a few, so that it needs only a few plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...checks import Arrays
from .function import Causal

# The longest piece, in hops. Longer ones would be no faster, as their values leave the cache.
MAX_PIECE = 256
# Besides powers of two, this many lengths get plans of their own, once they have come so often.
MAX_OWN_LENGTHS, TIMES_BEFORE_A_PLAN = 8, 4


class Pieces(NamedTuple):
    """`axes` has the time axis of each output that has one. The others come from the last piece."""

    inputs: list[Arrays]
    axes: Mapping[str, int]
    # An empty chunk has one piece of zeros, which only gives the outputs their shapes.
    is_empty: bool

    def joined(self, results: list[Any]) -> Any:
        if len(results) == 1 and not self.is_empty:
            return results[0]
        is_named = isinstance(results[0], dict)
        named = results if is_named else [dict.fromkeys(self.axes, y) for y in results]
        joined = dict(named[-1])
        for name, axis in self.axes.items():
            whole = np.concatenate([y[name] for y in named], axis)
            joined[name] = whole.take([], axis) if self.is_empty else whole
        return joined if is_named else joined.popitem()[1]


class Cutter:
    """Threads that race here may miscount, which changes only when a length gets its plan."""

    def __init__(self, function: Causal) -> None:
        self.function = function
        self._seen, self._own = Counter[int](), frozenset[int]()

    def pieces(self, arrays: Arrays, leading: int) -> Pieces:
        """The arrays have so many axes in front of the function's own."""
        function, hop = self.function, self.function.hop
        hops = function.steps_in({n: x.shape[leading:] for n, x in arrays.items()}) // hop
        if not hops and (timeless := [n for n in function.wanted if n not in function.axes]):
            raise ValueError(
                f"a chunk must have at least one step, since the output {timeless[0]!r:.200} has "
                "no time axis: skip empty chunks, or leave that output out with outputs="
            )
        inputs, start = [], 0
        for length in self._lengths(hops):
            inputs.append(piece := dict(arrays))
            for name, axis in function.time.items():
                x, before = arrays[name], (slice(None),) * (leading + axis)
                if not hops:
                    x = np.pad(x, [(0, hop * (k == len(before))) for k in range(x.ndim)])
                piece[name] = np.ascontiguousarray(x[(*before, slice(start, start + length * hop))])
            start += length * hop
        return Pieces(inputs, {n: axis + leading for n, axis in function.axes.items()}, not hops)

    def _lengths(self, hops: int) -> list[int]:
        whole, rest = divmod(max(hops, 1), MAX_PIECE)
        lengths = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
        if len(lengths) > 1 and len(self._own) < MAX_OWN_LENGTHS:
            self._seen[rest] += 1
            if self._seen[rest] >= TIMES_BEFORE_A_PLAN:
                self._own |= {rest}
        return [MAX_PIECE] * whole + ([rest] if rest in self._own else lengths)
