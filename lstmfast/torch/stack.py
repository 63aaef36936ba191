"""One of our layers, kept equal to the weights of some levels of a PyTorch module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._dropin import are_unchanged, copies_of, joined_biases
from ..checks import Array, Arrays
from ..layers import GRU, LSTM, RNN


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


class Version(NamedTuple):
    """A layer and the bytes that it was made from. Neither changes, so threads need no lock."""

    copies: list[Array]
    shapes: list[tuple[int, ...]]
    layer: LSTM | GRU | RNN


class Stack:
    def __init__(self, design: Design) -> None:
        self.design, self.names = design, design.weight_names()
        # For each of PyTorch's weights, those of ours that it is a part of.
        self.sources = [self._own_names(name) for name in self.names]
        self._version: Version | None = None
        # The last weights' shapes, and their layer without them.
        self._blank: tuple[object, LSTM | GRU | RNN] | None = None

    def _own_names(self, name: str) -> tuple[str, ...]:
        if name.startswith("weight"):
            return (name,)
        place = name[len("bias_ih") :]
        # A GRU's reset gate multiplies the candidate's part of bias_hh, so that stays apart.
        apart = self.design.mode == "GRU" and name.startswith("bias_hh")
        return (f"bias{place}", f"bias_hn{place}")[: 1 + apart]

    def layer(self, weights: Sequence[Tensor]) -> LSTM | GRU | RNN:
        """The layer with these weights. It packs them again only if a byte has changed."""
        version = self._version
        if version and are_unchanged(weights, version.copies):
            return version.layer
        if version:
            self._blank = version.shapes, version.layer._with_weights({})
        # Dropping the old version first lets the new one reuse its memory.
        self._version = version = None
        copies, blank = copies_of(weights), self._blank
        parameters, shapes = self._merge(copies), [array.shape for array in copies]
        # The constructor checks new shapes. Its own copies are not needed.
        like = blank[1] if blank and blank[0] == shapes else self.design.build(parameters)
        layer = like._with_weights(parameters)
        self._version = Version(copies, shapes, layer)
        return layer

    def _merge(self, arrays: Sequence[Array]) -> Arrays:
        parameters: Arrays = {}
        for (name, *apart), array in zip(self.sources, arrays, strict=True):
            if name not in parameters:
                parameters[name] = array
                continue
            size = self.design.hidden_size * len(apart)
            parameters[name] = joined_biases(parameters[name], array, size)
            if apart:
                parameters[apart[0]] = array[-size:]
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
