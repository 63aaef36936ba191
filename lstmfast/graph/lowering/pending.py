"""Values that no job has stored yet. Waiting lets what reads them share a job with them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...checks import Array
from ..values import Rows, Shape, Tensor
from .views import Buffer, View, order_by

# A view, or a tuple of a function's name and the trees of its operands.
Tree: TypeAlias = tuple[Any, ...]

SLOT_SHIFT = 32


class Vectors(enum.IntEnum):
    """What a product's vectors run along. It is the columns, unless those are too few."""

    COLUMNS = 0
    ROWS = 1
    DEPTH = 2


@dataclasses.dataclass(eq=False, slots=True)
class Multiplication:
    """A product. Until it is stored, `result` stands for its dense (rows…, groups, columns)."""

    left: View | Expression
    # A view, or what is known. `depth_order` has been applied to the left side only.
    right: View | Tensor
    depth_order: list[int]
    result: Buffer
    vectors: Vectors = Vectors.COLUMNS
    # "int16" or "int8", if it is taken in integers.
    precision: str | None = None


class Expression(NamedTuple):
    """Maps over views that all have its shape. One of them may be the result of `product`."""

    tree: Tree
    shape: Shape
    rows: Rows
    product: Multiplication | None = None
    # The nodes of the tree.
    size: int = 1


class Joined(NamedTuple):
    """Parts, and the region of the whole that each one fills."""

    parts: list[tuple[Place, tuple[range, ...]]]
    shape: Shape
    rows: Rows


class Addresses(NamedTuple):
    """Each element's slot and offset. Moves of small values act on these, and so cost nothing."""

    array: Array
    shape: Shape
    rows: Rows


Place: TypeAlias = View | Expression | Joined | Addresses


def rows_of(place: Place) -> Rows:
    return place.buffer.rows if isinstance(place, View) else place.rows


def leaves_of(tree: Tree) -> list[View]:
    """In the order of first use, and each once."""
    if isinstance(tree, View):
        return [tree]
    return list(dict.fromkeys([leaf for operand in tree[1:] for leaf in leaves_of(operand)]))


def with_leaves(tree: Tree, change: Callable[[View], Tree]) -> Tree:
    if isinstance(tree, View):
        return change(tree)
    return tree[0], *[with_leaves(operand, change) for operand in tree[1:]]


def addresses_of(view: View) -> Array:
    array = np.array((view.buffer.slot << SLOT_SHIFT) + view.offset)
    for size, stride in zip(view.shape, view.strides, strict=True):
        array = array[..., None] if size == 1 else array[..., None] + np.arange(size) * stride
    return array


def memory_order(place: Place) -> list[int]:
    """The order of axes in which this is cheapest to store."""
    if isinstance(place, View):
        return place.order()
    if isinstance(place, Joined):
        return memory_order(max(place.parts, key=lambda part: _weight(part[0]))[0])
    if isinstance(place, Addresses):
        return order_by(_usual_distance(place.array, axis) for axis in range(len(place.shape)))
    if place.product is not None and place.product.vectors == Vectors.ROWS:
        result = next(x for x in leaves_of(place.tree) if x.buffer is place.product.result)
        width = place.product.right.shape[0] * place.product.right.shape[-1]
        return sorted(result.order(), key=lambda axis: result.strides[axis] >= width)
    # A product's result is the latest buffer, and inputs are the earliest.
    return max(leaves_of(place.tree), key=lambda leaf: (_weight(leaf), leaf.buffer.slot)).order()


def _weight(place: Place) -> int:
    """How many different elements it reads."""
    strides = place.strides if isinstance(place, View) else place.shape
    count = 1
    for size, stride in zip(place.shape, strides, strict=True):
        count *= size if stride else 1
    return 0 if rows_of(place) == Rows.SHARED else count


def _usual_distance(addresses: Array, axis: int) -> int:
    """Along the line through the middle, where padding is least likely."""
    if addresses.shape[axis] == 1:
        return 0
    middle: list[int | slice] = [size // 2 for size in addresses.shape]
    middle[axis] = slice(None)
    line = addresses[tuple(middle)].tolist()
    return int(sorted([abs(b - a) for a, b in itertools.pairwise(line)])[len(line) // 2 - 1])
