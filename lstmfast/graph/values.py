"""The graph itself: values, each the result of one primitive on earlier ones."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..checks import Array
from .axes import Rows as Rows

Shape: TypeAlias = tuple[int, ...]
Made = TypeVar("Made")
# The reductions that gather terms by their indices, and not along axes.
SCATTERS = ("scatter", "scatter_last")


class Value:
    """A node of the graph, and the array that it stands for.

    `primitive` is "input", "weight", "map", "move", "product", "reduce" or "recur", and `kind`
    says which of that primitive's forms this is. `dtype` is what the value means. While a plan
    runs, integers and booleans are held as floats.
    """

    __slots__ = ("_key", "dtype", "inputs", "kind", "primitive", "rows", "settings", "shape")

    def __init__(
        self,
        primitive: str,
        kind: str,
        inputs: tuple[Tensor, ...],
        shape: Shape,
        dtype: np.dtype[Any],
        settings: tuple[Any, ...] = (),
        rows: Rows = Rows.SHARED,
    ) -> None:
        self.primitive, self.kind, self.inputs, self.settings = primitive, kind, inputs, settings
        self.shape, self.dtype = shape, dtype
        for given in inputs:
            if isinstance(given, Value) and given.rows != rows:
                # Only a kernel, whose dtype is that of objects, may read along two time axes.
                if min(given.rows, rows) >= Rows.STEP and dtype.kind != "O":
                    raise ValueError(
                        "values on different time axes cannot be combined, as their steps may "
                        "differ in number. Give both the same strides and padding"
                    )
                rows = max(given.rows, rows)
        self.rows: Rows = rows
        self._key: Hashable = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.kind}: {self.dtype} {self.shape}>"


# Whatever has only arrays for inputs is computed at once, and is an array too.
Tensor: TypeAlias = "Value | Array"


@dataclasses.dataclass
class Allowance:
    """What a graph from a file may still make: nodes, and elements of constants and of data."""

    nodes: int
    known: int
    data: int


# None for a graph that the program itself builds.
allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextlib.contextmanager
def spending(own: Allowance) -> Iterator[None]:
    token = allowance.set(own)
    try:
        yield
    finally:
        allowance.reset(token)


def spend(elements: int, is_known: bool, nodes: int = 1) -> None:
    """Call this before the work, so that a small file cannot ask for a huge amount of it."""
    if (left := allowance.get()) is None:
        return
    left.nodes -= nodes
    if is_known:
        left.known -= elements
    else:
        left.data -= elements
    if left.nodes < 0:
        raise ValueError("it unrolls to too many nodes for a file and inputs of this size")
    if left.known < 0 or left.data < 0:
        raise ValueError(
            f"{elements} more elements would be too large for a file and inputs of this size"
        )


def placeholder(name: str, shape: Shape, dtype: Any, rows: Rows = Rows.SEQUENCE) -> Value:
    """A value that each call supplies."""
    return Value("input", name, (), tuple(shape), np.dtype(dtype), (), rows)


def weight(name: str, array: Array) -> Value:
    """A parameter. What is made from it is computed once, for all the plans that use it."""
    return Value("weight", name, (), array.shape, array.dtype, (array,))


def is_known(tensor: Tensor) -> bool:
    """Whether `evaluate` can give it, as it depends on no input."""
    return not isinstance(tensor, Value) or tensor.rows == Rows.SHARED


def in_order(
    outputs: Iterable[Tensor], into_known: bool = True, given: Iterable[Value] = ()
) -> list[Value]:
    """All that `outputs` need besides `given`, each after its inputs."""
    order: list[Value] = []
    seen = set(given)
    # A graph may be too deep to recurse.
    pending = [(tensor, False) for tensor in outputs][::-1]
    while pending:
        value, is_ready = pending.pop()
        if not isinstance(value, Value):
            continue
        if is_ready:
            order.append(value)
        elif value not in seen and (into_known or value.rows != Rows.SHARED):
            seen.add(value)
            pending.append((value, True))
            pending += [(given, False) for given in value.inputs[::-1]]
    return order


class Memo:
    """Keeps what a node makes of its weights from one trace to the next, with its `key_of`."""

    _last: tuple[Sequence[Any], Any, Any] | None = None

    def made(self, sources: Sequence[Any], make: Callable[[], Made], settings: Any = None) -> Made:
        """What `make` gave the last time, if that was from the very same tensors."""
        last = self._last
        if last is None or last[1] != settings or not all(map(operator.is_, last[0], sources)):
            last = self._last = sources, settings, make()
        result: Made = last[2]
        return result


def key_of(tensor: Tensor) -> Hashable:
    """The same for known tensors that are made in the same way from the same weights."""
    if not isinstance(tensor, Value):
        core = without_repeats(tensor)
        return core.dtype.str, tensor.shape, core.shape, _digest(core.tobytes())
    if tensor._key is None:
        is_next = all(x._key is not None for x in tensor.inputs if isinstance(x, Value))
        for value in [tensor] if is_next else in_order([tensor]):
            if value.primitive == "weight":
                value._key = value.kind
            elif value._key is None:
                recipe = value.kind, value.shape, value.dtype.num, value.settings
                value._key = _digest(repr((recipe, *map(key_of, value.inputs))).encode())
    return tensor._key


def without_repeats(array: Array) -> Array:
    """What it was broadcast from."""
    return array[(*[slice(None if stride else 1) for stride in array.strides], ...)]


def _digest(data: bytes) -> bytes:
    # It loads OpenSSL, which takes 4 MB that a model of plain layers can do without.
    import hashlib

    return hashlib.blake2b(data, digest_size=16).digest()
