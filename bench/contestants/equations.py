"""The cells as array code, for JAX to compile, PyTorch to loop over and `CustomRNN` to trace.

Matrices are stored transposed, (inputs, gates), and sequences are time-major.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.cases.recurrent import STATES, Arrays, Case, weights_of
from examples import own_cells


class Operations(NamedTuple):
    """What the equations need from a framework."""

    sigmoid: Callable
    log_sigmoid: Callable
    tanh: Callable
    exp: Callable
    maximum: Callable
    split: Callable  # (array, parts), along the last axis
    join: Callable  # (arrays), along the last axis
    normalize: Callable  # (array, gain)
    zeros: Callable  # (shape)
    mask: Callable  # (shape, dropout rate)
    scan: Callable  # (step, state, sequence, reverse) -> (state, outputs)


def transposed(weights: Arrays) -> Arrays:
    """All but an embedding, whose rows are looked up."""
    return {
        name: np.ascontiguousarray(values if name == "embedding_weight" else np.transpose(values))
        for name, values in weights.items()
    }


def _lstm(ops: Operations, w: dict, inputs: Any, recurrent: Any, state: tuple) -> tuple:
    _, c = state
    if "gain_hh" in w:
        recurrent = ops.normalize(recurrent, w["gain_hh"])
    i, f, g, o = ops.split(inputs + recurrent, 4)
    if "peephole_i" in w:
        i, f = i + w["peephole_i"] * c, f + w["peephole_f"] * c
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    if "peephole_o" in w:
        o = o + w["peephole_o"] * c
    shown = ops.normalize(c, w["gain_c"]) + w["bias_c"] if "gain_c" in w else c
    return ops.sigmoid(o) * ops.tanh(shown), c


def _gru(ops: Operations, w: dict, inputs: Any, recurrent: Any, state: tuple) -> tuple:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = ops.split(inputs, 3), ops.split(recurrent, 3)
    r, z = ops.sigmoid(x_r + h_r), ops.sigmoid(x_z + h_z)
    n = ops.tanh(x_n + r * (h_n + w["bias_hn"]))
    return (n + z * (state[0] - n),)


def _rnn(ops: Operations, w: dict, inputs: Any, recurrent: Any, state: tuple) -> tuple:
    return (ops.tanh(inputs + recurrent),)


def _slstm(ops: Operations, w: dict, inputs: Any, recurrent: Any, state: tuple) -> tuple:
    return own_cells.exponential_gates(ops, inputs + recurrent, *state[1:])


CELLS = {"lstm": _lstm, "gru": _gru, "rnn": _rnn, "slstm": _slstm}


def _direction(
    ops: Operations, case: Case, w: dict, x: Any, state: tuple, reverse: bool, hoist: bool
) -> tuple:
    cell = CELLS[case.cell]
    mask = ops.mask(state[0].shape, case.recurrent_dropout) if case.recurrent_dropout else None

    def input_sums(x: Any) -> Any:
        sums = x @ w["weight_ih"]
        return (ops.normalize(sums, w["gain_ih"]) if "gain_ih" in w else sums) + w["bias"]

    def step(state: tuple, inputs: Any) -> tuple:
        seen = state[0] if mask is None else state[0] * mask
        state = cell(ops, w, inputs if hoist else input_sums(inputs), seen @ w["weight_hh"], state)
        return state, state[0]

    return ops.scan(step, state, input_sums(x) if hoist else x, reverse)


def run(
    ops: Operations, case: Case, weights: dict, x: Any, initial: Any = None, hoist: bool = True
) -> tuple[Any, list[tuple]]:
    """The outputs, and the final state of each layer and direction (the form of `initial`)."""
    zeros = (ops.zeros((case.shape.batch, case.shape.hidden)),) * len(STATES[case.cell])
    finals: list[tuple] = []
    for layer in range(case.shape.layers):
        if layer and case.dropout:
            x = x * ops.mask(x.shape, case.dropout)
        outputs = []
        for reverse, suffix in enumerate(case.suffixes(layer)):
            state = initial[len(finals)] if initial else zeros
            w = weights_of(weights, suffix)
            state, y = _direction(ops, case, w, x, state, bool(reverse), hoist)
            finals.append(state)
            outputs.append(y)
        x = ops.join(outputs) if case.bidirectional else outputs[0]
    return x, finals


def state_rows(case: Case, data: dict) -> list[tuple]:
    return list(zip(*(data[name] for name in STATES[case.cell]), strict=True))


def state_results(case: Case, rows: list[tuple]) -> Arrays:
    return {name: np.stack([row[k] for row in rows]) for k, name in enumerate(STATES[case.cell])}


def sequence_results(y: Any, dx: Any = None, grads: dict | None = None) -> Arrays:
    results = {"y": np.asarray(y).swapaxes(0, 1)}
    if dx is not None:
        results["dx"] = np.asarray(dx).swapaxes(0, 1)
    return results | transposed({name: np.asarray(grad) for name, grad in (grads or {}).items()})
