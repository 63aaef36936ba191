"""One of our layers, kept equal to the weights of some levels of a PyTorch module."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..checks import Array, Arrays
from ..layers import GRU, LSTM, RNN
from .tensors import as_array

BYTES_WORTH_REUSING = 1 << 16


class Design(NamedTuple):
    """What a module's attributes say of the stacked levels that it computes."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    proj_size: int
    dtype: str
    is_mixed: bool = False

    def levels(self) -> list[Design]:
        inner = (1 + self.bidirectional) * (self.proj_size or self.hidden_size)
        sizes = [self.input_size] + [inner] * (self.num_layers - 1)
        return [self._replace(input_size=size, num_layers=1) for size in sizes]

    def weight_names(self) -> list[str]:
        """In the order in which PyTorch's operators take them."""
        names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * self.bias
        return [
            f"{name}_l{level}{direction}"
            for level in range(self.num_layers)
            for direction in ("", "_reverse")[: 1 + self.bidirectional]
            for name in names + ["weight_hr"] * bool(self.proj_size)
        ]

    def build(self, parameters: Arrays) -> LSTM | GRU | RNN:
        sizes = self.input_size, self.hidden_size, self.num_layers
        options: dict[str, Any] = {
            "bias": self.bias,
            "bidirectional": self.bidirectional,
            "dtype": self.dtype,
            "batch_first": False,
            "parameters": parameters,
        }
        if self.mode == "LSTM":
            return LSTM(*sizes, proj_size=self.proj_size, **options)
        if self.mode == "GRU":
            return GRU(*sizes, **options)
        return RNN(*sizes, nonlinearity=self.mode.removeprefix("RNN_").lower(), **options)


class Snapshot(NamedTuple):
    """The bytes of a weight at one moment."""

    memory: bytearray
    # A view of that memory, which is not reused while the view lives.
    array: Array

    def equals(self, array: Array) -> bool:
        # One memcmp. A tensor's version counter misses edits through `.data` and NumPy.
        return array.shape == self.array.shape and self.memory == array.data


class Version(NamedTuple):
    """A layer and the bytes that it was made from. Neither changes, so threads need no lock."""

    snapshots: Sequence[Snapshot]
    layer: LSTM | GRU | RNN


def _shapes(snapshots: Sequence[Snapshot]) -> list[tuple[int, ...]]:
    return [snapshot.array.shape for snapshot in snapshots]


def _copy(array: Array, spares: list[bytearray]) -> Snapshot:
    """Fresh pages cost several times the copy, so a copy that is gone leaves its memory spare."""
    if array.nbytes < BYTES_WORTH_REUSING:
        memory = bytearray(array.data)
        return Snapshot(memory, np.ndarray(array.shape, array.dtype, memory))
    try:
        memory = spares.pop()
    except IndexError:
        memory = bytearray()
    if len(memory) != array.nbytes:
        memory = bytearray(array.nbytes)
    view = np.ndarray(array.shape, array.dtype, memory)
    view[...] = array
    weakref.finalize(view, spares.append, memory)
    return Snapshot(memory, view)


class Stack:
    def __init__(self, design: Design) -> None:
        self.design, self.names = design, design.weight_names()
        # For each of PyTorch's weights, those of ours that it is a part of.
        self.sources = [self._own_names(name) for name in self.names]
        self._version: Version | None = None
        # The last weights' shapes, and their layer without them.
        self._blank: tuple[object, LSTM | GRU | RNN] | None = None
        self._spares: list[list[bytearray]] = [[] for _ in self.names]

    def _own_names(self, name: str) -> tuple[str, ...]:
        if name.startswith("weight"):
            return (name,)
        place = name[len("bias_ih") :]
        # A GRU's reset gate multiplies the candidate's part of bias_hh, so that stays apart.
        apart = self.design.mode == "GRU" and name.startswith("bias_hh")
        return (f"bias{place}", f"bias_hn{place}")[: 1 + apart]

    def layer(self, weights: Sequence[Tensor]) -> LSTM | GRU | RNN:
        """The layer with these weights. It packs them again only if a byte has changed."""
        arrays = [as_array(weight.contiguous()) for weight in weights]
        version = self._version
        if version and all(map(Snapshot.equals, version.snapshots, arrays)):
            return version.layer
        if version:
            self._blank = _shapes(version.snapshots), version.layer._with_weights({})
        # Dropping the old version first lets the new one reuse its memory.
        self._version = version = None
        snapshots, blank = list(map(_copy, arrays, self._spares)), self._blank
        parameters = self._merge([snapshot.array for snapshot in snapshots])
        if blank and blank[0] == _shapes(snapshots):
            layer = blank[1]._with_weights(parameters)
        else:
            # The constructor checks the shapes. Its copies are not needed.
            layer = self.design.build(parameters)._with_weights(parameters)
        self._version = Version(snapshots, layer)
        return layer

    @np.errstate(all="ignore")
    def _merge(self, arrays: Sequence[Array]) -> Arrays:
        parameters: Arrays = {}
        for (name, *apart), array in zip(self.sources, arrays, strict=True):
            if name not in parameters:
                parameters[name] = array
                continue
            shared = len(array) - self.design.hidden_size * len(apart)
            parameters[name] = parameters[name].copy()
            parameters[name][:shared] += array[:shared]
            parameters |= dict.fromkeys(apart, array[shared:])
        return parameters

    def frozen(self, wanted: Sequence[bool]) -> set[str]:
        """Our weights that none of the `wanted` gradients of PyTorch's comes from."""
        if all(wanted):
            return set()
        unused = {name for names in self.sources for name in names}
        return unused.difference(*(n for n, w in zip(self.sources, wanted, strict=True) if w))

    def split(self, grads: Arrays, wanted: Sequence[bool]) -> list[Array | None]:
        """The gradients of PyTorch's weights. No two share memory, as callers edit them."""
        arrays: list[Array | None] = []
        for (name, *apart), is_wanted in zip(self.sources, wanted, strict=True):
            array = None
            if is_wanted:
                array = grads[name].copy() if name.startswith("bias") else grads[name]
                if apart:
                    array[-self.design.hidden_size :] = grads[apart[0]]
            arrays.append(array)
        return arrays
