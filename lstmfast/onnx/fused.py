"""ONNX Runtime's fused operators, written out as the standard ones that they stand for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import MALFORMED, Arrays
from ..graph.values import spend
from .nodes import Node

DOMAIN = "com.microsoft."
# The attributes that FusedConv lists in `activation_params`.
ACTIVATION_PARAMETERS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}


class _Writer:
    """Collects the nodes that replace one. Each is named as that was."""

    def __init__(self, node: Node, new_name: Callable[[str], str], tensors: Arrays) -> None:
        self.name, self.new_name, self.tensors = node.name, new_name, tensors
        self.nodes: list[Node] = []

    def __call__(self, kind: str, /, *inputs: str, **attributes: Any) -> str:
        output = self.new_name(f"{self.name}/{kind}")
        self.nodes.append(Node(kind, self.name, inputs, (output,), attributes))
        return output

    def plus(self, x: str, other: str) -> str:
        return self("Add", x, other) if other else x

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self("Affine", x, alpha=factor)

    def constant(self, value: Any) -> str:
        name = self.new_name(f"{self.name}/constant")
        self.tensors[name] = np.asarray(value)
        return name


def _conv(
    write: _Writer,
    x: str,
    w: str,
    bias: str = "",
    residual: str = "",
    /,
    *,
    activation: str = "Identity",
    activation_params: Any = (),
    **attributes: Any,
) -> list[str]:
    y = write.plus(write("Conv", x, w, bias, **attributes), residual)
    names = ACTIVATION_PARAMETERS.get(activation, ())
    return [write(activation, y, **dict(zip(names, activation_params, strict=False)))]


def _gemm(write: _Writer, /, *inputs: str, activation: str, **attributes: Any) -> list[str]:
    prefix = "activation_"
    own = {k.removeprefix(prefix): attributes.pop(k) for k in [*attributes] if k.startswith(prefix)}
    return [write(activation, write("Gemm", *inputs, **attributes), **own)]


def _matmul(
    write: _Writer,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> list[str]:
    def arranged(x: str, is_swapped: int, has_rows_first: int) -> str:
        given, wanted = "i...j" if has_rows_first else "...ij", "...ji" if is_swapped else "...ij"
        return x if given == wanted else write("Einsum", x, equation=f"{given}->{wanted}")

    y = write("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return [write.times(y, alpha)]


def _skip_layer_norm(
    write: _Writer,
    x: str,
    skip: str,
    scale: str,
    offset: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> list[str]:
    total = write.plus(write("Add", x, skip), bias)
    return [write("LayerNormalization", total, scale, offset, epsilon=epsilon), "", "", total]


def _matmul_in_bits(
    write: _Writer,
    x: str,
    packed: str,
    scales: str,
    zero_points: str = "",
    groups: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> list[str]:
    """Each column is stored in blocks of integers, with a scale and a zero point for each block."""
    if groups or bits not in (2, 4, 8):
        raise ValueError("it has an unknown layout")

    def unpacked(name: str, count: int) -> str:
        array = write.tensors[name].reshape(N, -1)
        if array.dtype != np.uint8:
            return write.constant(array)
        spend(array.size, is_known=True)
        fields = (array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        return write.constant(fields.reshape(N, -1)[:, :count])

    blocks = math.ceil(K / block_size)
    zeros = unpacked(zero_points, blocks) if zero_points else write.constant(2 ** (bits - 1))
    scales = write("Reshape", scales, shape=[N, blocks])
    w = write("DequantizeLinear", unpacked(packed, K), scales, zeros, block_size=block_size)
    return [write.plus(write("MatMul", x, write("Transpose", w)), bias)]


FUSED: dict[str, Callable[..., list[str]]] = {
    "BiasGelu": lambda write, x, bias: [write("Gelu", write("Add", x, bias))],
    "FastGelu": lambda write, x, bias="": [write("Gelu", write.plus(x, bias), approximate="tanh")],
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": lambda write, x: [write("Gelu", x)],
    "MatMulNBits": _matmul_in_bits,
    "QuickGelu": lambda write, x, *, alpha=1.702: [write("Swish", x, alpha=alpha)],
    "SkipLayerNormalization": _skip_layer_norm,
}


def unfused(node: Node, new_name: Callable[[str], str], tensors: Arrays) -> list[Node]:
    """The node's replacements, whose constants are added to `tensors`, or else the node itself."""
    if not node.operator.startswith(DOMAIN) or node.branches:
        return [node]
    write = _Writer(node, new_name, tensors)
    try:
        results = FUSED[node.operator.removeprefix(DOMAIN)](write, *node.inputs, **node.attributes)
        copies = [
            Node("Identity", node.name, (results[index],), (name,), {})
            for index, name in enumerate(node.outputs)
            if name
        ]
    except MALFORMED:
        # It is refused with the other unknown operators, if it is needed.
        return [node]
    return [*write.nodes, *copies]
