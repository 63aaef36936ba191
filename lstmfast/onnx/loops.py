"""Scan and Loop. A body that can be a cell runs in the time loop, and any other is unrolled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from ..graph.cells.loops import Carry, run_as_cell, run_counted
from ..graph.moves import check_axis, concat, move_axis, reshape, sliced, take
from ..graph.primitives import apply
from ..graph.reference import evaluate
from ..graph.values import Tensor, Value, is_known, placeholder, spend
from ..graph.winograd import tiling
from .nodes import Node, every_node

LOOPS = ("Loop", "Scan")
SCAN_LISTS = ("input_axes", "input_directions", "output_axes", "output_directions")
TRUE = np.asarray(True)

# From the body's inputs to its outputs.
Trip: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


def check_loop(node: Node) -> None:
    if len(node.branches) != 1:
        raise ValueError("it must have one body")
    (body,), attributes = node.branches, dict(node.attributes)
    if node.operator == "Loop":
        states, first, optional = len(node.inputs) - 2, 1, 2
    else:
        count = attributes.pop("num_scan_inputs", None)
        if not isinstance(count, int) or not 0 < count <= len(node.inputs):
            raise ValueError(f"its num_scan_inputs cannot be {count!r:.80}")
        states, first, optional = len(node.inputs) - count, 0, 0
        for name in SCAN_LISTS:
            size = count if name.startswith("input") else len(body.outputs) - states
            own = attributes.pop(f"scan_{name}", [0] * size)
            if not isinstance(own, list) or [*map(type, own)] != [int] * size:
                raise ValueError(f"its scan_{name} must be {size} integers, got {own!r:.80}")
    if attributes:
        raise ValueError(f"its attribute {next(iter(attributes))!r:.80} is unknown")
    if not (
        0 <= states <= len(body.outputs) - first >= len(node.outputs)
        and len(body.inputs) == len(node.inputs)
        and all(node.inputs[optional:])
    ):
        raise ValueError("its inputs and outputs must match those of its body, as from opset 9 on")


def run_loop(node: Node, trip: Trip, tensors: dict[str, Tensor]) -> list[Tensor]:
    """The node's outputs."""
    (body,) = node.branches
    reads = [*node.inputs, *[x for inner in every_node(body.nodes) for x in inner.inputs]]
    # What no data has a part in must stay known, as it may be a shape.
    has_data = not all(is_known(tensors[name]) for name in reads if name in tensors)
    given = [tensors[name] if name else None for name in node.inputs]
    if node.operator == "Scan":
        return _scan(node, trip, [x for x in given if x is not None], has_data)
    limit, starts, *initial = given
    most = sys.maxsize if limit is None else max(int(_single("count of trips", limit)), 0)
    most *= starts is None or bool(_single("condition", starts))
    return _loop(node, trip, [x for x in initial if x is not None], most, has_data)


def _single(what: str, x: Tensor) -> float:
    if not is_known(x):
        raise ValueError(f"the data decides its {what}, and a plan has no jumps")
    if x.size != 1:
        raise ValueError(f"its {what} must be one value, got shape {x.shape}")
    number: float = evaluate(x).item()
    return number


def _given(node: Node, first_input: int, first_output: int, initial: list[Tensor]) -> list[Tensor]:
    """What the body is traced on. A weight that is only handed from trip to trip stays known."""
    (body,) = node.branches
    copies = {own.outputs[0]: own.inputs[0] for own in body.nodes if own.operator == "Identity"}
    given = []
    for x, name, result in zip(
        initial, body.inputs[first_input:], body.outputs[first_output:], strict=False
    ):
        while result in copies:
            result = copies[result]
        given.append(x if result == name else placeholder(name, x.shape, x.dtype))
    return given


def _carries(given: list[Tensor], updates: list[Tensor], initial: list[Tensor]) -> dict[int, Carry]:
    """By their places, those of the carried values that change."""
    carries = {}
    for place, (x, update, start) in enumerate(zip(given, updates, initial, strict=False)):
        if isinstance(x, Value) and x is not start:
            if (update.shape, update.dtype) != (x.shape, x.dtype):
                raise ValueError("a carried value changes its shape")
            carries[place] = Carry(x, update, start)
    return carries


