"""The cells that ONNX has no operator for, as their equations in a Scan."""

from __future__ import annotations

import numpy as np

from ...cells.wiring import Cell, GruCell, LstmCell, RnnCell
from ...graph.cells.cell import EquationCell
from ...graph.cells.derived import Derived
from ...graph.values import in_order, is_known, placeholder
from .axes import TimeAxis
from .products import Products
from .values import Tensors
from .writer import Writer

LAYER_NORM_EPSILON = 1e-5
# Those of where(x == x, x, h), after x and h. Two comparisons with zero make the condition a flag.
FILL_TERMS = [
    ("equal", (0, 0)), ("number", 0.0), ("equal", (2, 3)), ("equal", (4, 3)), ("where", (5, 0, 1)),
]  # fmt: skip


def scan(
    axis: TimeAxis, cell: Cell, weights: Products, x: str, state: list[str], reverse: bool
) -> list[str]:
    """One direction's final states, and then its output."""
    op, inputs = axis.op, [x]
    if _fills_forward(cell) and not reverse:
        return _filled_forward(axis, x, *state)
    if not isinstance(cell, EquationCell):
        sums = _normalised(op, weights.times(op, x, "weight_ih"), weights.vector("gain_ih"))
        inputs = [weights.plus(op, sums, "bias")]
    if axis.given_lengths:
        inputs.append(op.unsqueezed(axis.live, 2, 3 if cell.grid else 1))

    def step(op: Writer, *given: str) -> list[str]:
        before, (sums, *live) = given[: len(state)], given[len(state) :]
        if isinstance(cell, EquationCell):
            after = _own_step(axis.op, op, cell, weights, sums, *before)
        else:
            after = _step(op, cell, weights, sums, *before)
        for place, rate in enumerate(cell.zoneout):
            after[place] = op(
                "Add", op("Mul", before[place], rate), op("Mul", after[place], 1 - rate)
            )
        y = after[0]
        if live:
            after = [op("Where", *live, *pair) for pair in zip(after, before, strict=True)]
        return [*after, y]

    return op.scan(step, state, inputs, reverse)


def _fills_forward(cell: Cell) -> bool:
    """Whether the cell's whole step is where(x == x, x, h), which keeps the last value at a NaN."""
    if not isinstance(cell, EquationCell) or any(cell.zoneout):
        return False
    terms = [(term.kind, term.operands or term.setting) for term in cell.terms[2:]]
    return terms == FILL_TERMS and cell.updates == (len(cell.terms) - 1,)


def _filled_forward(axis: TimeAxis, x: str, first: str) -> list[str]:
    """Without a Scan, which takes microseconds for each step.

    A table has `first` and then each unit's present values. A step's row is their count so far.
    """
    op = axis.op
    is_present = op("Equal", x, x)
    if axis.given_lengths:
        is_present = op("And", is_present, op.unsqueezed(axis.live, 2))
    counts = op("CumSum", op.cast(is_present, np.int64), 0)
    # An absent value goes to a spare row at the end. No two values may share one.
    spare = op("Add", op("Sub", axis.steps, op.unsqueezed(axis.time, 2)), counts)
    table = op.joined([op.unsqueezed(first, 0), x], 0)
    table = op("ScatterElements", table, op("Where", is_present, counts, spare), x)
    y = op("GatherElements", table, counts)
    return [op("Gather", op.joined([op.unsqueezed(first, 0), y], 0), -1), y]


def _step(op: Writer, cell: Cell, weights: Products, sums: str, *before: str) -> list[str]:
    if isinstance(cell, LstmCell):
        return _lstm_step(op, cell, weights, sums, *before)
    if isinstance(cell, GruCell):
        return [_gru_step(op, cell, weights, sums, *before)]
    assert isinstance(cell, RnnCell)
    return [op.curve(op("Add", sums, weights.times(op, before[0], "weight_hh")), cell.activation)]


def _own_step(
    outer: Writer, op: Writer, cell: EquationCell, weights: Products, *given: str
) -> list[str]:
    """It takes the input itself. What comes from parameters alone is written outside the Scan."""
    assert isinstance(weights.packing, Derived)
    derivation, outside, inside = weights.packing.derivation, Tensors(outer), Tensors(op)
    inside.held = outside.held
    x, *states = [placeholder("given", (own.width,), op.dtype) for own in cell.terms[: len(given)]]
    for value, name in zip((x, *states), given, strict=True):
        inside.hold(value, name)
    for role, value in derivation.parameters.items():
        outside.hold(value, weights.stored.plain(weights.names[role]))
    updates = cell.step(x, states, derivation.weights)
    for value in in_order(updates, given=inside.held):
        (outside if is_known(value) else inside).add(value)
    return [
        y.name if y.free_axes else op("Expand", y.name, op("Shape", before))
        for y, before in zip(map(inside.get, updates), given[1:], strict=True)
    ]


def _normalised(op: Writer, x: str, gain: str | None) -> str:
    if gain is None:
        return x
    centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
    variance = op("ReduceMean", op("Mul", centred, centred), axes=[-1])
    return op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, LAYER_NORM_EPSILON))), gain)


def _lstm_step(
    op: Writer, cell: LstmCell, weights: Products, sums: str, h: str, c: str
) -> list[str]:
    recurrent = _normalised(op, weights.times(op, h, "weight_hh"), weights.vector("gain_hh"))
    parts = dict(
        zip(cell.gates, op.split(op("Add", sums, recurrent), len(cell.gates)), strict=True)
    )

    def gate(letter: str, c: str) -> str:
        total = parts[letter]
        if letter in cell.peeping and cell.peephole == "full":
            total = op("Add", total, weights.times(op, c, f"peephole_{letter}"))
        elif letter in cell.peeping:
            total = op("Add", total, op("Mul", c, weights.vector(f"peephole_{letter}")))
        return op.curve(total, cell.gate)

    i = gate("i", c)
    if cell.forget_gate:
        c = op("Mul", gate("f", c) if "f" in parts else op("Sub", 1.0, i), c)
    c = op("Add", c, op("Mul", i, op.curve(parts["g"], cell.activation)))
    if cell.cell_clip:
        c = op("Clip", c, -cell.cell_clip, cell.cell_clip)
    seen = weights.plus(op, _normalised(op, c, weights.vector("gain_c")), "bias_c")
    h = op("Mul", gate("o", c), op.curve(seen, cell.output_activation))
    return [weights.times(op, h, "weight_hr") if cell.proj_size else h, c]


def _gru_step(op: Writer, cell: GruCell, weights: Products, sums: str, h: str) -> str:
    from_input, (*matrices, candidate) = op.split(sums, 3), op.split(weights.matrix("weight_hh"), 3)
    r, z = (
        op.curve(op("Add", part, op("MatMul", h, matrix)), cell.gate)
        for part, matrix in zip(from_input, matrices, strict=False)
    )
    if cell.reset_after:
        recurrent = op("Mul", r, weights.plus(op, op("MatMul", h, candidate), "bias_hn"))
    else:
        recurrent = op("MatMul", op("Mul", r, h), candidate)
    n = op.curve(op("Add", from_input[2], recurrent), cell.activation)
    return op("Add", n, op("Mul", z, op("Sub", h, n)))
