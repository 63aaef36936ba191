"""Following data through a graph's transposes, reshapes and slices without knowing its values.

Each element that a layer gives has a number of its own, its label. The operators that only move
elements are run on the labels, so whatever route an exporter took, the labels that arrive at the
next layer show exactly what it reads.

A free axis has a symbol for its size, and labels only for its two ends. It may be kept whole,
flipped, merged with another free axis, or cut to one end. Each of these does to the ends what it
does at any length, and nothing else is followed.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..checks import Array
from ..conversion import Unsupported
from ..graph.values import Allowance, spend, spending
from ..layers import Flip, LastPool, Layer
from .nodes import Node
from .operators import OPERATORS

# Each block lists all the layers before it.
MAX_CHAIN, MAX_MOVES = 2000, 1 << 16
# Fixed axes have a label for every element. A file that needs more is read as a graph.
FREE_LABELS, LABELS_PER_INPUT, MAX_LABELS = 1 << 22, 1 << 16, 1 << 28
# How exporters write "to the end" in a Slice, at the least.
OPEN_END = 2**31 - 1
ENDS = 2
# The free axes that are merged into an axis, outermost first. A fixed axis has none.
Symbols: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Size:
    """The product of some free axes' sizes, less a number."""

    symbols: Symbols
    less: int = 0

    def __mul__(self, other: Any) -> Size:
        if other == 1:
            return self
        if not isinstance(other, Size) or self.less or other.less:
            raise Unsupported("it computes with a free size")
        return size_of(self.symbols + other.symbols)

    def __sub__(self, other: int) -> Size:
        return Size(self.symbols, self.less + other)

    def __add__(self, other: int) -> Size:
        return self - -other

    __rmul__, __radd__ = __mul__, __add__


def size_of(symbols: Symbols) -> Size:
    return Size(tuple(sorted(symbols)))


class Flow(NamedTuple):
    """A value of the graph that holds data."""

    labels: Array
    free: tuple[Symbols, ...]

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset(itertools.chain(*self.free))

    def sizes(self) -> list[Size | int]:
        pairs = zip(self.free, self.labels.shape, strict=True)
        return [size_of(symbols) if symbols else size for symbols, size in pairs]

    def reshaped(self, labels: Array) -> Flow:
        """With these labels, which are its own in another shape."""
        starts: dict[str, int] = {}
        before = 1
        for symbols, size in zip(self.free, self.labels.shape, strict=True):
            starts |= {symbol: before * ENDS**k for k, symbol in enumerate(symbols)}
            before *= size
        free, before = [], 1
        for size in labels.shape:
            free.append(
                tuple([k for k, start in starts.items() if before <= start < before * size])
            )
            if free[-1] and (size != ENDS ** len(free[-1]) or starts[free[-1][0]] != before):
                raise Unsupported("it merges a free axis with a fixed one")
            before *= size
        return Flow(labels, tuple(free))


def move(node: Node, flows: Sequence[Flow], numbers: Sequence[Array | None]) -> list[Flow]:
    """`numbers` are the node's other inputs, with a `Size` wherever one is free."""
    x, kind, build = flows[0], node.operator, OPERATORS[node.operator].build
    roles = {"Slice": ("starts", "ends", "axes", "steps"), "Reshape": ("shape",)}.get(kind)
    pairs = zip(roles or ["split" if kind == "Split" else "axes"], numbers, strict=False)
    given: dict[str, Any] = node.attributes | {
        role: own.ravel().tolist() for role, own in pairs if own is not None
    }
    axis = given.get("axis", 0)
    if kind == "Transpose":
        order = given.get("perm") or range(len(x.free))[::-1]
        return [Flow(x.labels.transpose(order), tuple([x.free[k] for k in order]))]
    if kind in ("Concat", "Split"):
        if x.free[axis] or any(other.free != x.free for other in flows):
            raise Unsupported("it joins or splits a free axis")
        if kind == "Split":
            return [Flow(y, x.free) for y in build(x.labels, **given, outputs=len(node.outputs))]
        return [Flow(build(*[flow.labels for flow in flows], **given), x.free)]
    if kind == "Gather":
        indices = np.asarray(numbers[0])
        axis, places = range(len(x.free))[axis], indices.ravel().tolist()
        places = [_position(x, axis, place) for place in places]
        if x.free[axis] and places not in ([0], [-1]):
            raise Unsupported("it takes more than an end of a free axis")
        labels = build(x.labels, np.array(places, np.int64).reshape(indices.shape), axis=axis)
        return [Flow(labels, (*x.free[:axis], *[()] * indices.ndim, *x.free[axis + 1 :]))]
    if kind == "Slice":
        count = len(given["starts"])
        axes, steps = given.get("axes", range(count)), given.get("steps", [1] * count)
        for cut in zip(axes, given["starts"], given["ends"], steps, strict=True):
            x = _sliced(x, *cut)
        return [x]
    if kind == "Reshape":
        wanted = [size or x.sizes()[k] for k, size in enumerate(given["shape"])]
        shape = [ENDS ** len(n.symbols) if isinstance(n, Size) else n for n in wanted]
        y = x.reshaped(build(x.labels, shape))
        if any(size not in (-1, own) for size, own in zip(wanted, y.sizes(), strict=True)):
            raise Unsupported("it fixes the size of a free axis")
        return [y]
    if kind == "Squeeze" and x.symbols and not given.get("axes"):
        raise Unsupported("it squeezes a free axis whenever that has size 1")
    return [x.reshaped(build(x.labels, **given))]


