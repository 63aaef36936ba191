"""Symbols stand for a model's arrays while it is written, and remember the calls that made them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import _runtime
from .._program import MAX_WIDTH
from ..checks import FLOAT32, Array, as_numbers, check_count
from ..graph.models import Runnable
from ..graph.moves import check_axis
from ..graph.scopes import Mode, Scope
from ..graph.states import StateLayout
from ..graph.steps import TOKENS
from ..graph.values import Rows, Shape, Value, placeholder
from .indexing import operations_for
from .nodes import Carried, Operand, add_operation
from .operations import NEED_TIME

_serials = itertools.count()


class Call(NamedTuple):
    """As a `Node`, with symbols for operands. Serial numbers give the order of writing."""

    serial: int
    operation: str
    operands: tuple[Symbol | Array | None, ...]
    settings: dict[str, Any]
    layer: Runnable | None = None


class Timing(NamedTuple):
    """What is known of a time axis before the model is whole."""

    # The serial numbers of the inputs whose steps it follows.
    clocks: frozenset[int] = frozenset()
    # Their count of steps, if they declare one.
    steps: int | None = None
    # As in `Place`.
    direction: str | None = None


class Symbol:
    """An array of a model that is being written. Layers, arithmetic and `lf.ops` make new ones.

    `shape` is as in Keras, with None for the batch and for a free time axis. A symbol without time
    is the same at every step of one that has it. A comparison gives 0 or 1.

    >>> from lstmfast import Input
    >>> x = Input((None, 8))
    >>> (2 * x[..., :3] + 1).shape, x[:, -1].shape
    ((None, None, 3), (None, 8))
    """

    # NumPy then leaves `array * symbol` to this class.
    __array_ufunc__ = None

    def __init__(
        self, call: Call, result: int, example: Carried, timing: Timing, has_batch: bool
    ) -> None:
        if example.value.size > MAX_WIDTH:
            raise ValueError(
                f"a step must have at most {MAX_WIDTH} numbers, got shape {example.value.shape}"
            )
        self._call, self._result, self._timing = call, result, timing
        self._step: Shape = example.value.shape
        self._rows, self._tables = example.value.rows, example.tables
        self._has_batch, self._has_time = has_batch, self._rows >= Rows.STEP
        self._is_tokens = example.value.dtype == TOKENS
        # How many axes are in front of those of a step.
        self._leading = has_batch + self._has_time

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (*(None, self._steps)[: self._leading], *self._step)

    @property
    def _steps(self) -> int | None:
        steps = self._timing.steps if self._timing.clocks else 1
        return self._rows.count(steps) if steps and self._has_time else None

    @property
    def ndim(self) -> int:
        return self._leading + len(self._step)

    @property
    def T(self) -> Symbol:
        """A parameter with its axes reversed."""
        if self._has_batch:
            raise ValueError(f"the batch must stay the first axis of {self}: use ops.transpose")
        return operate("transpose", self, axes=[*range(self.ndim)][::-1])

    def __getitem__(self, key: Any) -> Symbol:
        y = self
        for name, settings in operations_for(key, self._step, self._leading, self._steps):
            y = operate(name, y, **settings)
        return y

    def __add__(self, other: Any) -> Symbol:
        return elementwise("add", self, other)

    def __radd__(self, other: Any) -> Symbol:
        return elementwise("add", other, self)

    def __sub__(self, other: Any) -> Symbol:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: Any) -> Symbol:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Any) -> Symbol:
        return elementwise("multiply", self, other)

    def __rmul__(self, other: Any) -> Symbol:
        return elementwise("multiply", other, self)

    def __truediv__(self, other: Any) -> Symbol:
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: Any) -> Symbol:
        return elementwise("divide", other, self)

    def __pow__(self, other: Any) -> Symbol:
        return elementwise("power", self, other)

    def __rpow__(self, other: Any) -> Symbol:
        return elementwise("power", other, self)

    def __matmul__(self, other: Any) -> Symbol:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Symbol:
        return matmul(other, self)

    def __neg__(self) -> Symbol:
        return self * -1

    def __abs__(self) -> Symbol:
        return elementwise("abs", self)

    def __lt__(self, other: Any) -> Symbol:
        return elementwise("less", self, other)

    def __le__(self, other: Any) -> Symbol:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Any) -> Symbol:
        return elementwise("less", other, self)

    def __ge__(self, other: Any) -> Symbol:
        return elementwise("less_equal", other, self)

    def __eq__(self, other: Any) -> Symbol:  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Any) -> Symbol:  # type: ignore[override]
        return elementwise("subtract", 1, self == other)

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self} has no numbers yet, so it is neither true nor false: use ops.where"
        )

    def __iter__(self) -> Iterator[Symbol]:
        raise TypeError(
            f"{self} is one symbol, and cannot be unpacked. A layer also gives its state with "
            "return_state=True, and ops.split gives parts"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} has no numbers yet: use lf.ops, and layers that take one input")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}{', tokens' * self._is_tokens})"

    def _example(self, dtype: np.dtype[Any]) -> Carried:
        """A stand-in, on which a call finds the shape of its result, or its error."""
        value = placeholder("x", self._step, TOKENS if self._is_tokens else dtype, self._rows)
        return Carried(value, None, self._tables)


def check_name(name: object) -> str | None:
    if name is None or (isinstance(name, str) and re.fullmatch(r"[^@\s]+", name)):
        return name
    raise ValueError(f'name must be a string without spaces or "@", got {name!r:.60}')


def check_symbol(name: str, x: object) -> Symbol:
    if not isinstance(x, Symbol):
        raise TypeError(f"{name} must be a symbol, made from an lf.Input, got {type(x).__name__}")
    return x


def new_call(
    operation: str,
    operands: Sequence[Symbol | Array | None],
    settings: dict[str, Any],
    layer: Runnable | None = None,
) -> Call:
    return Call(next(_serials), operation, tuple(operands), settings, layer)


def as_operand(x: Any) -> Symbol | Array:
    """A constant is copied, as the model must not change with the caller's array."""
    if isinstance(x, Symbol):
        return x
    constant = np.array(as_numbers("an operand that is no symbol", x), np.float64, order="C")
    constant.setflags(write=False)
    return constant


