"""Which units each node of a step reads, once all its moves are composed.

Every unit that is computed or given gets a number. A move only rearranges those numbers, so values
of any shape end up as flat rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ..moves import expand, move_axis, pad, reshape, transpose
from ..primitives import BOOL, apply, reduce
from ..reference import moved
from ..values import Tensor, Value, in_order, is_known, spend, without_repeats

# Up to this many products side by side are taken as one, with zeros between their matrices.
MAX_BLOCKS = 16


class NotACell(ValueError):
    """The time loop cannot run these equations."""


class Node(NamedTuple):
    """Its kind is "known", "product", or that of a `Term`. It reads the units of these numbers."""

    kind: str
    width: int
    reads: tuple[Array, ...] = ()
    # The known value itself, or a product's (width, depth) matrix.
    tensor: Tensor | None = None
    # For a sum or a maximum: the unit that each of the terms goes to.
    targets: Array | None = None


class Units:
    """Values hold the rows of `batch` sequences, one after the other, which must never mix.

    A code stands for a unit's number and its row. Known units have the row `batch`.
    Any boolean inputs come last.
    """

    def __init__(self, inputs: Sequence[Value], states: Sequence[Value], batch: int) -> None:
        self.batch = batch
        self.nodes: list[Node] = []
        self.starts = [0]
        self._codes: dict[Value, Array] = {}
        self._known: dict[int, tuple[Tensor, Array]] = {}
        widths = [1 if x.size == 1 else self._width(x) for x in inputs]
        joined = self._add(Node("input", sum(widths)))
        for x, codes in zip(inputs, np.split(joined, np.cumsum(widths), 1), strict=False):
            # A single number is the same for all the rows.
            self._codes[x] = (codes[0] + batch if x.size == 1 else codes).reshape(x.shape)
        self._flags = sum(n for x, n in zip(inputs, widths, strict=True) if x.dtype == BOOL)
        for state in states:
            self._define(state, Node("state", self._width(state)))

    def of(self, tensor: Tensor) -> Array:
        """The numbers of the units in one of its rows."""
        return self._row(self._visited(tensor))

    def by_node(self, units: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each node that has some of these: their places among `units`, and those in the node."""
        owners = np.searchsorted(self.starts, units, "right") - 1
        for owner in np.unique(owners).tolist():
            places = np.flatnonzero(owners == owner)
            yield owner, places, units[places] - self.starts[owner]

    def _width(self, value: Tensor) -> int:
        if not value.size or value.size % self.batch:
            raise NotACell(f"a value of shape {value.shape} has no units for each sequence")
        return value.size // self.batch

    def _add(self, node: Node) -> Array:
        """Returns its codes, as (rows, width)."""
        rows = np.array([self.batch]) if node.kind == "known" else np.arange(self.batch)
        spend(node.width, is_known=node.kind == "known", nodes=0)
        self.nodes.append(node)
        self.starts.append(self.starts[-1] + node.width)
        return np.arange(*self.starts[-2:]) * (self.batch + 1) + rows[:, None]

    def _define(self, value: Value, node: Node) -> None:
        self._codes[value] = self._add(node).reshape(value.shape)

    def _row(self, codes: Array) -> Array:
        spend(codes.size, is_known=False, nodes=0)
        units, rows = np.divmod(codes.reshape(self.batch, self._width(codes)), self.batch + 1)
        is_own = (rows == np.arange(self.batch)[:, None]) | (rows == self.batch)
        if not is_own.all() or (units != units[0]).any():
            raise NotACell("a step must treat each sequence alike, and apart from the others")
        first: Array = units[0].copy()
        return first

    def _visited(self, tensor: Tensor) -> Array:
        for value in in_order([tensor], into_known=False, given=self._codes):
            self._visit(value)
        return self._codes_of(tensor)

    def _codes_of(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Value) and not is_known(tensor):
            return self._codes[tensor]
        if isinstance(tensor, Value) and (tensor.primitive, tensor.kind) == ("move", "expand"):
            return np.broadcast_to(self._codes_of(tensor.inputs[0]), tensor.shape)
        if id(tensor) not in self._known:
            core = tensor if isinstance(tensor, Value) else without_repeats(tensor)
            codes = self._add(Node("known", core.size, tensor=core)).reshape(core.shape)
            self._known[id(tensor)] = tensor, np.broadcast_to(codes, tensor.shape)
        return self._known[id(tensor)][1]

    def _visit(self, value: Value) -> None:
        match value.primitive, value.kind:
            case "map", function:
                codes = [np.broadcast_to(self._codes_of(x), value.shape) for x in value.inputs]
                self._define(value, Node(function, self._width(value), (*map(self._row, codes),)))
            case "move", "take" if not isinstance(value.inputs[1], Value):
                arrays = [self._codes_of(value.inputs[0]), value.inputs[1]]
                self._codes[value] = moved("take", arrays, value.shape, value.settings)
            case "move", kind if kind != "take":
                arrays = [*map(self._codes_of, value.inputs)]
                self._codes[value] = moved(kind, arrays, value.shape, value.settings)
            case "product", "matrix":
                self._product(value)
            case "reduce", "sum":
                self._reduce(value, "route")
            case "reduce", "max":
                self._maximum(value)
            case "recur", _:
                raise NotACell("a step cannot hold another recurrent layer")
            case "input", _:
                raise NotACell("a step can read only its input, its states and its own weights")
            case _:
                raise NotACell("a step cannot look up by indices that its data decides")

    def _product(self, value: Value) -> None:
        left, right = value.inputs
        groups, columns = right.shape[0], right.shape[-1]
        rows = math.prod(value.shape[:-2]) // self.batch
        if not is_known(right) or not 0 < rows * groups <= MAX_BLOCKS:
            terms = apply("multiply", reshape(left, (*left.shape, 1)), right)
            self._codes[value] = self._visited(reduce("sum", terms, range(1 - right.ndim, -1)))
            return
        if rows * groups == 1:
            matrix = _transposed(right, columns)
        else:
            blocks = move_axis(reshape(right, (groups, -1, columns)), 2, 1)
            diagonal = np.eye(rows * groups, dtype=bool).reshape(rows, groups, 1, -1, 1)
            matrix = apply("where", diagonal, reshape(blocks, (groups, columns, 1, -1)), 0)
            matrix = reshape(matrix, (rows * groups * columns, -1))
        read, every = self.of(left), np.arange(self.nodes[0].width)
        if self._flags and np.array_equal(read, every[: -self._flags]):
            # Only a product of the whole input is hoisted, and flags times zero add nothing.
            read, matrix = every, pad(matrix, [(0, 0), (0, self._flags)])
        self._define(value, Node("product", self._width(value), (read,), matrix))

    def _reduce(self, value: Value, kind: str) -> None:
        (x,), width = value.inputs, self._width(value)
        places = np.expand_dims(np.arange(value.size).reshape(value.shape), value.settings)
        targets = np.broadcast_to(places, x.shape).reshape(self.batch, -1)
        if (targets != targets[0] + width * np.arange(self.batch)[:, None]).any():
            raise NotACell("a step cannot reduce over the sequences of a batch")
        self._define(value, Node(kind, width, (self.of(x),), targets=targets[0]))

    def _maximum(self, value: Value) -> None:
        """It is the first of the largest terms, so that this one alone gets the gradient."""
        (x,), axes = value.inputs, value.settings

        def largest(terms: Tensor) -> Tensor:
            found = Value("reduce", "max", (terms,), value.shape, value.dtype, axes)
            self._reduce(found, "largest")
            return reshape(found, [1 if k in axes else n for k, n in enumerate(x.shape)])

        sizes = [n if k in axes else 1 for k, n in enumerate(x.shape)]
        ranks = np.arange(math.prod(sizes), 0, -1, dtype=np.float64).reshape(sizes)
        is_largest = apply("where", apply("equal", x, x), apply("equal", x, largest(x)), True)
        first = largest(expand(apply("where", is_largest, ranks, 0), x.shape))
        chosen = apply("where", apply("equal", ranks, first), x, 0)
        self._codes[value] = self._visited(reduce("sum", chosen, axes))


def _transposed(right: Tensor, columns: int) -> Tensor:
    """As (columns, depth). Where that undoes its moves, no update of the weights repeats them."""
    shape, source = (columns, right.size // columns), right
    while isinstance(source, Value) and source.inputs and source.kind in ("reshape", "transpose"):
        (inner,) = source.inputs
        if source.settings == (1, 0) and inner.shape == shape:
            return inner
        if source.kind == "transpose" or inner.dtype != right.dtype:
            break
        source = inner
    return transpose(reshape(source, shape[::-1]), [1, 0])
