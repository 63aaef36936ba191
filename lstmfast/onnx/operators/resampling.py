"""Resizing, and sampling on a grid."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ...checks import Array
from ...graph import indexing, moves
from ...graph.activations import clamp, scaled
from ...graph.moves import check_axis, reshape
from ...graph.primitives import apply, cast
from ...graph.reductions import positions
from ...graph.reference import evaluate
from ...graph.values import Tensor
from ..nodes import Flag, Floats, Ints
from .table import operator


@operator("Resize")
def _resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    antialias: Literal[0] = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    opset: int,
) -> Tensor:
    how = coordinate_transformation_mode
    if opset < 11:
        scales, how = roi or scales, "asymmetric"
    for axis, target in zip(axes or range(x.ndim), sizes or scales, strict=True):
        size = x.shape[axis := check_axis(axis, x.ndim)]
        # In float32, as the file's authors had it: a rounding may decide which element is nearest.
        scale = np.float32(target) / np.float32(size if sizes else 1)
        count = int(target if sizes else scale * np.float32(size))
        if count == size and scale == 1:
            continue
        places: Array = evaluate(positions(count)).astype(np.float32)
        if how == "align_corners":
            places = places * (size - 1) / max(count - 1, 1)
        elif how == "asymmetric":
            places /= scale
        elif count > 1 or how != "pytorch_half_pixel":
            places = (places + 0.5) / scale - 0.5 * (how != "tf_half_pixel_for_nn")
        rounding = nearest_mode if opset >= 11 else "floor" if scale >= 1 else "ceil"
        x = indexing.sample(x, places, axis, None if mode == "linear" else rounding)
    return x


@operator("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border"] = "zeros",
) -> Tensor:
    if not 2 < x.ndim == grid.ndim == grid.shape[-1] + 2 or x.shape[0] != grid.shape[0]:
        raise ValueError(f"cannot sample {x.shape} on a grid of {grid.shape}")
    places = []
    # The grid names the last axis first, and runs from -1 to 1.
    for axis, size in enumerate(x.shape[2:]):
        own = moves.take(grid, np.asarray(-1 - axis), -1)
        own = scaled(own, (size - align_corners) / 2, (size - 1) / 2)
        places.append(clamp(own, 0, size - 1) if padding_mode == "border" else own)
    y = indexing.sample_at(moves.move_axis(x, 1, -1), places, mode != "nearest")
    return moves.move_axis(y, -1, 1)


@operator("AffineGrid")
def _affine_grid(theta: Tensor, size: Ints, *, align_corners: Flag = 0) -> Tensor:
    batch, _, *sizes = size
    if theta.shape != (batch, len(sizes), len(sizes) + 1):
        raise ValueError(f"{theta.shape} is no affine map for the size {size!s:.200}")
    theta = reshape(theta, (batch, *[1] * len(sizes), *theta.shape[1:]))
    y = moves.take(theta, np.asarray(-1), -1)
    for axis, count in enumerate(sizes):
        steps = cast(positions(count, axis, len(sizes) + 1), theta.dtype)
        width = 2 / max(count - align_corners, 1)
        places = scaled(steps, width, -1 if align_corners else width / 2 - 1)
        y = apply("multiply_add", places, moves.take(theta, np.asarray(-2 - axis), -1), y)
    return y


@operator("Upsample")
def _upsample(
    x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    return _resize(x, scales, mode=mode, opset=9)
