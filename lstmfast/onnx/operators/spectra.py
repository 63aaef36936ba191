"""Fourier transforms and their windows."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from ...checks import Array
from ...graph import fourier, moves
from ...graph.moves import check_axis, reshape
from ...graph.primitives import apply
from ...graph.reductions import positions
from ...graph.reference import evaluate
from ...graph.values import Memo, Tensor
from ..nodes import Flag, Floats, Ints
from .shapes import unsqueeze
from .table import add_operators, operator


@operator("DFT")
def _dft(
    x: Tensor,
    dft_length: Array | None = None,
    axis: Ints = (),
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    opset: int,
    memo: Memo,
) -> Tensor:
    (along,) = axis or [1 if opset < 20 else -2]
    if check_axis(along, x.ndim) == x.ndim - 1:
        raise ValueError("its axis must not be the last, which has the real and imaginary parts")
    x = moves.move_axis(x, along, -2)
    length = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    length = length if dft_length is None else int(dft_length.item())
    y = fourier.transform(x, length, bool(inverse), bool(onesided), memo)
    return moves.move_axis(y, -2, along)


@operator("STFT")
def _stft(
    x: Tensor,
    frame_step: Array,
    window: Tensor | None = None,
    frame_length: Array | None = None,
    *,
    onesided: Flag = 1,
    memo: Memo,
) -> Tensor:
    # PyTorch leaves out the last axis of a real signal.
    x = unsqueeze(x, [2]) if x.ndim == 2 else x
    length = x.shape[1] if window is None else window.size
    length = length if frame_length is None else int(frame_length.item())
    frames = moves.move_axis(moves.windows(x, 1, length, int(frame_step.item())), -1, -2)
    if window is not None:
        frames = apply("multiply", frames, reshape(window, (length, 1)))
    return fourier.transform(frames, length, False, bool(onesided), memo)


def _cosine_window(
    terms: Floats, size: Array, *, output_datatype: Literal[1, 10, 11] = 1, periodic: Flag = 1
) -> Tensor:
    count = int(size.item())
    angles = evaluate(positions(count)) * (2 * math.pi / max(count - 1 + periodic, 1))
    window = sum(term * np.cos(k * angles) for k, term in enumerate(terms))
    return np.asarray(window, np.float64 if output_datatype == 11 else np.float32)


# HammingWindow is left out, as ONNX and ONNX Runtime disagree on its terms.
add_operators(
    HannWindow=functools.partial(_cosine_window, [0.5, -0.5]),
    BlackmanWindow=functools.partial(_cosine_window, [0.42, -0.5, 0.08]),
)
