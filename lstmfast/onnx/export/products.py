"""The products of a dense layer, a convolution on frames, or one direction of a cell."""

from __future__ import annotations

import itertools

from ...checks import FLOAT32
from ...graph.weights import Matrices, Transposed
from .writer import Initializers, Writer


class Products:
    """A packing's parameters by their roles. The methods take a writer, for a Scan's body."""

    def __init__(self, stored: Initializers, packing: Matrices, way: int = 0) -> None:
        self.stored, self.packing, self.grid = stored, packing, packing.grid
        self.names = {role: name for name, (own, role) in packing.places.items() if own == way}
        self._is_transposed = isinstance(packing, Transposed)
        if packing.table:
            self.names["weight"] = packing.table.names[0]

    def vector(self, role: str) -> str | None:
        return self.stored.plain(self.names[role]) if role in self.names else None

    def matrix(self, role: str) -> str:
        """(inputs, outputs)"""
        return (self.stored.plain if self._is_transposed else self.stored.transposed)(
            self.names[role]
        )

    def plus(self, op: Writer, x: str, role: str) -> str:
        return x if role not in self.names else op("Add", x, self.vector(role))

    def times(self, op: Writer, x: str, role: str) -> str:
        """Over the last axis of `x`, or over its frames."""
        if self.grid is None:
            return op("MatMul", x, self.matrix(role))
        height, width, tall, wide = self.grid
        kernel = self.stored.plain(self.names[role])
        outputs, inputs = self.stored.parameters[kernel].shape[:2]
        frames = op("Reshape", x, [-1, height, width, inputs])
        if op.dtype == FLOAT32:
            frames = op("Transpose", frames, perm=[0, 3, 1, 2])
            y = op("Conv", frames, kernel, pads=[tall // 2, wide // 2] * 2)
            y = op("Transpose", y, perm=[0, 2, 3, 1])
        else:
            # ONNX Runtime has Conv in float32 only.
            padded = op("Pad", frames, [0, tall // 2, wide // 2, 0] * 2)
            taps = [
                op("Slice", padded, [row, column], [row + height, column + width], [1, 2])
                for row, column in itertools.product(range(tall), range(wide))
            ]
            matrix = op("Reshape", op("Transpose", kernel, perm=[2, 3, 1, 0]), [-1, outputs])
            y = op("MatMul", op.joined(taps, -1), matrix)
        return op("Reshape", y, op("Concat", op("Shape", x, end=-1), [outputs], axis=0))
