"""The first weights of a recurrent cell."""

from __future__ import annotations

import math

import numpy as np

from ..checks import Array, Arrays
from .wiring import Cell, LstmCell

INITS = ("uniform", "glorot", "orthogonal", "chrono")


def initial_weights(
    cell: Cell,
    input_size: int,
    init: str,
    forget_bias: float,
    chrono_steps: int | None,
    rng: np.random.Generator,
) -> Arrays:
    units, arrays = cell.hidden_size, {}
    for name, shape in cell.parameter_shapes(input_size).items():
        taps = math.prod(shape[2:])
        if name.startswith("gain"):
            arrays[name] = np.ones(shape)
        elif name.startswith("bias"):
            arrays[name] = np.zeros(shape)
        elif name == "weight_hh" and init == "orthogonal":
            blocks = [_orthogonal(units, shape[1] * taps, rng) for _ in cell.gates]
            arrays[name] = np.vstack(blocks).reshape(shape)
        elif name.startswith("weight") and init in ("glorot", "orthogonal"):
            arrays[name] = rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape[:2]) / taps)
        else:
            arrays[name] = rng.uniform(-1, 1, shape) / math.sqrt(units * taps)
    if cell.bias:
        biases = dict(zip(cell.gates, arrays["bias"].reshape(-1, units), strict=True))
        keep: Array | float = forget_bias
        if chrono_steps is not None:
            # Tallec and Ollivier 2018: memories that last from 1 to `chrono_steps` steps.
            keep = np.log(rng.uniform(1, chrono_steps - 1, units))
        for gate in {"f", "z"} & biases.keys():
            biases[gate] += keep
        if isinstance(cell, LstmCell) and (chrono_steps or cell.forget_gate == "coupled"):
            biases["i"] -= keep
    return arrays


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    # Without the signs, the decomposition's convention would bias the draw.
    tall: Array = q * np.sign(np.diagonal(r))
    return tall if rows >= columns else tall.T
