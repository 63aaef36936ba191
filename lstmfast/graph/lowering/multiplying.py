"""Choosing the form of a product, before any job is made for it."""

from __future__ import annotations

import math

from ..moves import move_axis, reshape, transpose
from ..primitives import product
from ..values import Tensor
from .pending import Expression, Multiplication, Vectors, leaves_of, memory_order, with_leaves
from .schedule import Schedule, Streams, Target
from .storing import store
from .views import Buffer, View, merged

# Two products become one if that leaves at most this share of their multiply-adds.
COMBINED_SHARE = 0.7


def with_depth_in_order(left: View | Expression, axes: int) -> tuple[View | Expression, list[int]]:
    """In the order of memory, the last `axes` may be one run. Also returns that order."""
    first = len(left.shape) - axes
    depth_order = [axis - first for axis in memory_order(left) if axis >= first]
    order = [*range(first), *[first + axis for axis in depth_order]]
    if isinstance(left, View):
        return left.transposed(order), depth_order
    tree = with_leaves(left.tree, lambda leaf: leaf.transposed(order))
    return left._replace(tree=tree, shape=leaves_of(tree)[0].shape), depth_order


def row_major(schedule: Schedule, right: View) -> View:
    """A copy of a right side that comes with the call, with its rows padded to whole vectors."""
    shape = (*right.shape[:-1], schedule.target.padded(right.shape[-1]))
    target = schedule.allocate(shape, right.buffer.rows)._replace(shape=right.shape)
    store(schedule, right, target)
    return target


def combined(
    target: Target, left: Expression, weights: Tensor, result: Buffer
) -> Multiplication | None:
    """(x · A) · B as x · (A · B), if `left` is such a product and that is less work."""
    first = left.product
    if first is None or not isinstance(left.tree, View) or isinstance(first.right, View):
        return None
    groups, *depth, middle = first.right.shape
    own_groups, *own_depth, columns = weights.shape
    terms = math.prod(depth)
    apart = terms * target.padded(middle) + middle * target.padded(columns)
    if (own_groups, math.prod(own_depth)) != (1, groups * middle):
        return None
    if terms * target.padded(columns) > COMBINED_SHARE * apart:
        return None
    view, order = with_depth_in_order(left.tree, len(own_depth))
    assert isinstance(view, View)
    if [strides for _, strides in merged(view.shape, [view.strides])] != [(1,)]:
        return None

    second = transpose(weights, [0, *[1 + axis for axis in order], -1])
    both = product(
        move_axis(reshape(first.right, (groups, terms, middle)), 0, 1),
        reshape(second, (groups, middle, columns)),
    )
    # The groups become the first axis of depth.
    row_axes = len(first.left.shape) - 1 - len(depth)
    shape = (*first.left.shape[:row_axes], 1, *first.left.shape[row_axes:])

    def widened(leaf: View) -> View:
        return leaf._replace(
            shape=shape, strides=(*leaf.strides[:row_axes], 0, *leaf.strides[row_axes:])
        )

    x = first.left
    x = (
        widened(x)
        if isinstance(x, View)
        else x._replace(tree=with_leaves(x.tree, widened), shape=shape)
    )
    right = reshape(move_axis(both, 1, 0), (1, groups, *depth, columns))
    return Multiplication(x, right, [0, *[1 + axis for axis in first.depth_order]], result)


def fullest_vectors(schedule: Schedule, product: Multiplication) -> Vectors:
    """The form with the fewest instructions. Its axis must be contiguous in the left side."""
    target, (*groups_and_depth, columns) = schedule.target, product.right.shape
    if isinstance(product.right, View) or product.precision:
        return Vectors.COLUMNS
    if schedule.streams == Streams.IN_LANES:
        return Vectors.ROWS
    if columns >= 2 * target.lanes:
        return Vectors.COLUMNS
    left, first = product.left, len(product.left.shape) - len(groups_and_depth)
    main = max(
        leaves_of(left if isinstance(left, View) else left.tree), key=lambda x: x.buffer.rows
    )

    def run(axes: slice) -> int:
        runs = merged(left.shape[axes], [main.strides[axes]])
        return runs[-1][0] if runs and runs[-1][1] == (1,) else 0

    # For one row. Gathering it costs about as much as two more columns.
    rows, depth = math.prod(left.shape[:first]), math.prod(groups_and_depth[1:])
    costs = {Vectors.COLUMNS: depth * (target.padded(columns) + 2) / target.lanes}
    if run(slice(first)) >= target.lanes:
        costs[Vectors.ROWS] = depth * (columns + 2) * target.padded(rows) / rows / target.lanes
    if run(slice(first + 1, None)) >= target.lanes:
        costs[Vectors.DEPTH] = (columns + 1) * target.padded(depth) / target.lanes + 10 * columns
    return min(costs, key=costs.__getitem__)
