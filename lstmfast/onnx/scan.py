"""The cells that ONNX has no operator for, as their equations in a Scan."""

from __future__ import annotations

from onnx import helper

from ..cells.wiring import Cell, GruCell, LstmCell, RnnCell
from .writer import Writer, declared

LAYER_NORM_EPSILON = 1e-5
# The graph's value for each of the cell's parameters; matrices are transposed.
Names = dict[str, str]


def scan(
    op: Writer,
    cell: Cell,
    weights: Names,
    x: str,
    state: list[str],
    live: str,
    *,
    reverse: bool,
    repeats: bool,
) -> list[str]:
    """One direction's output and final state. Steps that are not `live` keep the state."""
    sums = _normalised(op, op("MatMul", x, weights["weight_ih"]), weights.get("gain_ih"))
    sums = _plus(op, sums, weights.get("bias"))

    body, tag = Writer(op.dtype, op.counter), f"step_{next(op.counter)}"
    *before, step_sums, step_live = names = [f"{tag}_{k}" for k in range(len(state) + 2)]
    if isinstance(cell, LstmCell):
        after = _lstm_step(body, cell, weights, step_sums, *before)
    elif isinstance(cell, GruCell):
        after = [_gru_step(body, cell, weights, step_sums, *before)]
    else:
        assert isinstance(cell, RnnCell)
        total = body("Add", step_sums, body("MatMul", before[0], weights["weight_hh"]))
        after = [body.curve(total, cell.activation)]
    results = [body("Where", step_live, new, old) for new, old in zip(after, before, strict=True)]
    results.append(results[0] if repeats else body("Where", step_live, after[0], 0.0))
    inputs = [declared(name, bool if name == step_live else op.dtype, None) for name in names]
    outputs = [body.named(f"{tag}_out_{k}", value, None) for k, value in enumerate(results)]
    *final, y = op.several(
        len(results),
        "Scan",
        *state,
        sums,
        live,
        body=helper.make_graph(body.nodes, tag, inputs, outputs),
        num_scan_inputs=2,
        scan_input_directions=[int(reverse)] * 2,
        scan_output_directions=[int(reverse)],
    )
    return [y, *final]


def _plus(op: Writer, x: str, term: str | None) -> str:
    return x if term is None else op("Add", x, term)


def _normalised(op: Writer, x: str, gain: str | None) -> str:
    if gain is None:
        return x
    centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
    variance = op("ReduceMean", op("Mul", centred, centred), axes=[-1])
    return op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, LAYER_NORM_EPSILON))), gain)


def _lstm_step(op: Writer, cell: LstmCell, weights: Names, sums: str, h: str, c: str) -> list[str]:
    recurrent = _normalised(op, op("MatMul", h, weights["weight_hh"]), weights.get("gain_hh"))
    parts = dict(
        zip(cell.gates, op.split(op("Add", sums, recurrent), len(cell.gates)), strict=True)
    )

    def gate(letter: str, c: str) -> str:
        total = parts[letter]
        if letter in cell.peeping:
            product = "MatMul" if cell.peephole == "full" else "Mul"
            total = op("Add", total, op(product, c, weights[f"peephole_{letter}"]))
        return op.curve(total, cell.gate)

    i = gate("i", c)
    if cell.forget_gate:
        c = op("Mul", gate("f", c) if "f" in parts else op("Sub", 1.0, i), c)
    c = op("Add", c, op("Mul", i, op.curve(parts["g"], cell.activation)))
    if cell.cell_clip:
        c = op("Clip", c, -cell.cell_clip, cell.cell_clip)
    seen = _plus(op, _normalised(op, c, weights.get("gain_c")), weights.get("bias_c"))
    h = op("Mul", gate("o", c), op.curve(seen, cell.output_activation))
    return [op("MatMul", h, weights["weight_hr"]) if cell.proj_size else h, c]


def _gru_step(op: Writer, cell: GruCell, weights: Names, sums: str, h: str) -> str:
    from_input, (*matrices, candidate) = op.split(sums, 3), op.split(weights["weight_hh"], 3)
    r, z = (
        op.curve(op("Add", part, op("MatMul", h, matrix)), cell.gate)
        for part, matrix in zip(from_input, matrices, strict=False)
    )
    if cell.reset_after:
        recurrent = op("Mul", r, _plus(op, op("MatMul", h, candidate), weights.get("bias_hn")))
    else:
        recurrent = op("MatMul", op("Mul", r, h), candidate)
    n = op.curve(op("Add", from_input[2], recurrent), cell.activation)
    return op("Add", n, op("Mul", z, op("Sub", h, n)))
