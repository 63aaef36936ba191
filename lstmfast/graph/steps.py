"""The forms of the primitives that know a call's steps and lengths. Each is one compiled kernel.

A value's shape is that of one step. No kernel reads padding, and each writes zeros there. Other
maps and moves do read it: they must give zero for zero, and not pass on a caller's own padding.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program import Program
from .._recurrence import LoopJob
from .._steps import (
    AttendJob,
    CurveJob,
    DropJob,
    KernelJob,
    LookUpJob,
    MarkJob,
    MoveJob,
    PoolJob,
    SoftmaxJob,
)
from ..cells.activations import Curve
from .moves import concat, reshape, sliced
from .primitives import BOOL
from .values import Rows, Shape, Tensor, Value
from .weights import Matrices, Packing, Row, Table, Vector

TOKENS = np.dtype(np.intp)
# Of a tape and of a gradient of weights, which are Python objects that a job makes.
OBJECT = np.dtype(object)
# Each row of a step takes a job of its own.
MAX_STEP_ROWS = 256
NO_FLAGS = "resets and truncate count the input's steps, so they must be None where those change"


class Flow(enum.Enum):
    """Which steps a result at one step depends on."""

    SAME_STEP = enum.auto()
    FORWARD = enum.auto()
    REVERSE = enum.auto()
    BOTH = enum.auto()
    ALL_STEPS = enum.auto()


# By whether each of a cell's directions runs in reverse.
FLOWS = {
    (): Flow.ALL_STEPS,
    (False,): Flow.FORWARD,
    (True,): Flow.REVERSE,
    (False, True): Flow.BOTH,
}


class Kernel(NamedTuple):
    job: type[KernelJob]
    settings: tuple[Any, ...]
    flow: Flow = Flow.SAME_STEP
    weights: Packing | None = None
    # The operands that backward reads again, and whether it needs a tape from forward.
    rereads: tuple[int, ...] = ()
    has_tape: bool = False
    # The results, and the operands' gradients, that the job can leave out.
    optional: tuple[int, ...] = ()
    # Each state's operand and result, by which it goes on from one window of time to the next.
    carries: tuple[tuple[int, int], ...] = ()
    # Whether it pools, and can go on from its results on the window before.
    merges_windows: bool = False
    # The rows that the time loop makes of one step.
    pixels: int = 1
    # What a compiled map hides from an exporter: an activation's curve, or if a softmax is a log.
    formula: Any = None


# The shape, dtype and free axes of a result, or None for one that is absent.
Outline = tuple[Shape, np.dtype[Any], Rows] | None


class Node(Value):
    """A kernel on `operands`, of which any may be None. Other values read its `results`.

    With `forward`, it is that node's backward: it takes `seeds`, the gradients of that one's
    results, and gives the gradients of its operands, and `weights_gradient`.
    """

    __slots__ = ("forward", "kernel", "operands", "results", "seeds", "tape", "weights_gradient")

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        operands: Sequence[Value | None],
        outlines: Sequence[Outline],
        rows: Rows,
        forward: Node | None = None,
        seeds: Sequence[Value | None] = (),
    ) -> None:
        tape = forward.tape if forward else None
        inputs = tuple([x for x in (*operands, *seeds, tape) if x is not None])
        primitive, kind = name.split(" ", 1)
        super().__init__(primitive, kind, inputs, (), OBJECT)
        self.kernel, self.operands, self.rows = kernel, operands, rows
        self.forward, self.seeds = forward, seeds
        self.results = [outline and self._result(*outline) for outline in outlines]
        self.tape: Value | None = tape or (
            self._result((), OBJECT, rows) if kernel.has_tape else None
        )
        self.weights_gradient = self._result((), OBJECT, rows) if forward else None

    def _result(self, shape: Shape, dtype: np.dtype[Any], rows: Rows) -> Value:
        result = Value("result", self.kind, (self,), shape, dtype)
        result.rows = rows
        return result

    @property
    def output(self) -> Value:
        assert self.results[0] is not None
        return self.results[0]


def like(x: Value, rows: Rows | None = None) -> Outline:
    return x.shape, x.dtype, rows or x.rows


def computed(tensor: Tensor) -> Value:
    """What depends on an input is never folded to an array."""
    assert isinstance(tensor, Value)
    return tensor


def held_as(x: Value, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """In a plan of this dtype, a step's token id stays an integer, and all else is a float."""
    return TOKENS if x.rows >= Rows.STEP and x.dtype == TOKENS else dtype


