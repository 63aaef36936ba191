"""ONNX's LSTM, GRU and RNN operators as cells of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..cells.activations import ActivationSpec, check_activation
from ..cells.wiring import Cell, GruCell, LstmCell, RnnCell
from ..conversion import GATES, regroup
from ..graph import activations
from ..graph.activations import clamp, scaled
from ..graph.contractions import matmul
from ..graph.indexing import checked_lengths
from ..graph.moves import concat, expand, move_axis, pad, reshape, sliced, take, transpose
from ..graph.primitives import apply, recur
from ..graph.values import Memo, Tensor, is_known, spend
from .nodes import Flag, Floats

ONNX_GATES = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
PEEPHOLES = "iof"
# Our argument for each of an operator's activations, and the operator's default.
ROLES = {
    "LSTM": {"gate_activation": "Sigmoid", "activation": "Tanh", "output_activation": "Tanh"},
    "GRU": {"gate_activation": "Sigmoid", "activation": "Tanh"},
    "RNN": {"nonlinearity": "Tanh"},
}
# Our name for each activation, and the defaults of its alpha and beta: None where runtimes differ.
ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Softsign": ("softsign", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Affine": ("linear", (None, None)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
    "Elu": ("elu", (1.0,)),
    "Softplus": ("softplus", ()),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
}
# The same as maps, for a node that is unrolled.
MAPS: dict[str, Any] = {
    "sigmoid": lambda x: apply("sigmoid", x),
    "tanh": lambda x: apply("tanh", x),
    "relu": activations.relu,
    "softsign": activations.softsign,
    "leaky_relu": lambda x, slope: apply("leaky", x, slope),
    "hard_sigmoid": activations.hard_sigmoid,
    "linear": scaled,
    "scaled_tanh": lambda x, scale, slope: scaled(apply("tanh", scaled(x, slope)), scale),
    "elu": activations.elu,
    "softplus": activations.softplus,
    "thresholded_relu": lambda x, limit: apply("where", apply("less", limit, x), x, 0),
}
NUMBERS = ("activation_alpha", "activation_beta")


class Direction(NamedTuple):
    """One direction of a node, in the terms of our cells."""

    kind: str
    reverse: bool
    activations: dict[str, ActivationSpec]
    clip: float | None
    reset_after: bool
    coupled: bool
    weights: dict[str, Tensor]

    def cell(self) -> Cell | None:
        """None if no cell computes it."""
        try:
            curves = [check_activation(*pair)[1] for pair in self.activations.items()]
        except ValueError:
            return None
        if not all(map(is_known, self.weights.values())):
            return None
        # The clip is on the gates' sums, and not on the cell state.
        curves[:2] = [curve.clipped(self.clip) for curve in curves[:2]]
        given: list[Any] = [self.weights["weight_hh"].shape[1], "bias" in self.weights, *curves]
        if self.kind != "LSTM":
            given += [self.reset_after] * (self.kind == "GRU")
            return GruCell(*given) if self.kind == "GRU" else RnnCell(*given)
        peephole = "diagonal" if "peephole_i" in self.weights else None
        given += [0, "coupled" if self.coupled else True, peephole, "ifo", False, None]
        return LstmCell(*given)


def read_activation(name: str, numbers: list[list[float]]) -> ActivationSpec:
    """Takes what the activation needs from the front of the alphas and the betas."""
    known = {key.lower(): value for key, value in ACTIVATIONS.items()}
    if name.lower() not in known:
        raise ValueError(f"its activation must be one of {', '.join(ACTIVATIONS)}, got {name:.80}")
    ours, defaults = known[name.lower()]
    values = [
        left.pop(0) if left else value for left, value in zip(numbers, defaults, strict=False)
    ]
    if None in values:
        raise ValueError(f"its activation {name} must have an {' and an '.join(NUMBERS)}")
    return (ours, *values) if values else ours


def read_directions(
    kind: str, matrices: Sequence[Tensor | None], attributes: dict[str, Any]
) -> list[Direction]:
    """`matrices` are the operator's W, R, B and P."""
    direction, roles = attributes.get("direction", "forward"), ROLES[kind]
    ways = 1 + (direction == "bidirectional")
    names = attributes.get("activations") or [*roles.values()] * ways
    # The RNN operator's own default names two, however many directions there are.
    if len(names) != len(roles) * ways and (kind, len(names)) != ("RNN", 2):
        raise ValueError(f"it must have {len(roles) * ways} activations, got {names!s:.200}")
    numbers = [list(attributes.get(key, ())) for key in NUMBERS]
    specs = iter([read_activation(name, numbers) for name in names[: len(roles) * ways]])
    if (clip := attributes.get("clip")) is not None and not clip > 0:
        raise ValueError(f"its clip must be above 0, got {clip}")
    reset_after = kind == "GRU" and bool(attributes.get("linear_before_reset"))
    coupled = kind == "LSTM" and bool(attributes.get("input_forget"))

    given = {role: x for role, x in zip("WRBP", matrices, strict=True) if x is not None}
    units = attributes.get("hidden_size") or (0, *given["R"].shape)[-1]
    rows, width = len(ONNX_GATES[kind]) * units, (0, *given["W"].shape)[-1]
    shapes = {"W": (rows, width), "R": (rows, units), "B": (2 * rows,), "P": (3 * units,)}
    for role, x in given.items():
        if x.shape != (ways, *shapes[role]) or not x.size or x.dtype.kind != "f":
            raise ValueError(
                f"{role} must have shape {(ways, *shapes[role])} and hold floating-point numbers, "
                f"got {x.dtype} {x.shape}"
            )
    directions = []
    for way in range(ways):
        own = {role: _entry(x, way) for role, x in given.items()}
        reverse, named = way == 1 or direction == "reverse", dict(zip(roles, specs, strict=False))
        weights = _weights(kind, own, reset_after, coupled)
        directions.append(Direction(kind, reverse, named, clip, reset_after, coupled, weights))
    return directions