def _merged(initial: list[Tensor], places: Sequence[int], ends: list[Tensor]) -> list[Tensor]:
    changed = dict(zip(places, ends, strict=True))
    return [changed.get(place, x) for place, x in enumerate(initial)]


def _stacked(trips: list[list[Tensor]]) -> list[Tensor]:
    return [concat([reshape(y, (1, *y.shape)) for y in own], 0) for own in zip(*trips, strict=True)]


def _empty(outputs: list[Tensor]) -> list[Tensor]:
    return [np.zeros((0, *y.shape), y.dtype) for y in outputs]


def _scan(node: Node, trip: Trip, operands: list[Tensor], has_data: bool) -> list[Tensor]:
    count = len(operands) - node.attributes["num_scan_inputs"]
    initial, sequences = operands[:count], operands[count:]
    lists = {name: iter(node.attributes.get(f"scan_{name}", ())) for name in SCAN_LISTS}

    def turned(x: Tensor, side: str) -> Tensor:
        return sliced(x, {0: slice(None, None, -1)}) if next(lists[f"{side}_directions"], 0) else x

    sequences = [turned(move_axis(x, next(lists["input_axes"], 0), 0), "input") for x in sequences]
    if len(lengths := {x.shape[0] for x in sequences}) > 1:
        raise ValueError(f"its sequences must have one length, got {sorted(lengths)}")
    final, stacks = _scan_forward(node, trip, initial, sequences, has_data)
    axes = [check_axis(next(lists["output_axes"], 0), y.ndim) for y in stacks]
    return final + [move_axis(turned(y, "output"), 0, k) for y, k in zip(stacks, axes, strict=True)]


def _scan_forward(
    node: Node, trip: Trip, states: list[Tensor], sequences: list[Tensor], has_data: bool
) -> tuple[list[Tensor], list[Tensor]]:
    count, trips = len(states), sequences[0].shape[0]
    feeds = {placeholder("step", x.shape[1:], x.dtype): x for x in sequences}
    if not trips:
        return states, _empty(trip([*states, *feeds])[count:])
    # Where the fault is the file's, unrolling finds it again. A cell has no guard for tiles.
    with suppress(ValueError), tiling(is_allowed=False):
        if has_data:
            results = trip([*(given := _given(node, 0, 0, states)), *feeds])
            carries = _carries(given, results, states)
            if carries or results[count:]:
                ends, stacks = run_as_cell([*carries.values()], feeds, results[count:], trips)
                return _merged(states, [*carries], ends), stacks
    outputs = []
    for step in range(trips):
        spend(0, is_known=True)
        results = trip([*states, *[take(x, np.asarray(step), 0) for x in sequences]])
        states = results[:count]
        outputs.append(results[count:])
    return states, _stacked(outputs)


def _loop(node: Node, trip: Trip, states: list[Tensor], most: int, has_data: bool) -> list[Tensor]:
    count, zero = len(states), np.zeros((), np.int64)
    number = placeholder("trip", (), np.int64)
    if not most:
        return states + _empty(trip([number, TRUE, *states])[1 + count :])
    with suppress(ValueError), tiling(is_allowed=False):
        if has_data:
            goes_on, *results = trip([number, TRUE, *(given := _given(node, 2, 1, states))])
            carries = _carries(given, results, states)
            counter = Carry(number, apply("add", number, 1), zero)
            ends, stacks = run_counted(
                [*carries.values(), counter], results[count:], goes_on if node.inputs[1] else TRUE,
                most,
            )  # fmt: skip
            return _merged(states, [*carries], ends[:-1]) + stacks
    outputs = []
    for step in range(most):
        spend(0, is_known=True)
        goes_on, *results = trip([np.asarray(step, np.int64), TRUE, *states])
        states = results[:count]
        outputs.append(results[count:])
        if node.inputs[1] and not _single("condition", goes_on):
            break
    return states + _stacked(outputs)
