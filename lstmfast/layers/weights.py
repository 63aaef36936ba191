"""Weights never change in place: an update swaps in a new set, which running calls do not see."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._stream import weights_changed
from ..checks import Arrays
from .stage import Stage

if TYPE_CHECKING:
    from .base import Layer

Result = TypeVar("Result")

# Held while the layers of a model swap their weights or have them read, so that a call gets all
# the old ones or all the new. It keeps out other threads, but not a signal handler.
swap_lock = threading.RLock()
os.register_at_fork(
    before=swap_lock.acquire, after_in_parent=swap_lock.release, after_in_child=swap_lock.release
)
_swaps = 0


class Weights:
    """A layer's parameters at one moment, and the stages that are built from them on first use."""

    __slots__ = ("arrays", "plans", "stages")

    def __init__(self, arrays: Arrays) -> None:
        for array in arrays.values():
            array.setflags(write=False)
        self.arrays = arrays
        self.stages: list[Stage] | None = None
        self.plans: Any = None


def at_one_moment(read: Callable[[], Result]) -> Result:
    """What `read` gives with no swap in the middle. It runs again if a signal handler made one."""
    with swap_lock:
        while True:
            swaps_before = _swaps
            result = read()
            if _swaps == swaps_before:
                return result


def swap(changes: Sequence[tuple[Layer, Weights]]) -> None:
    """Give each layer its new weights, all at once."""
    global _swaps
    with swap_lock:
        _swaps += 1
        # A signal handler can run wherever Python code does. So compiled code makes all these
        # calls, and the old weights, which may have finalizers, live until it is done.
        _replaced = [layer._weights for layer, _ in changes]
        calls = [partial(object.__setattr__, layer, "_weights", new) for layer, new in changes]
        call: Callable[[Any], object] = operator.call
        list(map(call, [*calls, weights_changed]))
