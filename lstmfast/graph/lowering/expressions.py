"""Building expressions: the maps that will share one job."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from ..values import Rows
from .pending import Expression, Place, Tree
from .schedule import Schedule
from .storing import in_memory, without_product
from .views import View

# These keep a map within the operands that include/maps.h has room for.
MAX_EXPRESSION, TERMS_IN_A_DOT = 64, 10


def applied(
    schedule: Schedule, function: str, operands: Sequence[View | Expression], rows: Rows
) -> Expression:
    """The operands have one shape. Those that do not fit are stored first."""
    trees, product, size = [], None, 1
    for operand in operands:
        if isinstance(operand, Expression):
            if size + operand.size > MAX_EXPRESSION or operand.rows != rows:
                operand = in_memory(schedule, operand)
            elif product not in (None, operand.product):
                operand = without_product(schedule, operand)
        if isinstance(operand, Expression):
            product = product or operand.product
        trees.append(operand.tree if isinstance(operand, Expression) else operand)
        size += operand.size if isinstance(operand, Expression) else 1
    return Expression(_fused((function, *trees)), operands[0].shape, rows, product, size)


def _fused(tree: Tree) -> Tree:
    """Each function is a pass over a tile, so two that one function can do become that."""
    match tree:
        case ("add", ("multiply", a, b), other) | ("add", other, ("multiply", a, b)):
            return "multiply_add", a, b, other
        case ("add", other, ("dot", *pairs)) if len(pairs) % 2 == 0:
            return "dot", *pairs, other
        case ("add", ("dot", *pairs), other) if len(pairs) % 2 == 0:
            return "dot", *pairs, other
        case "minimum", ("maximum", x, low), high if _is_number(low) and _is_number(high):
            return "clamp", x, low, high
    return tree


def _is_number(tree: Tree) -> bool:
    """Whether it is one constant, and not NaN."""
    if not isinstance(tree, View) or tree.buffer.array is None or tree.buffer.size != 1:
        return False
    return not math.isnan(tree.buffer.array.item())


def is_brief(place: Place) -> bool:
    """Whether several branches of one map can take it in, and still have room."""
    return not isinstance(place, Expression) or place.size <= MAX_EXPRESSION // 5


def terms_of(view: View, axes: int) -> list[View]:
    """A view of the first `axes` for each index of the others."""
    steps = zip(view.shape[axes:], view.strides[axes:], strict=True)
    offsets = itertools.product(*[[k * stride for k in range(size)] for size, stride in steps])
    shape, strides = view.shape[:axes], view.strides[:axes]
    return [View(view.buffer, view.offset + sum(own), shape, strides) for own in offsets]


def accumulated(
    schedule: Schedule, function: str, terms: Sequence[View | Expression], rows: Rows
) -> Place:
    return functools.reduce(lambda a, b: applied(schedule, function, [a, b], rows), terms)


def dot(schedule: Schedule, left: View, right: View, axes: int, rows: Rows) -> Place:
    """The sum of their products over all but the first `axes`."""
    operands = [*itertools.chain(*zip(terms_of(left, axes), terms_of(right, axes), strict=True))]
    if len(operands) == 2:
        return applied(schedule, "multiply", operands, rows)
    sums = [
        applied(schedule, "dot", operands[start : start + 2 * TERMS_IN_A_DOT], rows)
        for start in range(0, len(operands), 2 * TERMS_IN_A_DOT)
    ]
    return accumulated(schedule, "add", sums, rows)
