"""Which of a file's tensors are weights, and which of those training leaves alone.

A file does not say, so this goes by the operators that read them, and by their numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..checks import Array, Arrays
from .nodes import Node, every_node

# The inputs of each operator that are learnt, however small they are.
LEARNT = {
    "Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMul": (1,), "PRelu": (1,),
    "BatchNormalization": (1, 2), "GroupNormalization": (1, 2), "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
}  # fmt: skip
# Exporters put these between a tensor and its reader.
COPIES = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# The inputs of each cell that are its first state.
FIRST_STATES = {"LSTM": slice(5, 7), "GRU": slice(5, 6), "RNN": slice(5, 6)}
# A smaller matrix could look like a table by chance.
LEAST_TABLE = 8


def weights_among(tensors: Arrays, nodes: Sequence[Node]) -> Arrays:
    """The floats. A single number is a constant, unless it is a bias or the like."""
    every = list(every_node(nodes))
    products = {node.outputs[0] for node in every if node.operator == "MatMul"}
    learnt = {
        x for node in every for k, x in enumerate(node.inputs) if k in LEARNT.get(node.operator, ())
    }
    for node in every:
        if node.operator == "Add" and not products.isdisjoint(node.inputs):
            learnt.update(node.inputs)
    learnt = _with_sources(learnt, every)
    return {
        name: x
        for name, x in tensors.items()
        if x.dtype.kind == "f" and (x.size > 1 or (x.size and x.ndim and name in learnt))
    }


def statistics(nodes: Sequence[Node]) -> set[str]:
    """The running means and variances of batch norms."""
    every = list(every_node(nodes))
    norms = [node for node in every if node.operator == "BatchNormalization"]
    return _with_sources({name for node in norms for name in node.inputs[3:]}, every)


def fixed_tables(weights: Arrays, nodes: Sequence[Node]) -> tuple[str, ...]:
    """Those that a formula made and no training has touched, and first states of zeros."""
    every = list(every_node(nodes))
    states = {x for node in every for x in node.inputs[FIRST_STATES.get(node.operator, slice(0))]}
    states = _with_sources(states, every, (*COPIES, "Expand", "Slice"))
    return tuple(
        [name for name, x in weights.items() if (name in states and not x.any()) or _is_table(x)]
    )


def _is_table(x: Array) -> bool:
    x = x.squeeze()
    if x.ndim != 2 or min(x.shape) < LEAST_TABLE:
        return False
    # A basis may have its cosines and sines in turn.
    return any(map(_has_sinusoids, (x, x.T, x[::2], x.T[::2]))) or _is_filter_bank(x)


@np.errstate(all="ignore")
def _has_sinusoids(x: Array) -> bool:
    """Whether each column starts as one, as in a Fourier basis or a table of positions.

    Then x[k]² − x[k − 1] · x[k + 1] is the same for every k. The first row may be scaled apart.
    """
    rows = x[1:LEAST_TABLE].astype(np.float64)
    gaps = rows[1:-1] ** 2 - rows[:-2] * rows[2:]
    return len(gaps) > 2 and bool(np.ptp(gaps, axis=0).max() < 1e-4 * gaps.max())


def _is_filter_bank(x: Array) -> bool:
    """Whether it has narrow bands of gains in rising order, as mel and ERB filters do."""
    # An identity, with which some weights start, has only one entry for each band.
    if not (x.min() >= 0 and min(x.shape) < np.count_nonzero(x) < x.size / 2):
        return False
    bands = x.T if x.shape[0] > x.shape[1] else x
    peaks = bands[bands.any(1)].argmax(1)
    return bool((np.diff(peaks) >= 0).all() and peaks[0] < peaks[-1])


def _with_sources(
    names: set[str], nodes: Sequence[Node], through: Sequence[str] = COPIES
) -> set[str]:
    for node in reversed(nodes):
        if node.operator in through and not names.isdisjoint(node.outputs):
            names.update(node.inputs[:1])
    return names