def recur(
    name: str,
    x: Value,
    program: Program,
    weights: Matrices,
    reverse: tuple[bool, ...],
    states: Sequence[Value],
    shape: Shape,
    *,
    mask: Value | None = None,
    flags: Value | None = None,
    dropout: tuple[float, int] = (0.0, 0),
) -> Node:
    """A cell along time. Its results are the output, of this shape, and then the final states.

    With a `mask`, `x` is compacted, and so is the output. `dropout` is a rate and its salt.
    """
    if flags and flags.rows != x.rows:
        raise ValueError(NO_FLAGS)
    kernel = Kernel(
        LoopJob, (program, reverse, *dropout), FLOWS[reverse], weights, has_tape=True,
        optional=(0,), carries=tuple((3 + k, 1 + k) for k in range(len(states))),
        pixels=weights.grid.pixels if weights.grid else 1,
    )  # fmt: skip
    outlines = [(shape, states[0].dtype, x.rows), *map(like, states)]
    return Node(f"recur {name}", kernel, [x, mask, flags, *states], outlines, x.rows)


def each_step(name: str, x: Value, program: Program, weights: Matrices, shape: Shape) -> Value:
    """A product that the time loop runs, as a program without a state."""
    kernel = Kernel(
        LoopJob, (program, (False,), 0.0, 0), weights=weights, has_tape=True, optional=(0,),
        pixels=weights.grid.pixels if weights.grid else 1,
    )  # fmt: skip
    return Node(name, kernel, [x], [(shape, x.dtype, x.rows)], x.rows).output


