"""A product's job: blocks of rows, with the maps before and after it that it can take along."""

from __future__ import annotations

import math

import numpy as np

from ..._jobs import BlockJob, Map, Product
from ...cells.levels import words_in
from ...checks import Array
from ..reference import evaluate
from ..values import Rows, Shape, key_of
from .maps import build_map, cycles_of, functions_of
from .packing import input_scales, packed
from .pending import Expression, Multiplication, Tree, Vectors, addresses_of, leaves_of, with_leaves
from .schedule import Schedule, Streams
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
    groups, *depth, columns = product.right.shape
    row_axes = len(product.left.shape) - 1 - len(depth)
    left = product.left if isinstance(product.left, View) else product.left.tree
    left_rows = merged(
        product.left.shape[:row_axes], [x.strides[:row_axes] for x in leaves_of(left)]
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
    left = with_leaves(left, lambda leaf: _split(leaf, left_shape))
    tree = with_leaves(expression.tree, lambda leaf: _split(leaf.transposed(order), shape))
    bias = None
    if product.vectors != Vectors.ROWS:
        tree, bias = _without_bias(tree, _split(result.transposed(order), shape), len(rows))
    Blocks(schedule, product, rows).add_job(left, bias, tree, _split(ordered[0], shape))
    return True


def _is_one_line(*groups: list[View]) -> bool:
    return all(len(merged(own[0].shape, [x.strides for x in own])) <= 1 for own in groups)


def _split(view: View, shape: Shape) -> View:
    split = view.reshaped(shape)
    assert split is not None
    return split


def _without_bias(tree: Tree, result: View, row_axes: int) -> tuple[Tree, View | None]:
    """A constant that is added to each row is what the tiles' sums can start from."""

    def readers(tree: Tree) -> set[Tree]:
        if isinstance(tree, View):
            return set()
        return ({tree} if result in tree[1:] else set()).union(*map(readers, tree[1:]))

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


class Blocks:
    """One product's rows, cut into blocks along one of their axes.

    A block has `block` indices of `axis`, and `inner` rows for each of those.
    """

    def __init__(self, schedule: Schedule, product: Multiplication, rows: Shape) -> None:
        self.schedule, self.target, self.product = schedule, schedule.target, product
        self.rows, self.vectors = rows, product.vectors
        self.across = self.vectors == Vectors.ROWS
        shape: Shape = product.right.shape
        self.groups, self.depth, self.columns = shape[0], math.prod(shape[1:-1]), shape[-1]
        # The elements of a row in the scratch, with room for the last group's padding.
        padded = self.target.padded
        self.pitch = padded((self.groups - 1) * self.columns + padded(self.columns))
        self.buffers: list[Buffer] = []
        self.scratch_bytes = {LEFT_ROWS: 0, PRODUCT_ROWS: 0}

    def add_job(self, left: Tree, bias: View | None, tree: Tree, target: View) -> None:
        """`left` gives the left side, and `tree` makes `target` from the result."""
        self._cut(left, tree, target)
        before = after = None
        if (source := self._left_in_place(left)) is None:
            before, source = self._gather(left)
        if (out := self._target_in_place(tree, target)) is None:
            after, out = self._finish(tree, target)
        (right, *scales), strips = self._right(), -(-self.columns // self.target.lanes)
        sides, precision = [source, right], self.product.precision
        level_bytes = np.dtype(precision).itemsize if precision else 0
        product = Product(
            self.target.backend,
            [*(sides[::-1] if self.across else sides), self._bias(bias), out, *scales],
            self.inner, self.groups, self.depth, self.columns if self.vectors else strips,
            self.vectors, level_bytes, words_in(self.depth, precision) if precision else 0,
        )  # fmt: skip
        count, length = math.prod(self.rows), 0 if self.is_free else self.rows[self.axis]
        gathering = self.depth / self.target.lanes * cycles_of(left) if before else 0
        cycles = count * self.groups * (strips * (self.depth / 2 + cycles_of(tree)) + gathering)
        shape = self.rows if self.is_free else (*self.rows[: self.axis], -(-length // self.block))
        job = BlockJob(
            self.target, target.buffer.rows, shape, self.block, length, before, product, after,
            list(self.scratch_bytes.values()), cycles,
        )  # fmt: skip
        groups = f"{self.groups} groups of " if self.groups > 1 else ""
        form = " + bias" * bool(bias) + f" along {self.vectors.name.lower()}" * bool(self.vectors)
        form += f" in {precision}" * bool(precision)
        parts = [
            f"map {functions_of(left) or 'copy'}" if before else "",
            f"product {groups}{count} × {self.depth} × {self.columns}{form}",
            f"map {functions_of(tree) or 'copy'}" if after else "",
        ]
        self.schedule.add(job, " → ".join(filter(None, parts)), self.buffers)

    def _cut(self, left: Tree, tree: Tree, target: View) -> None:
        itemsize, rows = self.schedule.itemsize, self.rows
        wanted = BLOCK_BYTES // ((self.pitch + self.groups * self.depth) * itemsize)
        if self.depth * self.pitch * itemsize > CACHED_WEIGHT_BYTES and not self.across:
            wanted = AMORTISING_ROWS
        wanted = max(wanted - wanted % ROW_MULTIPLE, ROW_MULTIPLE)
        self.axis = len(rows) - 1
        if rows[-1] < MIN_DIRECT_ROWS or not self._may_stay(left):
            while self.axis and math.prod(rows[self.axis :]) * 2 <= wanted:
                self.axis -= 1
        self.inner = math.prod(rows[self.axis + 1 :])
        self.block = wanted // self.inner
        if rows[self.axis] < 1.5 * self.block:
            self.block = rows[self.axis]

        # Where a stream has few rows, the streams of a call are the rows of a block.
        if self.schedule.streams == Streams.AS_ROWS:
            has_few = math.prod(rows) < ROW_MULTIPLE and not self.across
        else:
            has_few = rows == (1,) and _is_one_line([target, *leaves_of(tree)], leaves_of(left))
        self.is_free = has_few and not isinstance(self.product.right, View)
        if self.is_free:
            self.axis, self.inner, self.block = len(rows) - 1, 1, wanted

    def _may_stay(self, left: Tree) -> bool:
        """Whether the left side is in memory, with one stride that walks its depth."""
        first = len(self.rows) + 1
        if self.across or not isinstance(left, View):
            return False
        return len(merged(left.shape[first:], [left.strides[first:]])) <= 1

    def _job_strides(self, view: View) -> list[int]:
        if self.is_free:
            return [*view.strides[: len(self.rows)]]
        return [*view.strides[: self.axis], view.strides[self.axis] * self.block]

    def _operand(self, view: View, *own_strides: int) -> list[int]:
        """As `Product` takes it."""
        self.buffers.append(view.buffer)
        return self.schedule.operand(view, [*self._job_strides(view), *own_strides])

    def _unchanging(self, buffer: Buffer, *own_strides: int) -> list[int]:
        """An operand that is the same for all blocks."""
        return self._operand(View(buffer, 0, self.rows, (0,) * len(self.rows)), *own_strides)

    def _row_stride(self, view: View, otherwise: int) -> int | None:
        """The one stride between a block's rows, if there is one."""
        if self.is_free:
            return otherwise
        block = slice(self.axis, len(self.rows))
        axes = merged(view.shape[block], [view.strides[block]])
        return None if len(axes) > 1 else axes[0][1][0] if axes else otherwise

    def _strips_in_place(self, left: View) -> list[int] | None:
        """Along the rows, the left side is the kernel's right: strips of one vector of rows."""
        first, lanes = len(self.rows), self.target.lanes
        depth = merged(left.shape[first + 1 :], [left.strides[first + 1 :]])
        rows = merged(left.shape[self.axis : first], [left.strides[self.axis : first]])
        if not self.target.is_packed or len(depth) != 1 or not rows or rows[-1][1] != (1,):
            return None
        if len(rows) == 1 and not rows[0][0] % lanes and not self.block * self.inner % lanes:
            strip_stride = lanes
        elif len(rows) == 2 and rows[1][0] == lanes and not self.inner % lanes:
            (strip_stride,) = rows[0][1]
        else:
            return None
        return self._operand(left, left.strides[first], strip_stride, *depth[0][1])

    def _left_in_place(self, left: Tree) -> list[int] | None:
        if self.across and isinstance(left, View):
            return self._strips_in_place(left)
        if not isinstance(left, View) or not self._may_stay(left):
            return None
        first = len(self.rows)
        row_stride = self._row_stride(left, self.depth)
        _, (depth_stride,) = [
            (1, (1,)),
            *merged(left.shape[first + 1 :], [left.strides[first + 1 :]]),
        ][-1]
        if row_stride is None:
            return None
        is_dense = (
            self.vectors == Vectors.DEPTH or self.product.precision or not self.target.is_packed
        )
        if is_dense and depth_stride != 1:
            return None
        # BLAS takes only rows that are apart.
        if not self.target.is_packed and row_stride < self.depth:
            return None
        return self._operand(left, left.strides[first], row_stride, depth_stride)

    def _target_in_place(self, tree: Tree, target: View) -> list[int] | None:
        is_padded = self.vectors == Vectors.COLUMNS and self.columns % self.target.lanes
        if self.across or is_padded or not isinstance(tree, View):
            return None
        columns = merged(target.shape[len(self.rows) :], [target.strides[len(self.rows) :]])
        row_stride = self._row_stride(target, self.pitch)
        if row_stride is None or [strides for _, strides in columns] not in ([], [(1,)]):
            return None
        return self._operand(target, self.columns, row_stride, 0)

    def _in_scratch(
        self, part: Buffer, shape: Shape, width: int, by_columns: bool
    ) -> tuple[View, int, int]:
        """A block of rows of `width`, and the strides between its rows and between its columns."""
        height = self.block * self.inner
        if by_columns:
            height = self.target.padded(height)
        row_stride, column_stride = (1, height) if by_columns else (width, 1)
        self.scratch_bytes[part] = -(-height * width // self.block) * self.schedule.itemsize
        strides = [stride * row_stride for stride in dense_strides(self.rows)]
        strides += [stride * column_stride for stride in dense_strides(shape[len(self.rows) :])]
        return View(part, 0, shape, tuple(strides)), row_stride, column_stride

    def _gather(self, left: Tree) -> tuple[Map, list[int]]:
        """The map that puts a block's left side in the scratch, and the operand that reads it."""
        leaves, first = leaves_of(left), len(self.rows)
        main = max(leaves, key=lambda leaf: leaf.buffer.rows)
        # Where neighbouring rows are adjacent and the depth is not, copies run along the rows.
        runs = merged(main.shape[first:], [main.strides[first:]])
        run = runs[-1][0] if runs and runs[-1][1] == (1,) else 1
        by_columns = main.strides[first - 1] == 1 and run < min(self.rows[-1], 8)
        if self.vectors or self.product.precision or self.is_free:
            by_columns = self.across
        view, row_stride, depth_stride = self._in_scratch(
            LEFT_ROWS, main.shape, self.groups * self.depth, by_columns
        )
        row_stride *= self.target.lanes if self.across else 1
        operand = self._unchanging(LEFT_ROWS, self.depth * depth_stride, row_stride, depth_stride)
        return self._map(left, [view, *leaves]), operand

    def _finish(self, tree: Tree, target: View) -> tuple[Map, list[int]]:
        """The map from a block's result in the scratch to the target, and the result's operand."""
        result, row_stride, column_stride = self._in_scratch(
            PRODUCT_ROWS, target.shape, self.pitch, self.across
        )
        tree = with_leaves(tree, lambda x: result if x.buffer is self.product.result else x)
        stride = column_stride if self.across else row_stride
        operand = self._unchanging(PRODUCT_ROWS, self.columns * column_stride, stride, 0)
        return self._map(tree, [target, *leaves_of(tree)]), operand

    def _map(self, tree: Tree, views: list[View]) -> Map:
        self.buffers += [view.buffer for view in views]
        axis = self.axis
        # With two indices, the block's axis takes in those after it whose strides allow that.
        shape = (2, *views[0].shape[axis + 1 :])
        (size, strides), *axes = merged(shape, [view.strides[axis:] for view in views])
        if self.is_free:
            axes = merged(shape[1:], [view.strides[axis + 1 :] for view in views])
            size, strides = 2, tuple([view.strides[axis] for view in views])
        job_strides = list(zip(*map(self._job_strides, views), strict=True))
        block = 0 if self.is_free else self.block
        return build_map(
            self.schedule, tree, views, job_strides, [(size // 2, strides), *axes], 0, block
        )

    def _right(self) -> list[list[int]]:
        """Its operand, and in integers that of its column scales too."""
        right, precision, lanes = self.product.right, self.product.precision, self.target.lanes
        width = self.target.padded(self.columns)
        if isinstance(right, View):
            return [self._unchanging(right.buffer, right.strides[0], lanes, width)]
        order = [0, *[1 + axis for axis in self.product.depth_order], -1]

        def matrices() -> Array:
            return evaluate(right).transpose(order).reshape(self.groups, self.depth, -1)

        target, key = self.target, (key_of(right), *order)
        weights = target.prepared(
            (key, bool(self.vectors), precision),
            lambda: packed(target, matrices(), self.vectors, precision),
        )
        strides = (weights[0, 0].size, lanes) if target.is_packed or precision else (lanes, width)
        strides = (self.depth, 1) if self.vectors else strides
        operands = [self._unchanging(self.schedule.hold(weights), weights[0].size, *strides)]
        if precision:
            scales = target.prepared((key, "scales"), lambda: input_scales(target, matrices()))
            operands.append(self._unchanging(self.schedule.hold(scales), scales[0].size, 0, 0))
        return operands

    def _bias(self, bias: View | None) -> list[int]:
        if bias is None or bias.buffer.array is None:
            return self._unchanging(LEFT_ROWS, 0, 0, 0)
        first = len(self.rows)
        row = View(Buffer(0, 0, Rows.SHARED), bias.offset, bias.shape[first:], bias.strides[first:])
        rows = self.target.zeros((self.groups, self.target.padded(self.columns)))
        numbers = np.take(bias.buffer.array, addresses_of(row))
        rows[:, : self.columns] = numbers.reshape(self.groups, self.columns)
        return self._unchanging(self.schedule.hold(rows), rows.shape[1], 0, 0)
