"""One call in a branching model, and how it adds its values to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..graph import steps
from ..graph.models import Runnable
from ..graph.moves import reshape
from ..graph.primitives import apply
from ..graph.resampling import on_one_axis
from ..graph.scopes import Mask, Scope
from ..graph.states import Declaration, StateArray
from ..graph.steps import computed
from ..graph.values import Rows, Tensor, Value
from ..graph.weights import Table
from .operations import operate

# The operation that calls a layer. Its operands are the input, and then any levels of a state.
LAYER = "layer"
# Arithmetic takes token ids as floats, and a float32 holds every integer below this.
MAX_EXACT_ID = 1 << 24
# The flag that follows a state that is given.
STARTED = StateArray(1, (1,), "started")


class Node(NamedTuple):
    """An operand is a constant, or counts the graph's inputs and then each node's results.

    A layer's one setting is its "name". Its results are its output and each level of its state.
    """

    operation: str
    operands: tuple[int | Array | None, ...]
    settings: dict[str, Any]


class Carried(NamedTuple):
    """A value, with what the layers of a chain would know of those before them."""

    value: Value
    mask: Mask | None = None
    # Those of the embeddings that it comes from.
    tables: tuple[Table, ...] = ()


Operand = Carried | Array | None


def state_of_call(layer: Runnable, is_given_state: bool) -> Declaration:
    """A state that is given serves only at the start, so a flag says whether that has passed."""
    own = layer._declare_state()
    return [own, STARTED] if is_given_state else own


def add_operation(
    scope: Scope, name: str, operands: Sequence[Operand], settings: dict[str, Any]
) -> Carried:
    carried = [x for x in operands if isinstance(x, Carried)]
    # Attention's queries keep their own steps and their own mask.
    is_attention, values = name == "attention", [_as_floats(scope, x.value) for x in carried]
    if name != "cut_like":
        values[is_attention:] = on_one_axis(values[is_attention:])
    if any(x.mask and x.value.rows != own.rows for x, own in zip(carried, values, strict=True)):
        raise ValueError("a masked sequence cannot be combined with one on another time axis")
    each, rows = iter(values), max(x.rows for x in values[is_attention:])
    tensors: list[Tensor] = [
        next(each) if isinstance(x, Carried) else np.asarray(x, scope.mode.dtype) for x in operands
    ]
    # A summary keeps the mask of its steps, which comes back only if it is repeated along them.
    masked = [x for x in carried[is_attention:] if x.value.rows == rows or name == "repeat"]
    scope.mask = _common_mask(masked, rows)
    y = operate(scope, name, tensors, settings)
    tables = tuple({(t.names, t.shape): t for x in carried for t in x.tables}.values())
    return _carry(y, carried[0].mask if is_attention else scope.mask, tables)


def add_layer(
    scope: Scope, layer: Runnable, prefix: str, operands: Sequence[Operand]
) -> list[Carried]:
    x, *given = operands or [None]
    if not isinstance(x, Carried):
        # A parameter reads nothing.
        return [Carried(layer._compose(scope.inputs["x"], scope, prefix))]
    scope.mask, scope.tables = x.mask and dataclasses.replace(x.mask), x.tables
    started = _start_from(scope, layer, given) if given else None
    first = len(scope.final)
    y = layer._compose(x.value, scope, prefix)
    results = [_carry(y, scope.mask, scope.tables), *map(Carried, scope.final[first:])]
    scope.final += filter(None, [started])
    return results


def _carry(y: Value, mask: Mask | None, tables: tuple[Table, ...]) -> Carried:
    is_kept = mask and (y.rows < Rows.STEP or mask.live.rows == y.rows)
    return Carried(y, mask if is_kept else None, tables)


def _common_mask(operands: Sequence[Carried], rows: Rows) -> Mask | None:
    """A step is live if it is in all of them. It is a copy, as a layer may change it."""
    own = [x for x in operands if x.value.rows >= Rows.STEP or (x.mask and x.mask.everywhere)]
    masks = [x.mask for x in own if x.mask]
    if not (masks := [m for m in masks if m.live.rows == rows] if rows >= Rows.STEP else masks[:1]):
        return None
    live, *others = dict.fromkeys(mask.live for mask in masks)
    for other in others:
        live = computed(apply("minimum", live, other))
    return dataclasses.replace(masks[0], live=live)


def _as_floats(scope: Scope, x: Value) -> Value:
    if x.dtype == steps.TOKENS:
        scope.expect_tokens(x, MAX_EXACT_ID)
        return computed(reshape(steps.as_numbers(x, MAX_EXACT_ID, scope.mode.dtype), ()))
    # An input's gradient must be zero in the padding, which only a kernel sees to.
    return scope.unpadded(x) if scope.mode.trains else x


def _start_from(scope: Scope, layer: Runnable, given: Sequence[Operand]) -> Value:
    """Put the given levels in the place of the model's own, unless the sequence has started.

    Returns the next value of the flag that says so.
    """
    arrays = [scope.states.popleft() for _ in layer._layout.arrays]
    (started,) = scope.states.popleft()
    is_new, levels = apply("equal", started, 0), iter(given)

    def chosen(own: Value) -> Value:
        if not isinstance(level := next(levels), Carried):
            return own
        # A stream has every input at each step, a static one too.
        first = steps.first_of_chunk(level.value) if level.value.rows >= Rows.STEP else level.value
        return computed(apply("where", is_new, first, own))

    scope.states.extendleft([[*map(chosen, array)] for array in arrays][::-1])
    one = np.ones((), scope.mode.dtype)
    return computed(apply("where", is_new, one, one))