def each_row(x: Value, of_vector: Callable[[Value], Value]) -> Value:
    """A kernel that takes vectors, on the last axis of a step that may have more."""
    if x.ndim == 1:
        return of_vector(x)
    if (count := x.size // x.shape[-1]) > MAX_STEP_ROWS:
        raise ValueError(
            f"a step must have at most {MAX_STEP_ROWS} rows for a product on its last axis, got "
            f"shape {x.shape}: Conv2D with kernel_size=1 takes any frame"
        )
    rows = reshape(x, (count, -1))
    vectors = [reshape(sliced(rows, {0: slice(k, k + 1)}), (-1,)) for k in range(count)]
    return computed(
        reshape(concat([of_vector(computed(v)) for v in vectors], 0), (*x.shape[:-1], -1))
    )


def activation(x: Value, curve: Curve) -> Value:
    kernel = Kernel(CurveJob, tuple(curve), has_tape=True, formula=curve)
    return Node("map activation", kernel, [x], [like(x)], x.rows).output


def softmax(x: Value, is_log: bool) -> Value:
    kernel = Kernel(SoftmaxJob, (is_log,), has_tape=True, formula=is_log)
    return Node("map softmax", kernel, [x], [like(x)], x.rows).output


def drop(x: Value, rate: float, variational: bool, salt: int) -> Value:
    kernel = Kernel(DropJob, (rate, variational, salt))
    return Node("map dropout", kernel, [x], [like(x)], x.rows).output


def differs(x: Value, number: float) -> Value:
    """The mask of the steps in which anything is not this number."""
    kernel = Kernel(MarkJob, (number, x.dtype == TOKENS))
    return Node("reduce differs", kernel, [x], [((), BOOL, x.rows)], x.rows).output


def look_up(tokens: Value, table: Table, dtype: np.dtype[Any], sparse: bool) -> Value:
    settings = table.shape[0], sparse, tokens.rows < Rows.STEP
    kernel = Kernel(LookUpJob, settings, weights=table, rereads=(0,))
    outline = table.shape[1:], dtype, tokens.rows
    return Node("move look-up", kernel, [tokens], [outline], tokens.rows).output


def parameter(row: Row, dtype: np.dtype[Any]) -> Value:
    """A copy for each sequence, since a plan holds no weights. Their gradients are summed."""
    kernel = Kernel(LookUpJob, (1, False, False), weights=row)
    outline = row.shape, dtype, Rows.SEQUENCE
    return Node("move parameter", kernel, [None], [outline], Rows.SEQUENCE).output


def as_numbers(tokens: Value, count: int, dtype: np.dtype[Any]) -> Value:
    """Ids below `count` as floats, which is how the time loop takes them."""
    kernel = Kernel(LookUpJob, (count, False, tokens.rows < Rows.STEP))
    return Node("map cast", kernel, [tokens], [((1,), dtype, tokens.rows)], tokens.rows).output


def _move(
    kind: str,
    flow: Flow,
    x: Value,
    mask: Value | None = None,
    initial: Sequence[Value] = (),
    reverse: tuple[bool, ...] = (),
) -> Value:
    merges = kind == "last" and mask is None
    kernel = Kernel(MoveJob, (kind, reverse), flow, rereads=(1,), merges_windows=merges)
    outline = like(x, Rows.SEQUENCE if kind in ("first", "last") else None)
    return Node(f"move {kind}", kernel, [x, mask, *initial], [outline], x.rows).output


def clear(x: Value, mask: Value | None = None) -> Value:
    """With zeros in the padding and in the masked steps."""
    return _move("clear", Flow.SAME_STEP, x, mask)


def is_raw(x: Value) -> bool:
    """Whether it is a caller's own array, which alone can have more than zeros in its padding."""
    source = x
    while source.primitive == "move" and isinstance(source.inputs[0], Value):
        source = source.inputs[0]
    return source.primitive == "input" and x.rows >= Rows.STEP


def unpadded(x: Value) -> Value:
    return clear(x) if is_raw(x) else x


def flip(x: Value) -> Value:
    return _move("flip", Flow.ALL_STEPS, x)


def end(which: str, x: Value, mask: Value | None) -> Value:
    """The "first" or the "last" live step, or zeros where there is none."""
    return _move(which, Flow.ALL_STEPS, x, mask)


def first_of_chunk(x: Value) -> Value:
    """In a stream, a value that is the same at every step, as one of the whole sequence."""
    return _move("first", Flow.SAME_STEP, x)


def compact(x: Value, mask: Value | None, reverse: tuple[bool, ...] = ()) -> Value:
    """The live steps moved to the front, for a cell of these directions or for a pooling."""
    return x if mask is None else _move("compact", FLOWS[reverse], x, mask)


def spread(x: Value, mask: Value, reverse: tuple[bool, ...], initial: Sequence[Value]) -> Value:
    """Undoes `compact`. With each direction's `initial` h, a masked step repeats the one before."""
    return _move("spread", FLOWS[reverse], x, mask, initial, reverse if initial else ())


def pool(kind: str, x: Value, mask: Value | None) -> Value:
    """The "sum", the "mean" or the "max" over the live steps, or zeros where there is none."""
    kernel = Kernel(
        PoolJob, (kind,), Flow.ALL_STEPS, rereads=(1,), has_tape=kind == "max",
        optional=(1,), merges_windows=mask is None and kind != "sum",
    )  # fmt: skip
    # Between windows, a mean keeps its sums, some of them in doubles.
    sums = ((4 * x.size,), x.dtype, Rows.SEQUENCE) if kind == "mean" else None
    outlines = [like(x, Rows.SEQUENCE), sums]
    return Node(f"reduce {kind}", kernel, [compact(x, mask), mask], outlines, x.rows).output


def attend(
    keys: Value,
    visible: Value | None,
    vector: Vector | None,
    *,
    values: Value | None = None,
    queries: Value | None = None,
    start: Value | None = None,
) -> Node:
    """For each query, `start` plus the values, weighted by the softmax of the keys' scores.

    `vector` makes the scores additive. Without queries, it is the query, and the keys the values.
    """
    rows = queries.rows if queries else Rows.SEQUENCE
    kernel = Kernel(AttendJob, (), Flow.ALL_STEPS, vector, rereads=(0, 1, 2, 3), has_tape=True)
    operands = [keys, values, visible, queries, start]
    return Node("product attention", kernel, operands, [like(values or keys, rows)], rows)