def _entry(x: Tensor, index: int, axis: int = 0) -> Tensor:
    return take(x, np.asarray(index), axis)


def _weights(
    kind: str, given: dict[str, Tensor], reset_after: bool, coupled: bool
) -> dict[str, Tensor]:
    (rows, units), gates = given["R"].shape, "igo" if coupled else GATES[kind]
    spend(rows, is_known=True)
    order = regroup(np.arange(rows), ONNX_GATES[kind], gates)
    weights = {"weight_ih": take(given["W"], order, 0), "weight_hh": take(given["R"], order, 0)}
    if "B" in given:
        from_input, from_state = (take(given["B"], order + start, 0) for start in (0, rows))
        if reset_after:
            # The reset gate multiplies the candidate's part, so that stays apart.
            weights["bias_hn"] = sliced(from_state, {0: slice(2 * units, None)})
            from_state = pad(pad(from_state, [(0, -units)]), [(0, units)])
        weights["bias"] = apply("add", from_input, from_state)
    for gate in gates.replace("g", "") if "P" in given else "":
        weights[f"peephole_{gate}"] = _entry(reshape(given["P"], (3, units)), PEEPHOLES.index(gate))
    return weights


def build(
    kind: str,
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    P: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
    layout: Flag = 0,
    linear_before_reset: int = 0,
    memo: Memo,
) -> list[Tensor]:
    """Y, Y_h and, for an LSTM, Y_c."""
    attributes = {
        "activation_alpha": activation_alpha, "activation_beta": activation_beta,
        "activations": activations, "clip": clip, "direction": direction,
        "hidden_size": hidden_size, "input_forget": input_forget,
        "linear_before_reset": linear_before_reset,
    }  # fmt: skip
    if kind != "LSTM" and (initial_c is not None or P is not None):
        raise ValueError("it has more inputs than the operator")

    def read() -> tuple[list[Direction], list[Cell | None]]:
        directions = read_directions(kind, (W, R, B, P), attributes)
        return directions, [way.cell() for way in directions]

    directions, cells = memo.made((W, R, B, P), read)
    x = transpose(X, (0, 1, 2) if layout else (1, 0, 2))
    (batch, steps, _), ways, units = x.shape, len(directions), R.shape[-1]
    states = [
        expand(np.zeros((), x.dtype), (ways, batch, units))
        if h is None
        else move_axis(h, layout, 0)
        for h in (initial_h, initial_c)[: 1 + (kind == "LSTM")]
    ]
    if any(h.shape != (ways, batch, units) for h in states):
        raise ValueError(
            f"on {X.shape}, its states must have {ways} directions, a batch of {batch} and "
            f"{units} units, got {[h.shape for h in (initial_h, initial_c) if h is not None]}"
        )
    spend(batch * steps * ways * R.shape[1], is_known=False)
    if cells[0] is not None and cells[0] == cells[-1]:
        y, states = _recur(cells[0], directions, x, states, sequence_lens)
    else:
        outputs, finals = [], []
        for index, (way, cell) in enumerate(zip(directions, cells, strict=True)):
            own = [sliced(h, {0: slice(index, index + 1)}) for h in states]
            y, own = (
                _unrolled(way, x, own, sequence_lens)
                if cell is None
                else _recur(cell, [way], x, own, sequence_lens)
            )
            outputs.append(y)
            finals.append(own)
        y, states = concat(outputs, 2), [concat(own, 0) for own in zip(*finals, strict=True)]
    if sequence_lens is not None:
        # As in ONNX Runtime, an empty sequence ends in a zero state.
        is_empty = reshape(apply("equal", sequence_lens, 0), (batch, 1))
        states = [apply("where", is_empty, 0, h) for h in states]
    y = reshape(y, (batch, steps, ways, units))
    return [y if layout else transpose(y, (1, 2, 0, 3)), *[move_axis(h, 0, layout) for h in states]]


