"""ONNX's LSTM, GRU and RNN operators as our layers, and our layers as those operators."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ..cells.activations import ActivationSpec, check_activation
from ..checks import Array, Arrays, check_choice, check_shape
from ..conversion import GATES, Unsupported, dtype_for, one_bias, recurrent_layer, regroup
from ..layers.recurrent import Recurrent
from .graph import Scope, attributes

ONNX_GATES = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
PEEPHOLES = "iof"
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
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
}
NUMBERS = ("activation_alpha", "activation_beta")


def inputs_of(node: onnx.NodeProto) -> dict[str, str]:
    """The values that a recurrent node reads, by the names of the operator's inputs."""
    if len(node.input) > (8 if node.op_type == "LSTM" else 6):
        raise Unsupported(f"it has {len(node.input)} inputs, more than the operator")
    reads = {role: name for role, name in zip(INPUTS, node.input, strict=False) if name}
    if not reads.keys() >= set("XWR"):
        raise Unsupported(f"it must have the inputs X, W and R, got {list(reads)}")
    return reads


def read_activation(name: str, numbers: list[list[float]]) -> ActivationSpec:
    """Takes what the activation needs from the front of the alphas and the betas."""
    known = {key.lower(): value for key, value in ACTIVATIONS.items()}
    if name.lower() not in known:
        raise Unsupported(f"its activation must be one of {', '.join(ACTIVATIONS)}, got {name}")
    ours, defaults = known[name.lower()]
    values = [
        left.pop(0) if left else value for left, value in zip(numbers, defaults, strict=False)
    ]
    if None in values:
        raise Unsupported(f"its activation {name} must have an {' and an '.join(NUMBERS)}")
    return (ours, *values) if values else ours


def _activations(kind: str, ways: int, left: dict[str, Any]) -> dict[str, ActivationSpec]:
    roles = ROLES[kind]
    names = [name.decode() for name in left.pop("activations", [])] or [*roles.values()] * ways
    numbers = [list(left.pop(key, [])) for key in NUMBERS]
    # The RNN operator's own default names two, however many directions there are.
    if len(names) != len(roles) * ways and (kind, len(names)) != ("RNN", 2):
        raise Unsupported(f"it must have {len(roles) * ways} activations, got {names}")
    specs = [read_activation(name, numbers) for name in names[: len(roles) * ways]]
    if specs[: len(roles)] != specs[-len(roles) :]:
        raise Unsupported(f"its directions must have the same activations, got {specs}")
    options = dict(zip(roles, specs, strict=False))
    if kind == "LSTM" and options["output_activation"] == options["activation"]:
        del options["output_activation"]
    return options


def read_layer(
    node: onnx.NodeProto, scope: Scope, dtype: DTypeLike | None, backend: str
) -> Recurrent:
    """The node's weights and attributes. Its lengths and initial states are left to the caller."""
    kind, left, reads = node.op_type, attributes(node), inputs_of(node)
    direction = check_choice(
        "direction",
        left.pop("direction", b"forward").decode(),
        ("forward", "reverse", "bidirectional"),
    )
    ways = 1 + (direction == "bidirectional")
    arrays = {role: scope.constant(reads[role]) for role in "WRBP" if role in reads}
    options: dict[str, Any] = {
        "dtype": dtype_for(arrays["W"], dtype),
        "batch_first": bool(check_choice("layout", left.pop("layout", 0), (0, 1))),
        "reverse": direction == "reverse",
        "gate_clip": left.pop("clip", None),
        **_activations(kind, ways, left),
    }
    theirs, ours = ONNX_GATES[kind], GATES[kind]
    if kind == "GRU":
        options["reset_after"] = bool(left.pop("linear_before_reset", 0))
    if kind == "LSTM" and check_choice("input_forget", left.pop("input_forget", 0), (0, 1)):
        options["forget_gate"], ours = "coupled", "igo"
    if "P" in arrays:
        options["peephole"] = "diagonal"
    units = left.pop("hidden_size", None) or np.atleast_1d(arrays["R"]).shape[-1]
    # Before opset 7, this said whether the output Y is there.
    left.pop("output_sequence", None)
    if left:
        raise Unsupported(f"its attributes {sorted(left)} are unknown")

    rows, width = len(theirs) * units, np.atleast_1d(arrays["W"]).shape[-1]
    shapes = {"W": (rows, width), "R": (rows, units), "B": (2 * rows,), "P": (3 * units,)}
    for role, array in arrays.items():
        arrays[role] = check_shape(role, array, (ways, *shapes[role])).astype(np.float64)
    directions = []
    for way in range(ways):
        own = {
            "weight_ih": regroup(arrays["W"][way], theirs, ours),
            "weight_hh": regroup(arrays["R"][way], theirs, ours),
        }
        if "B" in arrays:
            from_input, from_state = (
                regroup(b, theirs, ours) for b in np.split(arrays["B"][way], 2)
            )
            own |= one_bias(from_input, from_state, options.get("reset_after", False))
        for gate in ours.replace("g", "") if "P" in arrays else "":
            own[f"peephole_{gate}"] = regroup(arrays["P"][way], PEEPHOLES, gate)
        directions.append(own)
    return recurrent_layer(kind, directions, backend=backend, **options)


