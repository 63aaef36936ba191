"""From an expression to the instructions and the loops of a map."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._jobs import BlockJob, CopyJob, Map
from ..values import Shape
from .pending import Expression, Tree, leaves_of
from .schedule import Schedule
from .views import Axis, View, merged

# A few temporaries of this many elements fit the first level of cache together.
TILE_ELEMENTS = 1024
# A tall tile uses all of each cache line that it transposes, and keeps a dot's taps in cache.
TALL_TILE_WIDTH = 64
MAX_READY_VECTORS = 512
CYCLES_PER_BLOCK, MAX_BLOCKS = 200_000, 32
# Cycles for a vector. The other functions take about one.
CYCLES = {"divide": 4, "sqrt": 5, "tanh": 10, "sigmoid": 10, "exp": 10, "expm1": 20, "log": 15}
CYCLES |= {"log1p": 20, "erf": 25, "power": 30, "sin": 200, "cos": 200, "atan": 200}
CYCLES |= {"softplus": 25}


def store_map(schedule: Schedule, expression: Expression, target: View) -> None:
    """A job for an expression without a product."""
    views = [target, *leaves_of(expression.tree)]
    order = target.order()
    ordered = [view.transposed(order) for view in views]
    axes = merged(ordered[0].shape, [view.strides for view in ordered])
    size = math.prod(target.shape)
    cycles = cycles_of(expression.tree) * size / schedule.target.lanes
    description = f"map {functions_of(expression.tree) or 'copy'} {list(target.shape)}"
    is_run = [strides for _, strides in axes] in ([], [(1, 1)])
    if isinstance(expression.tree, View) and is_run and size <= TILE_ELEMENTS:
        to, source = [(view.buffer.slot, view.offset * schedule.itemsize) for view in views]
        copy = CopyJob(target.buffer.rows, to, source, size * schedule.itemsize)
        schedule.add(copy, description, [view.buffer for view in views])
        return
    shape: Shape = ()
    if len(axes) <= 1 and size <= TILE_ELEMENTS:
        # Blocks of sequences or steps, whose count is free.
        block_rows, length = 8 * TILE_ELEMENTS // size, 0
        along: Axis = (1, (0,) * len(views))
        job_axes: list[Shape] = []
    else:
        sizes = [min(extent, 256) for extent, _ in axes]
        length, strides = axes.pop(position := sizes.index(max(sizes)))
        blocks = min(int(cycles // CYCLES_PER_BLOCK) + 1, MAX_BLOCKS)
        block_rows = min(-(-length // (16 * blocks)) * 16, length)
        shape, along = (-(-length // block_rows),), (1, strides)
        job_axes = [tuple([stride * block_rows for stride in strides])]
    axes.insert(position if shape else 0, along)
    program = build_map(
        schedule, expression.tree, views, job_axes, axes, position if shape else 0,
        block_rows if shape else 0,
    )  # fmt: skip
    job = BlockJob(
        schedule.target, target.buffer.rows, shape, block_rows, length, None, None, program, (0, 0),
        cycles,
    )  # fmt: skip
    schedule.add(job, description, [view.buffer for view in views])


def cycles_of(tree: Tree) -> int:
    if isinstance(tree, View):
        return 2
    return CYCLES.get(tree[0], 1) + sum(map(cycles_of, tree[1:]))


def functions_of(tree: Tree) -> str:
    """Their names, in the order in which they run."""
    return ", ".join([term[0] for term in _terms(tree)])


def _terms(tree: Tree) -> list[Tree]:
    """Each function's tree once, after those of its operands."""
    if isinstance(tree, View):
        return []
    return list(dict.fromkeys([*[term for part in tree[1:] for term in _terms(part)], tree]))


