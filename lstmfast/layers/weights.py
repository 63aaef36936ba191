"""Weights never change in place: an update swaps in a new set, which running calls do not see."""

import os
import threading

from ..checks import Arrays
from .stage import Stage

# Held while the layers of a model swap their weights or have them read, so that a call gets all
# the old ones or all the new.
swap_lock = threading.RLock()
os.register_at_fork(
    before=swap_lock.acquire, after_in_parent=swap_lock.release, after_in_child=swap_lock.release
)


class Weights:
    """A layer's parameters at one moment, and the stages that are built from them on first use."""

    __slots__ = ("arrays", "stages")

    def __init__(self, arrays: Arrays) -> None:
        for array in arrays.values():
            array.setflags(write=False)
        self.arrays = arrays
        self.stages: list[Stage] | None = None
