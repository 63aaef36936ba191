"""A product's job: blocks of rows, with the maps before and after it that it can take along."""

from __future__ import annotations

import math

import numpy as np

from ..._jobs import BlockJob, Map, Product
from ...checks import Array
from ..reference import evaluate
from ..values import Rows, Shape, Tensor, key_of
from .maps import build_map, cycles_of, functions_of
from .pending import Expression, Multiplication, Tree, addresses_of, leaves_of, with_leaves
from .schedule import Schedule, Target
from .views import Buffer, View, common_shape, dense_strides, merged

# The parts of a job's scratch, as in jobs/maps.pxi.
LEFT_ROWS, PRODUCT_ROWS = Buffer(-1, 0, Rows.SHARED), Buffer(-2, 0, Rows.SHARED)
# A block's rows stay in the first level of cache, unless it takes more to pay for reading weights.
BLOCK_BYTES, CACHED_WEIGHT_BYTES, AMORTISING_ROWS = 24 << 10, 32 << 10, 192
# Whole tiles and whole vectors, on every instruction set.
ROW_MULTIPLE = 48
# A line of fewer rows is gathered with its neighbours, to give the tiles more.
MIN_DIRECT_ROWS = 24


def store_product(schedule: Schedule, expression: Expression, target: View) -> bool:
    """False, having done nothing, if the maps cannot follow the product's rows."""
    product = expression.product
    assert product is not None
    groups, *depth_axes, columns = product.right.shape
    depth, row_axes = math.prod(depth_axes), len(product.left.shape) - 1 - len(depth_axes)
    left_tree = product.left if isinstance(product.left, View) else product.left.tree
    left_rows = merged(
        product.left.shape[:row_axes], [leaf.strides[:row_axes] for leaf in leaves_of(left_tree)]
    )

    # One shape on whose axes the left side's rows, the target and the maps' operands all lie.
    leaves = leaves_of(expression.tree)
    result = next(leaf for leaf in leaves if leaf.buffer is product.result)
    order = result.order()
    ordered = [view.transposed(order) for view in (target, *leaves)]
    walked = merged(ordered[0].shape, [view.strides for view in ordered])
    shape = common_shape(
        tuple([size for size, _ in walked]), (*[size for size, _ in left_rows], groups * columns)
    )
    if shape is None:
        return False
    count = math.prod(product.left.shape[:row_axes])
    rows = next(shape[:n] for n in range(len(shape) + 1) if math.prod(shape[:n]) == count)
    if not rows:
        rows, shape = (1,), (1, *shape)
    left_shape = (*rows, *product.left.shape[row_axes:])
    left_tree = with_leaves(left_tree, lambda leaf: _split(leaf, left_shape))
    tree = with_leaves(expression.tree, lambda leaf: _split(leaf.transposed(order), shape))
    target = _split(ordered[0], shape)
    tree, bias = _without_bias(tree, _split(result.transposed(order), shape), len(rows))
    Blocks(schedule, product, rows, groups, depth, columns).add_job(left_tree, bias, tree, target)
    return True


def _split(view: View, shape: Shape) -> View:
    split = view.reshaped(shape)
    assert split is not None
    return split


def _without_bias(tree: Tree, result: View, row_axes: int) -> tuple[Tree, View | None]:
    """A constant that is added to each row is what the tiles' sums can start from."""

    def readers(tree: Tree) -> set[Tree]:
        if isinstance(tree, View):
            return set()
        return {tree} if result in tree[1:] else set().union(*map(readers, tree[1:]))

    def replaced(tree: Tree, term: Tree) -> Tree:
        if tree == term:
            return result
        return tree if isinstance(tree, View) else (tree[0], *[replaced(x, term) for x in tree[1:]])

    if len(found := readers(tree)) == 1 and (term := found.pop())[0] == "add":
        bias = term[1] if term[2] == result else term[2]
        is_constant = isinstance(bias, View) and bias.buffer.array is not None
        if is_constant and not any(bias.strides[:row_axes]):
            return replaced(tree, term), bias
    return tree, None