def _position(x: Flow, axis: int, place: Size | int) -> int:
    if not isinstance(place, Size):
        return place
    if place.symbols != size_of(x.free[axis]).symbols or place.less not in (0, 1):
        raise Unsupported("it cuts at a position computed from a free size")
    return -1 if place.less else OPEN_END


def _sliced(x: Flow, axis: int, start: Size | int, end: Size | int, step: int) -> Flow:
    cut, free = [_position(x, axis, start), _position(x, axis, end), step], list(x.free)
    match [max(-OPEN_END, min(number, OPEN_END)) for number in cut]:
        case _ if not free[axis]:
            pass
        case plain if plain in ([0, 1, 1], [-1, OPEN_END, 1]):
            free[axis] = ()
        case plain if plain not in ([0, OPEN_END, 1], [-1, -OPEN_END, -1]):
            raise Unsupported("it takes neither an end of a free axis nor all of it")
    labels = OPERATORS["Slice"].build(x.labels, cut[:1], cut[1:2], [axis], [step])
    return Flow(labels, tuple(free))


@dataclasses.dataclass(frozen=True)
class Block:
    """What some layers make of one of the graph's inputs, in the layout of that input."""

    labels: Array
    origin: str
    symbols: frozenset[str]
    layers: tuple[Layer, ...] = ()
    is_integer: bool = False
    # Whether the input is one sequence. Its labels have been given a batch axis in front.
    is_single: bool = False
    # "h" or "c" for a final state.
    state: str = ""
    # The first recurrent node decides these three.
    time: Symbols = ()
    batch_first: bool | None = None
    has_lengths: bool = False

    def then(self, *layers: Layer, **changes: Any) -> Block:
        if any(layer.pools for layer in layers):
            changes["symbols"] = self.symbols.difference(self.time)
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
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.starts = [0]
        self.allowance = Allowance(nodes=MAX_MOVES, known=FREE_LABELS, data=0)

    def add_input(self, block: Block, shape: tuple[int, ...]) -> Block:
        earned = self.allowance.known + LABELS_PER_INPUT * math.prod(shape)
        self.allowance.known = min(earned, MAX_LABELS)
        return self.add(block, shape)

    def add(self, block: Block, shape: tuple[int, ...]) -> Block:
        """The block with fresh labels of this shape."""
        with spending(self.allowance):
            spend(math.prod(shape), is_known=True)
        if len(block.layers) > MAX_CHAIN:
            raise Unsupported(f"a chain must have at most {MAX_CHAIN} layers")
        self.starts.append(self.starts[-1] + math.prod(shape))
        if min(shape, default=1) < 1:
            raise Unsupported(f"a value of shape {shape} is empty")
        labels = np.arange(self.starts[-2], self.starts[-1], dtype=np.int32).reshape(shape)
        self.blocks.append(dataclasses.replace(block, labels=labels))
        return self.blocks[-1]

    def owners(self, labels: Array) -> list[Block]:
        indices = np.unique(np.searchsorted(self.starts, labels, "right"))
        return [self.blocks[index - 1] for index in indices]

    def locate(self, x: Flow) -> tuple[Block, bool]:
        """The view that these labels are in order, and whether its first two axes are swapped."""
        labels, matches = x.labels, []
        if labels.size:
            block = self.blocks[bisect.bisect(self.starts, labels.flat[0]) - 1]
            for view in block.views() if block.state != "c" else ():
                for swapped in (False, True)[: 1 + (view.labels.ndim + view.is_integer == 3)]:
                    own = view.labels.swapaxes(0, 1) if swapped else view.labels
                    if view.symbols == x.symbols and np.array_equal(own.ravel(), labels.ravel()):
                        matches.append((own.shape != labels.shape, view, swapped))
        if not matches:
            raise Unsupported("it takes no whole output of a layer, nor its first or last step")
        # Axes of size 1 can make several match, and then the shape decides.
        return min(matches, key=lambda match: match[0])[1:]