def _recur(
    cell: Cell, directions: list[Direction], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    weights, reverse = [way.weights for way in directions], [way.reverse for way in directions]
    return recur(cell, x, weights, reverse, states, lengths)


def _unrolled(
    way: Direction, x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Nodes for each step, where cells lack an activation or the weights come with the call."""
    batch, steps, _ = x.shape
    sums = matmul(x, transpose(way.weights["weight_ih"], (1, 0)))
    if "bias" in way.weights:
        sums = apply("add", sums, way.weights["bias"])
    ends = None if lengths is None else reshape(checked_lengths(lengths, steps), (1, batch, 1))
    outputs, matrix = [], transpose(way.weights["weight_hh"], (1, 0))
    for step in range(steps)[:: -1 if way.reverse else 1]:
        after = _step(way, _entry(sums, step, 1), matrix, states)
        y = after[0]
        if ends is not None:
            is_live = apply("less", step, ends)
            after = [apply("where", is_live, *pair) for pair in zip(after, states, strict=True)]
            y = apply("where", is_live, y, 0)
        states = after
        outputs.append(move_axis(y, 0, 1))
    if not outputs:
        return np.zeros((batch, 0, matrix.shape[0]), x.dtype), states
    return concat(outputs[:: -1 if way.reverse else 1], 1), states


def _step(way: Direction, from_input: Tensor, matrix: Tensor, states: list[Tensor]) -> list[Tensor]:
    h, units, gates = states[0], matrix.shape[0], "igo" if way.coupled else GATES[way.kind]

    def activate(role: int, x: Tensor) -> Tensor:
        spec = [*way.activations.values()][role]
        name, *numbers = [spec] if isinstance(spec, str) else list(spec)
        y: Tensor = MAPS[name](
            clamp(x, -way.clip, way.clip) if way.clip and role < 2 else x, *numbers
        )
        return y

    def block(x: Tensor, gate: str) -> Tensor:
        return sliced(x, {-1: slice(start := gates.index(gate) * units, start + units)})

    def total(gate: str, seen: Tensor = h, c: Tensor | None = None) -> Tensor:
        sums = apply("add", block(from_input, gate), matmul(seen, block(matrix, gate)))
        peephole = way.weights.get(f"peephole_{gate}")
        return sums if peephole is None or c is None else apply("multiply_add", peephole, c, sums)

    if way.kind == "RNN":
        return [activate(0, total("h"))]
    if way.kind == "GRU":
        r, z = (activate(0, total(gate)) for gate in "rz")
        if way.reset_after:
            from_state = apply("add", matmul(h, block(matrix, "n")), way.weights.get("bias_hn", 0))
            n = activate(1, apply("multiply_add", r, from_state, block(from_input, "n")))
        else:
            n = activate(1, total("n", apply("multiply", r, h)))
        return [apply("multiply_add", z, apply("subtract", h, n), n)]
    i = activate(0, total("i", c=states[1]))
    f = apply("subtract", 1, i) if way.coupled else activate(0, total("f", c=states[1]))
    c = apply("multiply_add", f, states[1], apply("multiply", i, activate(1, total("g"))))
    return [apply("multiply", activate(0, total("o", c=c)), activate(2, c)), c]
