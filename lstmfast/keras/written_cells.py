"""Keras's cells with an activation that the built-in ones lack, written as their equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from ..cells.activations import ActivationSpec
from ..checks import Arrays
from ..conversion import DIRECTIONS, recurrent_layer
from ..layers import CustomRNN, Parameter
from ..layers.stacks import Recurrent
from ..symbols.symbol import Symbol
from .cells import LAYER_ACTIVATIONS
from .operations import ACTIVATIONS, plain_name

ROLES = ("activation", "nonlinearity", "gate_activation")


def cell_layer(kind: str, directions: Sequence[Arrays], **options: Any) -> Recurrent:
    """As `recurrent_layer`, which it is wherever a built-in cell can compute it."""
    if not any(_name(options.get(role, "")) in LAYER_ACTIVATIONS for role in ROLES):
        return recurrent_layer(kind, directions, **options)
    activation, *gates = [_function(options.pop(role)) for role in ROLES if role in options]
    reset_after, first = options.pop("reset_after", False), directions[0]

    def sums(x: Symbol) -> tuple[Symbol, dict[str, Parameter]]:
        """The input's part, and one direction's weights."""
        own = {k: Parameter(array, name=k, dtype=options["dtype"]) for k, array in first.items()}
        y = x @ own["weight_ih"].T
        return (y + own["bias"] if "bias" in own else y), own

    def rnn(x: Symbol, h: Symbol) -> Symbol:
        y, own = sums(x)
        return activation(y + h @ own["weight_hh"].T)

    def lstm(x: Symbol, h: Symbol, c: Symbol) -> tuple[Symbol, Symbol]:
        (y, own), (gate,) = sums(x), gates
        i, f, g, o = ops.split(y + h @ own["weight_hh"].T, 4)
        c = gate(f) * c + gate(i) * activation(g)
        return gate(o) * activation(c), c

    def gru(x: Symbol, h: Symbol) -> Symbol:
        (y, own), (gate,) = sums(x), gates
        (r, z, n), (to_r, to_z, to_n) = ops.split(y, 3), ops.split(own["weight_hh"].T, 3)
        r, z = gate(r + h @ to_r), gate(z + h @ to_z)
        n += r * (h @ to_n + own.get("bias_hn", 0)) if reset_after else (r * h) @ to_n
        return z * h + (1 - z) * activation(n)

    steps: dict[str, Callable[..., Any]] = {"RNN": rnn, "LSTM": lstm, "GRU": gru}
    return CustomRNN(
        steps[kind],
        first["weight_ih"].shape[1],
        first["weight_hh"].shape[1],
        bidirectional=len(directions) == 2,
        parameters={
            f"{name}_l0{suffix}": array
            for suffix, arrays in zip(DIRECTIONS, directions, strict=False)
            for name, array in arrays.items()
        },
        **options,
    )


def _name(spec: ActivationSpec) -> str:
    return spec if isinstance(spec, str) else str(spec[0])


def _function(spec: ActivationSpec) -> Callable[[Symbol], Symbol]:
    if spec == "linear":
        return lambda x: x
    function = ACTIVATIONS[plain_name(_name(spec))]
    return function if isinstance(spec, str) else lambda x: function(x, *spec[1:])
