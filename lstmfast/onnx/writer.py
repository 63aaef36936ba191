"""Writing ONNX nodes as expressions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..cells.activations import ACTIVATIONS, Curve
from ..checks import Array


class Writer:
    """Collects a graph's nodes. An operand is a value's name, or numbers that become a constant."""

    def __init__(self, dtype: np.dtype[Any], counter: Iterator[int] | None = None) -> None:
        self.dtype, self.counter = dtype, counter or itertools.count()
        self.nodes: list[onnx.NodeProto] = []

    def several(self, count: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        inputs = [item if isinstance(item, str) else self._constant(item) for item in operands]
        outputs = [f"{kind}_{next(self.counter)}" for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def __call__(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.several(1, kind, *operands, **attributes)[0]

    def _constant(self, numbers: Any) -> str:
        array: Array = np.array(numbers, self.dtype if isinstance(numbers, float) else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))

    def joined(self, parts: Sequence[str], axis: int) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis)

    def split(self, x: str, count: int, axis: int = -1) -> list[str]:
        return [x] if count == 1 else self.several(count, "Split", x, axis=axis)

    def named(self, name: str, value: str, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return declared(name, self.dtype, shape)

    def curve(self, x: str, curve: Curve) -> str:
        """Other than by the commonest operators, as runtimes lack the rest in float64."""
        if curve == ACTIVATIONS["relu"][0]:
            return self("Relu", x)
        y = x if curve.slope == 1 else self("Mul", x, curve.slope)
        if curve.curve in ("sigmoid", "tanh"):
            y = self(curve.curve.title(), y)
        elif curve.curve == "softsign":
            y = self("Div", y, self("Add", self("Abs", y), 1.0))
        elif curve.slope != 1:
            y = self("Where", self("Less", x, 0.0), y, x)
        y = y if curve.scale == 1 else self("Mul", y, curve.scale)
        y = y if curve.offset == 0 else self("Add", y, curve.offset)
        if math.isfinite(curve.low) or math.isfinite(curve.high):
            y = self("Clip", y, curve.low, curve.high)
        return y


def declared(name: str, dtype: Any, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