def has_operator(layer: Recurrent) -> bool:
    """Whether the operator computes this cell. ONNX Runtime has it for float32 only."""
    config = layer.config()
    return (
        layer.dtype == np.float32
        and not any(config.get(name) for name in ("proj_size", "layer_norm", "cell_clip"))
        and config.get("peephole") != "full"
        and config.get("forget_gate") is not False
    )


def operator_attributes(layer: Recurrent) -> dict[str, Any]:
    kind, config = type(layer).__name__, layer.config()
    names: list[str] = []
    numbers: list[list[float]] = [[], []]
    for role in [*ROLES[kind]] * (1 + layer.bidirectional):
        spec, curve = check_activation(role, config[role] or config["activation"])
        ours = spec if isinstance(spec, str) else spec[0]
        name = next(name for name, entry in ACTIVATIONS.items() if entry[0] == ours)
        names.append(name)
        values = {"LeakyRelu": [curve.slope], "ScaledTanh": [curve.scale, curve.slope]}.get(
            name, [curve.scale, curve.offset][: len(ACTIVATIONS[name][1])]
        )
        for written, value in zip(numbers, values, strict=False):
            written.append(value)
    direction = "bidirectional" if layer.bidirectional else "reverse" if layer.reverse else None
    found = {
        "hidden_size": layer.hidden_size,
        "direction": direction,
        "activations": names != [*ROLES[kind].values()] * (1 + layer.bidirectional) and names,
        "clip": config["gate_clip"],
        "linear_before_reset": int(config.get("reset_after", 0)),
        "input_forget": int(config.get("forget_gate") == "coupled"),
        **dict(zip(NUMBERS, numbers, strict=True)),
    }
    return {name: value for name, value in found.items() if value}


def operator_weights(layer: Recurrent, directions: list[Arrays]) -> Arrays:
    """W, R, B and P, as far as the layer has them."""
    kind, coupled = type(layer).__name__, layer.config().get("forget_gate") == "coupled"
    zeros = np.zeros(layer.hidden_size, layer.dtype)

    def ordered(rows: Array) -> Array:
        if coupled:
            # σ(−a) = 1 − σ(a), which serves the runtimes that ignore input_forget.
            return regroup(np.concatenate([rows, -rows[: len(zeros)]]), "igof", ONNX_GATES[kind])
        return regroup(rows, GATES[kind], ONNX_GATES[kind])

    found: dict[str, list[Array]] = {role: [] for role in "WRBP"}
    for own in directions:
        found["W"].append(ordered(own["weight_ih"]))
        found["R"].append(ordered(own["weight_hh"]))
        if "bias" in own:
            from_state = [zeros] * (len(GATES[kind]) - 1) + [own.get("bias_hn", zeros)]
            found["B"].append(np.concatenate([ordered(own["bias"]), *from_state]))
        if layer.config().get("peephole"):
            i, o, f = (own.get(f"peephole_{gate}", zeros) for gate in PEEPHOLES)
            found["P"].append(np.concatenate([i, o, -i if coupled else f]))
    return {role: np.stack(arrays) for role, arrays in found.items() if arrays}
