"""The plan by which many streams take a step together."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._calls import Latest, Signature
from .._executor import OutlierFound
from .._stream import step_together
from ..checks import Array

# Fewer streams would give a product fewer rows than they have themselves.
MIN_STREAMS_AS_ROWS = 4


class Together(NamedTuple):
    signature: Signature
    # The streams that it has on a fixed axis, or 0 if it takes any count of them as its rows.
    width: int


def advance(signature: Signature, latest: Latest | None, x: Any, states: list[Array]) -> Any:
    """As `signature.step`. On packed products, the count of streams changes no bit of it."""
    many, width = signature, 0
    if latest is not None and (planned := latest.together):
        together = planned()
        if together.width or len(states) >= MIN_STREAMS_AS_ROWS:
            many, width = together
    try:
        return step_together(signature, many, width, x, states)
    except OutlierFound:
        return _in_turn(signature, x, states)


def _in_turn(signature: Signature, x: Any, states: list[Array]) -> Any:
    """So that only the streams with an outlier take the fallback. On an error, none has moved."""
    after, ys = [state.copy() for state in states], []
    for row, state in enumerate(after):
        own = {name: x[name][row, ...] for name in x} if isinstance(x, dict) else x[row, ...]
        ys.append(signature.step(own, state))
    if isinstance(ys[0], dict):
        results: Any = {name: np.stack([y[name] for y in ys]) for name in ys[0]}
    else:
        results = np.stack(ys)
    for state, own in zip(states, after, strict=True):
        state[:] = own
    return results