def build_map(
    schedule: Schedule,
    tree: Tree,
    views: Sequence[View],
    job_strides: Sequence[Shape],
    axes: list[Axis],
    block_axis: int,
    block_rows: int,
) -> Map:
    """`views` are the target and then the tree's leaves, which give their buffers and offsets.

    Their strides are in `job_strides`, for the job's axes, and in `axes`, for the map's own. The
    size of `block_axis` is for one of a block's rows. With no `block_rows`, that axis is free.
    """
    lanes, itemsize = schedule.target.lanes, schedule.itemsize
    axes = [*axes, *[(1, (1,) * len(views))] * (2 - len(axes))]
    sizes = [size for size, _ in axes]
    sizes[block_axis] *= block_rows or TILE_ELEMENTS
    if block_rows:
        rows, width = _plane_axes(axes, sizes, lanes)
    else:
        rows, width = 0, 1 + _widest_axis(axes[1:], sizes[1:], lanes)
    if sizes[width] == 1:
        axes[width] = (axes[width][0], (1,) * len(views))
    order = [*[axis for axis in range(len(axes)) if axis not in (rows, width)], rows, width]

    strides = [*job_strides, *[axes[axis][1] for axis in order]]
    operands, is_direct = [], []
    for view, own in zip(views, zip(*strides, strict=True), strict=True):
        buffer, scale = view.buffer, itemsize
        # A constant that is the same along a row is read as a ready vector.
        is_ready = own[-1] == 0 and buffer.array is not None and buffer.size <= MAX_READY_VECTORS
        if is_ready and buffer.size > 1:
            buffer, scale = schedule.as_vectors(buffer), itemsize * lanes
        operands.append([buffer.slot, view.offset * scale, *[stride * scale for stride in own]])
        is_direct.append(own[-1] == 1 or is_ready)
    instructions, temporaries = _instructions(tree, views, is_direct)
    is_transposed = any(abs(stride) > 1 for stride in axes[width][1]) and sizes[rows] > 1
    is_tall = is_transposed or (sizes[rows] > 1 and any(own[0] == "dot" for own in instructions))
    tile_width = min(sizes[width], TALL_TILE_WIDTH if is_tall else TILE_ELEMENTS)
    tile_rows = min(TILE_ELEMENTS // schedule.target.padded(tile_width), sizes[rows])
    if is_tall and tile_rows < sizes[rows]:
        tile_rows -= tile_rows % lanes
    shape = [axes[axis][0] for axis in order]
    return Map(
        schedule.target, shape, order.index(block_axis), operands, instructions, temporaries,
        (tile_rows, tile_width),
    )  # fmt: skip


def _widest_axis(axes: list[Axis], sizes: list[int], lanes: int) -> int:
    """The one that vectors run along best."""

    def cost(axis: int) -> tuple[bool, float, int]:
        moves = sum([1 if stride == 1 else 4 if stride else 1.5 for stride in axes[axis][1]])
        waste = -(-sizes[axis] // lanes) * lanes / sizes[axis]
        return sizes[axis] == 1, round(moves * max(waste, 1.25), 2), sizes[axis]

    return min(range(len(axes)), key=cost)


def _plane_axes(axes: list[Axis], sizes: list[int], lanes: int) -> tuple[int, int]:
    """The axes of a plane's rows and of its columns."""
    width = _widest_axis(axes, sizes, lanes)

    def merit(axis: int) -> tuple[bool, int, int]:
        pairs = zip(axes[axis][1], axes[width][1], strict=True)
        transposes = any(own == 1 and abs(across) > 1 for own, across in pairs)
        return transposes and sizes[axis] >= lanes // 2, min(sizes[axis], 16), axis

    return max([axis for axis in range(len(axes)) if axis != width], key=merit), width


def _instructions(
    tree: Tree, views: Sequence[View], is_direct: list[bool]
) -> tuple[list[tuple[str | int, ...]], int]:
    """Functions read and write the direct views in place, and the others through a copy."""
    if isinstance(tree, View):
        return [("copy", 0, 1)], 0
    terms = _terms(tree)
    last_use = {operand: term for term in terms for operand in term[1:]}
    planes: dict[Tree, int] = {view: index for index, view in enumerate(views) if index}
    instructions: list[tuple[str | int, ...]] = []
    free: list[int] = []
    count = len(views)

    def temporary() -> int:
        nonlocal count
        if free:
            return free.pop()
        count += 1
        return count - 1

    for term in terms:
        for operand in term[1:]:
            if (source := planes[operand]) < len(views) and not is_direct[source]:
                planes[operand] = temporary()
                instructions.append(("copy", planes[operand], source))
        sources = [planes[operand] for operand in term[1:]]
        done = {planes[operand] for operand in term[1:] if last_use[operand] is term}
        free += [plane for plane in done if plane >= len(views)]
        planes[term] = 0 if term is terms[-1] and is_direct[0] else temporary()
        instructions.append((term[0], planes[term], *sources))
    if not is_direct[0]:
        instructions.append(("copy", 0, planes[tree]))
    return instructions, count - len(views)