def examples_of(operands: Sequence[Symbol | Array | None], dtype: np.dtype[Any]) -> list[Operand]:
    return [x._example(dtype) if isinstance(x, Symbol) else x for x in operands]


def operate(operation: str, /, *given: Any, **settings: Any) -> Symbol:
    """One of operations.py, with settings for the axes of a step."""
    operands = [*map(as_operand, given)]
    symbols = [x for x in operands if isinstance(x, Symbol)]
    if not symbols:
        raise TypeError(f"{operation} takes symbols, made from an lf.Input: use NumPy for arrays")
    for x in operands[NEED_TIME.get(operation, slice(0))]:
        if not (isinstance(x, Symbol) and x._has_time):
            raise ValueError(f"{operation} needs a time axis, got shape {x.shape}")
    mode = Mode(FLOAT32, _runtime.current_isa(), ())
    scope = Scope(mode, {}, StateLayout(operation, FLOAT32), {})
    try:
        if len({x._steps for x in symbols[operation == "attention" :]} - {None}) > 1:
            raise ValueError("they have different counts of steps")
        y = add_operation(scope, operation, examples_of(operands, FLOAT32), settings)
    except ValueError as error:
        shapes = " and ".join(str(x.shape) for x in operands)
        raise ValueError(f"{operation} cannot take shapes {shapes:.300}: {error}") from None
    # Attention's result has the steps of its queries.
    timing = timing_of(y.value, symbols[:1] if operation == "attention" else symbols)
    timing = timing._replace(direction=_direction_after(operation, settings, symbols))
    has_batch = any(x._has_batch for x in symbols)
    return Symbol(new_call(operation, operands, settings), 0, y, timing, has_batch)


def timing_of(y: Value, sources: Sequence[Symbol]) -> Timing:
    if y.rows.root < Rows.STEP:
        return Timing()
    clocks = frozenset().union(*[x._timing.clocks for x in sources])
    steps = next((x._timing.steps for x in sources if x._timing.steps), None)
    return Timing(clocks, steps)


def _direction_after(
    operation: str, settings: dict[str, Any], sources: Sequence[Symbol]
) -> str | None:
    directions = {x._timing.direction for x in sources if x._has_time} - {None}
    if len(directions) != 1:
        return "mixed" if directions else None
    direction = directions.pop()
    if operation == "flip":
        return {"forward": "reverse", "reverse": "forward"}.get(str(direction), "mixed")
    moves_features = operation in ("slice", "take", "concatenate", "matmul", "reduce", "transpose")
    return "mixed" if direction == "both" and moves_features else direction


def elementwise(operation: str, /, *given: Any, **settings: Any) -> Symbol:
    return operate(operation, *aligned(given), **settings)


def aligned(given: Sequence[Any]) -> list[Symbol | Array]:
    """Without the axes of size 1 that stand in the place of another operand's batch or time."""
    operands = [*map(as_operand, given)]
    batched = [x for x in operands if isinstance(x, Symbol) and x._has_batch]
    if not batched:
        return operands
    widest = max(batched, key=lambda x: (x._has_time, x.ndim))
    for index, x in enumerate(operands):
        step = x._step if isinstance(x, Symbol) else x.shape
        extra = len(step) - len(widest._step)
        if extra <= 0:
            continue
        free = widest._leading - (x._leading if isinstance(x, Symbol) else 0)
        if extra > free or set(step[:extra]) != {1}:
            raise ValueError(
                f"shapes {x.shape} and {widest.shape} do not go together: only the axes after the "
                "batch and time can be broadcast"
            )
        is_symbol = isinstance(x, Symbol)
        operands[index] = (
            operate("reshape", x, shape=step[extra:]) if is_symbol else x[(0,) * extra]
        )
    return operands


def matmul(left: Any, right: Any) -> Symbol:
    """As in NumPy, on the axes after the batch and time. A parameter on the right is packed once.

    Products between the steps of two sequences are `attention`.
    """
    left, right = as_operand(left), as_operand(right)
    if isinstance(right, Symbol) and right._has_batch and len(right._step) < 2:
        raise ValueError(
            f"cannot multiply {left.shape} by {right.shape} along the batch or time: use "
            "ops.attention, or ops.sum(a * b, axis)"
        )
    return operate("matmul", left, right)


def repeat(x: Symbol, like: Symbol) -> Symbol:
    """A symbol without time, at each step of `like`."""
    if check_symbol("x", x)._has_time:
        raise ValueError(f"x must have no time axis, got shape {x.shape}")
    return operate("repeat", x, like)


def step_axis(x: Symbol, axis: int, more: int = 0) -> int:
    """An axis of the whole shape, or of one with `more` axes, as one of a step."""
    own = check_axis(check_count("axis", axis, -(2**31)), x.ndim + more) - x._leading
    if own < 0:
        which = "the batch" if own == -x._leading else "time"
        raise ValueError(f"axis {axis} of {x.shape} is {which}, and must be one after that")
    return own
