"""Products, convolutions and pools."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from ...graph import convolutions, moves, reductions
from ...graph.activations import power, scaled
from ...graph.contractions import einsum, matmul
from ...graph.convolutions import Window
from ...graph.moves import reshape
from ...graph.primitives import apply, reduce
from ...graph.values import Memo, Tensor
from ..nodes import Flag, Ints
from .table import add_operators, operator

add_operators(MatMul=matmul)


@operator("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, *operands)


@operator("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    a, b = (moves.move_axis(x, -1, -2) if flag else x for x, flag in ((a, transA), (b, transB)))
    y = matmul(a, scaled(b, alpha))
    return y if c is None or not beta else apply("add", y, scaled(c, beta))


def _kernel(
    x: Tensor, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[Window]:
    count = len(sizes)
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    if not 0 < count == x.ndim - 2 == len(strides) == len(dilations) == len(pads) / 2:
        raise ValueError(f"its kernel, strides, dilations and pads do not suit {x.shape}")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its kernel, strides and dilations must be positive, and no pad negative")
    kernel = [*map(Window, sizes, strides, dilations, pads, pads[count:])]
    if auto_pad.startswith("SAME"):
        return [
            _padded(w, max(w.ending(n, -(-n // w.stride)).after, 0), auto_pad)
            for w, n in zip(kernel, x.shape[2:], strict=True)
        ]
    return kernel


def _padded(window: Window, total: int, auto_pad: str) -> Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


@operator("Conv")
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    memo: Memo,
) -> Tensor:
    kernel = _kernel(x, w.shape[2:], strides, dilations, pads, auto_pad)
    return convolutions.convolve(x, w, bias, kernel, group, memo)


@operator("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    pads = pads if auto_pad == "NOTSET" else ()
    kernel = _kernel(x, w.shape[2:], strides, dilations, pads, "NOTSET")
    for axis, (window, n) in enumerate(zip(kernel, x.shape[2:], strict=True)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(kernel)] if output_shape else n * window.stride
            total = (n - 1) * window.stride + window.span + extra - wanted
            window = _padded(window, max(total, 0), auto_pad)
            extra -= min(total, 0) if output_shape else 0
        kernel[axis] = window._replace(after=window.after - extra)
    return convolutions.convolve_transposed(x, w, bias, kernel, group)


@operator("Col2Im")
def _columns_to_image(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    image = moves.expand(np.zeros((), x.dtype), (1, 1, *image_shape))
    kernel = _kernel(image, block_shape, strides, dilations, pads, "NOTSET")
    places = [window.places(n) for window, n in zip(kernel, image_shape, strict=True)]
    batch, rows, _ = x.shape
    x = reshape(x, (batch, rows // math.prod(block_shape), *block_shape, *places))
    for done, (window, length) in enumerate(zip(kernel, image_shape, strict=True)):
        # The axes are (batch, channels, taps left…, places left…, finished axes…).
        x = moves.move_axis(moves.move_axis(x, 2 + len(kernel) - done, -1), 2, -1)
        x = convolutions.overlap_add(x, window, length)
    return x


def _pool(
    kind: str,
    x: Tensor,
    *,
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor:
    kernel = _kernel(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = [(window.before, window.after) for window in kernel] if count_include_pad else None
    for axis, (window, n) in enumerate(zip(kernel, x.shape[2:], strict=True) if ceil_mode else ()):
        count = window._replace(after=window.after + window.stride - 1).places(n)
        # The last window may not start in the padding after the end.
        kernel[axis] = window.ending(n, count - ((count - 1) * window.stride >= n + window.before))
        if counted and window.dilation > 1 and kernel[axis].after > window.after:
            raise ValueError(
                "ONNX and ONNX Runtime disagree on the size of its last dilated window"
            )
    if kind == "norm":
        return power(convolutions.pool("sum", power(apply("abs", x), p), kernel), 1 / p)
    if kind == "mean":
        return convolutions.average_pool(x, kernel, counted)
    return convolutions.pool("max", x, kernel)


add_operators(
    MaxPool=functools.partial(_pool, "max"),
    AveragePool=functools.partial(_pool, "mean"),
    LpPool=functools.partial(_pool, "norm"),
    GlobalMaxPool=lambda x: reduce("max", x, range(2, x.ndim), True),
    GlobalAveragePool=lambda x: reductions.mean(x, range(2, x.ndim), True),
)
