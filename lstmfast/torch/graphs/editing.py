"""Adding nodes to an ONNX file that has been read."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ...onnx.nodes import Body, Node
from ...onnx.reading import OnnxFile


class Editor:
    """Collects new nodes. An operand is a value's name, or numbers that become a constant."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.nodes: list[Node] = []

    def __call__(self, kind: str, *operands: Any, into: str = "", **attributes: Any) -> str:
        output = into or self.file.new_name(kind)
        self.nodes.append(Node(kind, output, self._names(operands), (output,), attributes))
        return output

    def loop(self, trips: str, initial: list[str], body: Body, outputs: list[str]) -> None:
        inputs = self._names((trips, True, *initial))
        self.nodes.append(
            Node("Loop", self.file.new_name("Loop"), inputs, (*outputs,), {}, (body,))
        )

    def _names(self, operands: tuple[Any, ...]) -> tuple[str, ...]:
        return tuple([x if isinstance(x, str) else self._constant(x) for x in operands])

    def _constant(self, numbers: Any) -> str:
        self.file.tensors[name := self.file.new_name("constant")] = np.asarray(numbers)
        return name

    def size(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), axis)

    def concatenated(self, stack: str, axis: int, is_new: bool) -> str:
        """`torch.stack` or `torch.cat` of the entries of a stack, whose rank is not yet known."""
        shape, count = self("Shape", stack, start=1), self("Shape", stack, end=1)
        cut = (axis + 1 or sys.maxsize) if is_new and axis < 0 else axis
        before, after = self("Slice", shape, [0], [cut]), self("Slice", shape, [cut], [sys.maxsize])
        rows = self(
            "Reshape", stack, self("Concat", count, self("ReduceProd", before), [-1], axis=0)
        )
        if not is_new:
            count = self("Mul", count, self("Slice", after, [0], [1]))
            after = self("Slice", after, [1], [sys.maxsize])
        rows = self("Transpose", rows, perm=[1, 0, 2])
        return self("Reshape", rows, self("Concat", before, count, after, axis=0))
