"""Following data through a graph's transposes, reshapes and slices without knowing its values.

Each element that a layer gives has a number of its own, its label. The operators that only move
elements are run on the labels, so whatever route an exporter took, the labels that arrive at the
next layer show exactly what it reads.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checks import Array
from ..conversion import Unsupported
from ..layers import Flip, LastPool, Layer
from .graph import Evaluator

# Each block lists all the layers before it.
MAX_CHAIN = 2000


@dataclasses.dataclass(frozen=True)
class Block:
    """What some layers make of one of the graph's inputs, in the layout of that input."""

    labels: Array
    origin: str
    layers: tuple[Layer, ...] = ()
    is_integer: bool = False
    # Whether the input is one sequence. Its labels have been given a batch axis in front.
    is_single: bool = False
    # "h" or "c" for a final state.
    state: str = ""
    # The first recurrent node decides these two.
    batch_first: bool | None = None
    has_lengths: bool = False

    def then(self, *layers: Layer, **changes: Any) -> Block:
        changes = {"layers": self.layers + layers, "state": ""} | changes
        return dataclasses.replace(self, **changes)

    def views(self) -> Iterator[Block]:
        """The block itself, and the parts of it that a layer of ours picks."""
        yield self
        # With lengths, a graph's last step is padding, and ours is not.
        if self.batch_first is None or self.labels.ndim < 3 or self.has_lengths:
            return
        steps = self.labels.swapaxes(0, 1) if self.batch_first else self.labels
        first, last, half = steps[0], steps[-1], steps.shape[2] // 2
        yield self.then(LastPool("forward"), labels=last)
        yield self.then(LastPool("reverse"), labels=first)
        if steps.shape[2] % 2 == 0:
            yield self.then(LastPool("both"), labels=np.hstack([last[:, :half], first[:, half:]]))
        yield self.then(Flip(), labels=np.flip(self.labels, int(self.batch_first)))


class Labels:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.blocks: list[Block] = []
        self.starts = [0]

    def add(self, block: Block, shape: tuple[int, ...]) -> Block:
        """The block with fresh labels of this shape."""
        self.evaluator.spend("a value", shape, is_data=True)
        if len(block.layers) > MAX_CHAIN:
            raise Unsupported(f"a chain must have at most {MAX_CHAIN} layers")
        self.starts.append(self.starts[-1] + math.prod(shape))
        if self.starts[-1] > np.iinfo(np.int32).max or min(shape, default=1) < 1:
            raise Unsupported(f"a value of shape {shape} is empty or too large to follow")
        labels = np.arange(self.starts[-2], self.starts[-1], dtype=np.int32).reshape(shape)
        self.blocks.append(dataclasses.replace(block, labels=labels))
        return self.blocks[-1]

    def owners(self, labels: Array) -> list[Block]:
        indices = np.unique(np.searchsorted(self.starts, labels, "right"))
        return [self.blocks[index - 1] for index in indices]

    def locate(self, labels: Array) -> tuple[Block, bool]:
        """The view that these labels are in order, and whether its first two axes are swapped."""
        matches = []
        if labels.size:
            block = self.blocks[bisect.bisect(self.starts, labels.flat[0]) - 1]
            for view in block.views() if block.state != "c" else ():
                for swapped in (False, True)[: 1 + (view.labels.ndim + view.is_integer == 3)]:
                    own = view.labels.swapaxes(0, 1) if swapped else view.labels
                    if own.size == labels.size and np.array_equal(own.ravel(), labels.ravel()):
                        matches.append((own.shape != labels.shape, view, swapped))
        if not matches:
            raise Unsupported(
                "it takes neither the whole output of one layer, nor its final h, nor (without "
                "sequence_lens) its first or last step"
            )
        # Axes of size 1 can make several match, and then the shape decides.
        return min(matches, key=lambda match: match[0])[1:]
