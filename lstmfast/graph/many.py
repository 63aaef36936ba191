"""The plan by which many streams take a step together."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._calls import Latest, Signature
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
    return step_together(signature, many, width, x, states)