def packed(target: Target, weights: Array) -> Array:
    """(groups, depth, columns) as the backend reads it: strip after strip, or row-major."""
    groups, depth, columns = weights.shape
    width, lanes = target.padded(columns), target.lanes
    rows = target.zeros((groups, depth, width))
    rows[..., :columns] = weights
    if not target.is_packed:
        return rows
    # An odd count of vectors between neighbours spreads them over the cache's sets.
    strips = target.zeros((groups, width // lanes, depth | 1, lanes))
    strips[:, :, :depth] = rows.reshape(groups, depth, -1, lanes).swapaxes(1, 2)
    return strips


class Blocks:
    """One product's rows, cut into blocks along one of their axes."""

    def __init__(
        self,
        schedule: Schedule,
        product: Multiplication,
        rows: Shape,
        groups: int,
        depth: int,
        columns: int,
    ) -> None:
        self.schedule, self.target, self.product, self.rows = (
            schedule,
            schedule.target,
            product,
            rows,
        )
        self.groups, self.depth, self.columns = groups, depth, columns
        # The elements of a row in the scratch, with room for the last group's padding.
        padded = self.target.padded
        self.pitch = padded((groups - 1) * columns + padded(columns))
        self.buffers: list[Buffer] = []

    def add_job(self, left: Tree, bias: View | None, tree: Tree, target: View) -> None:
        itemsize, count = self.schedule.itemsize, math.prod(self.rows)
        self._cut(left, tree, target)
        before, after, left_pitch = None, None, 0
        if (source := self._left_in_place(left)) is None:
            before, source, left_pitch = self._gather(left)
        if (out := self._target_in_place(tree, target)) is None:
            after, out = self._finish(tree, target)
        operands = [source, self._right(), self._bias(bias), out]
        strips = self.target.padded(self.columns) // self.target.lanes
        product = Product(
            self.target.backend, operands, self.inner, self.groups, self.depth, strips
        )
        vectors = self.groups * (strips + (self.depth / self.target.lanes if before else 0))
        cycles = count * (self.groups * strips * self.depth / 2 + vectors * cycles_of(tree))
        length = self.rows[self.axis]
        shape = () if self.is_free else (*self.rows[: self.axis], -(-length // self.block))
        scratch = (
            left_pitch * self.inner * itemsize,
            bool(after) * self.pitch * self.inner * itemsize,
        )
        job = BlockJob(
            self.target, target.buffer.rows, shape, self.block, length, before, product, after,
            scratch, cycles,
        )  # fmt: skip
        groups = f"{self.groups} groups of " if self.groups > 1 else ""
        parts = [
            before and f"map {functions_of(left) or 'copy'}",
            f"product {groups}{count} × {self.depth} × {self.columns}{' + bias' if bias else ''}",
            after and f"map {functions_of(tree) or 'copy'}",
        ]
        self.schedule.add(job, " → ".join(filter(None, parts)), self.buffers)

    def _cut(self, left: Tree, tree: Tree, target: View) -> None:
        """Blocks have `block` indices of `axis`, and so `inner` times as many rows."""
        itemsize, rows = self.schedule.itemsize, self.rows
        wanted = BLOCK_BYTES // ((self.pitch + self.groups * self.depth) * itemsize)
        if self.depth * self.pitch * itemsize > CACHED_WEIGHT_BYTES:
            wanted = AMORTISING_ROWS
        wanted = max(wanted - wanted % ROW_MULTIPLE, ROW_MULTIPLE)
        self.axis = len(rows) - 1
        if rows[-1] < MIN_DIRECT_ROWS or not isinstance(left, View) or not self._has_depth(left):
            while self.axis and math.prod(rows[self.axis :]) * 2 <= wanted:
                self.axis -= 1
        self.inner = math.prod(rows[self.axis + 1 :])
        self.block = wanted // self.inner
        if rows[self.axis] < 1.5 * self.block:
            self.block = rows[self.axis]

        def is_one_line(views: list[View]) -> bool:
            return len(merged(views[0].shape, [view.strides for view in views])) <= 1

        # Where a stream has one row, the streams of a call are the rows.
        self.is_free = (
            rows == (1,)
            and not isinstance(self.product.right, View)
            and is_one_line([target, *leaves_of(tree)])
            and is_one_line(leaves_of(left))
        )
        if self.is_free:
            self.block = wanted

    def _has_depth(self, left: View) -> bool:
        """Whether one stride walks the axes of depth."""
        first = len(self.rows) + 1
        return len(merged(left.shape[first:], [left.strides[first:]])) <= 1

    def _job_strides(self, view: View) -> list[int]:
        if self.is_free:
            return []
        return [*view.strides[: self.axis], view.strides[self.axis] * self.block]

    def _operand(self, view: View, *own_strides: int) -> list[int]:
        self.buffers.append(view.buffer)
        strides = [view.offset, *self._job_strides(view), *own_strides]
        return [view.buffer.slot, *[stride * self.schedule.itemsize for stride in strides]]

    def _unchanging(self, buffer: Buffer, *own_strides: int) -> list[int]:
        """An operand that is the same for all blocks."""
        return self._operand(View(buffer, 0, self.rows, (0,) * len(self.rows)), *own_strides)

    def _row_stride(self, view: View, otherwise: int) -> int | None:
        """The one stride between a block's rows, if there is one."""
        block = slice(self.axis, len(self.rows))
        axes = merged(view.shape[block], [view.strides[block]])
        return None if len(axes) > 1 else axes[0][1][0] if axes else otherwise

    def _left_in_place(self, left: Tree) -> list[int] | None:
        if not isinstance(left, View) or not self._has_depth(left):
            return None
        row_stride = self._row_stride(left, self.depth)
        pairs = zip(left.shape, left.strides, strict=True)
        depth_stride = [1, *[stride for n, stride in list(pairs)[len(self.rows) + 1 :] if n > 1]][
            -1
        ]
        if row_stride is None or not (
            self.target.is_packed or (depth_stride == 1 and row_stride >= self.depth)
        ):
            return None
        return self._operand(left, left.strides[len(self.rows)], row_stride, depth_stride)

    def _gather(self, left: Tree) -> tuple[Map, list[int], int]:
        """The map that puts a block's left side in the scratch, its operand, and a row's size."""
        leaves, width = leaves_of(left), self.groups * self.depth
        shape, row_axes = leaves[0].shape, len(self.rows)
        # Where neighbouring rows are adjacent and the depth is not, copies run along the rows.
        runs = merged(shape[row_axes:], [leaves[0].strides[row_axes:]])
        run = runs[-1][0] if runs and runs[-1][1] == (1,) else 1
        by_columns = leaves[0].strides[row_axes - 1] == 1 and run < min(self.rows[-1], 8)
        row_stride, depth_stride = (1, self.block * self.inner) if by_columns else (width, 1)
        strides = [stride * row_stride for stride in dense_strides(self.rows)]
        strides += [stride * depth_stride for stride in dense_strides(shape[row_axes:])]
        program = self._map(left, [View(LEFT_ROWS, 0, shape, tuple(strides)), *leaves])
        operand = self._unchanging(LEFT_ROWS, self.depth * depth_stride, row_stride, depth_stride)
        return program, operand, width

    def _target_in_place(self, tree: Tree, target: View) -> list[int] | None:
        if not isinstance(tree, View) or self.columns % self.target.lanes:
            return None
        columns = merged(target.shape[len(self.rows) :], [target.strides[len(self.rows) :]])
        row_stride = self._row_stride(target, self.pitch)
        if row_stride is None or [strides for _, strides in columns] != [(1,)]:
            return None
        return self._operand(target, self.columns, row_stride, 0)

    def _finish(self, tree: Tree, target: View) -> tuple[Map, list[int]]:
        """The map from a block's result in the scratch to the target, and the result's operand."""
        strides = [stride * self.pitch for stride in dense_strides(self.rows)]
        strides += dense_strides(target.shape[len(self.rows) :])
        result = View(PRODUCT_ROWS, 0, target.shape, tuple(strides))
        tree = with_leaves(tree, lambda x: result if x.buffer is self.product.result else x)
        program = self._map(tree, [target, *leaves_of(tree)])
        return program, self._unchanging(PRODUCT_ROWS, self.columns, self.pitch, 0)

    def _map(self, tree: Tree, views: list[View]) -> Map:
        self.buffers += [view.buffer for view in views]
        first = self.axis + 1
        axes = merged(views[0].shape[first:], [view.strides[first:] for view in views])
        along = tuple([view.strides[self.axis] for view in views])
        # The block's axis takes in the next one, if their strides allow.
        if self.is_free or not axes or along != tuple([axes[0][0] * step for step in axes[0][1]]):
            axes.insert(0, (1, along))
        job_strides = list(zip(*map(self._job_strides, views), strict=True))
        block = 0 if self.is_free else self.block
        return build_map(self.schedule, tree, views, job_strides, axes, 0, block)

    def _right(self) -> list[int]:
        right, lanes = self.product.right, self.target.lanes
        if isinstance(right, View):
            return self._unchanging(
                right.buffer, right.strides[0], lanes, self.target.padded(self.columns)
            )
        weights = self._weights(right)
        group_stride, width = weights[0].size, weights.shape[-1]
        strides = (weights[0, 0].size, lanes) if self.target.is_packed else (lanes, width)
        return self._unchanging(self.schedule.hold(weights), group_stride, *strides)

    def _weights(self, right: Tensor) -> Array:
        order = [0, *[1 + axis for axis in self.product.depth_order], -1]

        def pack() -> Array:
            matrices = evaluate(right).transpose(order).reshape(self.groups, self.depth, -1)
            return packed(self.target, matrices)

        return self.target.prepared((key_of(right), *order), pack)

    def _bias(self, bias: View | None) -> list[int]:
        if bias is None:
            return self._unchanging(LEFT_ROWS, 0, 0, 0)
        first = len(self.rows)
        row = View(Buffer(0, 0, Rows.SHARED), bias.offset, bias.shape[first:], bias.strides[first:])
        rows = self.target.zeros((self.groups, self.target.padded(self.columns)))
        numbers = np.take(bias.buffer.array, addresses_of(row))
        rows[:, : self.columns] = numbers.reshape(self.groups, self.columns)
        return self._unchanging(self.schedule.hold(rows), rows.shape[1], 0, 0)
