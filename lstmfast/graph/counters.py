"""A state of integers is held in floats, and must not go on counting where those start to round."""

from __future__ import annotations

import numpy as np

from .moves import take
from .primitives import apply, cast
from .values import Tensor

EXACT_IN_FLOAT32 = 2**24
# Plans check the indices of a take. Looking this zero up fails for an integer that is too large.
ZERO_IF_EXACT = np.zeros(1, np.float32)
NOT_EXACT = (
    "a state of integers has reached 2²⁴, beyond which float32 would round it: reset the stream, "
    'or import the graph with dtype="float64"'
)


def kept_exact(state: Tensor) -> Tensor:
    """The same integers, in a call that fails where one of them is too large."""
    multiples = apply("multiply", apply("abs", cast(state, np.float32)), 1 / EXACT_IN_FLOAT32)
    zeros = take(ZERO_IF_EXACT, cast(multiples, np.int64), 0)
    return apply("add", state, cast(zeros, state.dtype))
