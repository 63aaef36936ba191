"""What the converters for ONNX, Keras and PyTorch share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .checks import Array, Arrays
from .layers import GRU, LSTM, RNN, Layer, Sequential
from .layers.stacks import Recurrent

CELLS: dict[str, type[LSTM | GRU | RNN]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
# The order of our blocks of rows.
GATES = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}
DIRECTIONS = ("", "_reverse")


class Unsupported(ValueError):
    """The source is sound, but no layer of ours computes exactly the same."""


@contextlib.contextmanager
def reproducing(what: str) -> Iterator[None]:
    """Say which part of the source an error is about."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, Unsupported) and str(error).startswith("cannot reproduce"):
            raise
        raise Unsupported(f"cannot reproduce {what}: {error}") from error


def quote(names: Iterable[str], most: int = 12) -> str:
    return listing([repr(name) for name in names], most)


def listing(items: Sequence[str], most: int, separator: str = ", ") -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more or "nothing"


def widen_bfloat16(bits: Array) -> Array:
    """Float32 from 16-bit integers. NumPy lacks bfloat16, which is a float32's upper half."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def regroup(rows: Array, source: str, target: str) -> Array:
    """Reorder the blocks of rows, which are named by a letter each."""
    blocks = dict(zip(source, np.split(rows, len(source)), strict=True))
    return np.concatenate([blocks[gate] for gate in target])


def one_bias(from_input: Array, from_state: Array, reset_after: bool) -> Arrays:
    """Our biases from a pair. A reset gate that multiplies the candidate's part keeps it apart."""
    from_state = from_state.astype(np.float64)
    apart = {}
    if reset_after:
        candidate = from_state[2 * len(from_state) // 3 :]
        apart["bias_hn"] = candidate.copy()
        candidate[:] = 0
    return {"bias": from_input + from_state} | apart


def dtype_for(weight: Array, requested: DTypeLike | None) -> DTypeLike:
    if weight.dtype.kind != "f" and weight.dtype.name != "bfloat16":
        raise Unsupported(f"its weights must be floating-point numbers, got {weight.dtype}")
    if requested is not None:
        return requested
    return "float64" if weight.itemsize > 4 else "float32"


def recurrent_layer(kind: str, directions: Sequence[Arrays], **options: Any) -> Recurrent:
    """One level, from each direction's weights under the cell's own names."""
    return CELLS[kind](
        directions[0]["weight_ih"].shape[1],
        directions[0]["weight_hh"].shape[1],
        bias="bias" in directions[0],
        bidirectional=len(directions) == 2,
        parameters={
            f"{name}_l0{suffix}": array
            for suffix, arrays in zip(DIRECTIONS, directions, strict=False)
            for name, array in arrays.items()
        },
        **options,
    )


def altered(layer: Layer, parameters: Mapping[str, Any], **changes: Any) -> Layer:
    """A layer like this one, with more parameters and other arguments."""
    return type(layer)(**layer.config() | changes, parameters={**layer.parameters(), **parameters})


def chained(layers: Sequence[Layer]) -> Layer:
    return layers[0] if len(layers) == 1 else Sequential(*layers)
