"""The table of ONNX operators, each composed from the graph's primitives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from ..checks import Array
from ..graph import activations, convolutions, fourier, indexing, moves, ranking, reductions
from ..graph.activations import clamp, power, scaled
from ..graph.contractions import einsum, matmul
from ..graph.convolutions import Window, per_channel
from ..graph.moves import check_axis, reshape, sliced, transpose
from ..graph.primitives import apply, cast, reduce
from ..graph.reductions import affine, positions, standardize
from ..graph.reference import evaluate
from ..graph.values import Memo, Tensor, Value, spend
from . import recurrent
from .nodes import Flag, Floats, Ints, Operator

Build = TypeVar("Build", bound=Callable[..., Any])

OPERATORS: dict[str, Operator] = {}
# They read only their first input's shape, or their second input's dtype.
SHAPE_READERS = {"Shape": 0, "Size": 0, "CastLike": 1}
# The numbers of TensorProto.DataType. Narrower floats are computed as float32.
DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip


def operator(name: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        OPERATORS[name] = Operator(build)
        return build

    return register


def _operators(**builds: Callable[..., Any]) -> None:
    OPERATORS.update({name: Operator(build) for name, build in builds.items()})


# Arithmetic, comparisons and logic


def _unary(function: str) -> Callable[..., Tensor]:
    return lambda x: apply(function, x)


def _binary(function: str) -> Callable[..., Tensor]:
    return lambda a, b: apply(function, a, b)


def _folding(function: str) -> Callable[..., Tensor]:
    return lambda *xs: functools.reduce(_binary(function), xs)


def _not(x: Tensor) -> Tensor:
    return apply("equal", x, False)


def _sign(x: Tensor) -> Tensor:
    return apply("where", apply("less", 0, x), 1, apply("where", apply("less", x, 0), -1, x))


def _halves(x: Tensor, function: str) -> Tensor:
    """Half the sum or the difference of exp(x) - 1 and exp(-x) - 1."""
    return scaled(apply(function, apply("expm1", x), apply("expm1", scaled(x, -1))), 0.5)


def _arc_sine(x: Tensor) -> Tensor:
    cosine = apply("sqrt", apply("multiply", apply("subtract", 1, x), apply("add", 1, x)))
    return apply("atan", apply("divide", x, cosine))


def _area_sine(x: Tensor) -> Tensor:
    """log(|x| + √(x² + 1)), in a form that keeps small numbers' digits and does not overflow."""
    size = apply("abs", x)
    inverse = power(size, -1)
    root = apply("sqrt", apply("multiply_add", inverse, inverse, 1))
    excess = apply("divide", size, apply("add", inverse, root))
    return apply("multiply", _sign(x), apply("log1p", apply("add", size, excess)))


def _area_cosine(x: Tensor) -> Tensor:
    excess = apply("subtract", x, 1)
    root = apply("multiply", apply("sqrt", excess), apply("sqrt", apply("add", x, 1)))
    return apply("log1p", apply("add", excess, root))


def _area_tangent(x: Tensor) -> Tensor:
    return scaled(apply("subtract", apply("log1p", x), apply("log1p", scaled(x, -1))), 0.5)


_operators(
    **{name: _unary(name.lower()) for name in ("Abs", "Floor", "Round", "Sqrt", "Exp", "Log")},
    **{name: _unary(name.lower()) for name in ("Erf", "Sin", "Cos", "Atan", "Tanh", "Sigmoid")},
    Add=_binary("add"),
    Sub=_binary("subtract"),
    Mul=_binary("multiply"),
    Sum=_folding("add"),
    Min=_folding("minimum"),
    Max=_folding("maximum"),
    Mean=lambda *xs: scaled(_folding("add")(*xs), 1 / len(xs)),
    Neg=lambda x: scaled(x, -1),
    Reciprocal=lambda x: power(x, -1),
    Ceil=lambda x: scaled(apply("floor", scaled(x, -1)), -1),
    Sign=_sign,
    Tan=lambda x: apply("divide", apply("sin", x), apply("cos", x)),
    Asin=_arc_sine,
    Acos=lambda x: scaled(_arc_sine(x), -1, math.pi / 2),
    Sinh=lambda x: _halves(x, "subtract"),
    Cosh=lambda x: apply("add", _halves(x, "add"), 1),
    Asinh=_area_sine,
    Acosh=_area_cosine,
    Atanh=_area_tangent,
    Equal=_binary("equal"),
    Less=_binary("less"),
    LessOrEqual=_binary("less_equal"),
    Greater=lambda a, b: apply("less", b, a),
    GreaterOrEqual=lambda a, b: apply("less_equal", b, a),
    IsNaN=lambda x: _not(apply("equal", x, x)),
    Not=_not,
    And=_binary("minimum"),
    Or=_binary("maximum"),
    Xor=lambda a, b: _not(apply("equal", a, b)),
    Where=lambda condition, a, b: apply("where", condition, a, b),
    Identity=lambda x: x,
    CastLike=lambda x, like, *, saturate=1, round_mode="up": cast(x, like.dtype),
)


@operator("Div")
def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return apply("divide", a, b)
    if isinstance(a, Value) or isinstance(b, Value):
        return apply("trunc", apply("divide", a, b))
    # Exact even for the huge numbers that stand for the end of an axis.
    return _on_integers(np.floor_divide, evaluate(apply("subtract", a, _mod(a, b, fmod=1))), b)


@operator("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: Flag = 0) -> Tensor:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return _on_integers(np.fmod if fmod else np.mod, a, b)
    whole = apply("trunc", apply("divide", cast(a, np.float64), cast(b, np.float64)))
    # An infinite divisor leaves a finite number as it is.
    is_less = apply("equal", whole, 0)
    rest = apply("where", is_less, a, apply("subtract", a, apply("multiply", whole, b)))
    if fmod:
        return rest
    has_other_sign = apply("less", apply("multiply", _sign(rest), _sign(b)), 0)
    return apply("where", has_other_sign, apply("add", rest, b), rest)


@np.errstate(all="ignore")
def _on_integers(function: Callable[[Array, Array], Any], a: Array, b: Array) -> Array:
    spend(math.prod(np.broadcast_shapes(a.shape, b.shape)), is_known=True)
    return np.asarray(function(a, b), a.dtype)


@operator("Pow")
def _pow(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        y = _pow(cast(x, np.float64), exponent)
        # A whole result may come out a little short, and would be truncated to the one below.
        whole = apply("round", y)
        is_whole = apply(
            "less", apply("abs", apply("subtract", y, whole)), scaled(apply("abs", y), 1e-5)
        )
        return cast(apply("where", is_whole, whole, y), x.dtype)
    if isinstance(exponent, Value) or exponent.size != 1 or exponent.ndim > x.ndim:
        return apply("power", x, cast(exponent, x.dtype))
    return power(x, float(exponent.item()))


@operator("Clip")
def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return clamp(x, min, max)


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    low = apply("equal", x, -math.inf if detect_negative else math.nan)
    return apply("maximum", low, apply("equal", x, math.inf if detect_positive else math.nan))


@operator("Cast")
def _cast(
    x: Tensor,
    *,
    to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16],
    saturate: int = 1,
    round_mode: str = "up",
) -> Tensor:
    if to in (1, 10, 16):
        return x if x.dtype.kind == "f" else cast(x, np.float32)
    return cast(x, DTYPES[to])


@operator("Dropout")
def _dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Array | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode is not None and training_mode.any():
        raise ValueError("it is in training mode")
    return x, moves.expand(np.ones((), bool), x.shape)


@operator("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    def spread(numbers: Tensor) -> Tensor:
        if numbers.size == 1:
            return reshape(numbers, ())
        if block_size < 1:
            return per_channel(numbers, x.ndim + 1 - check_axis(axis, x.ndim))
        return moves.take(numbers, evaluate(positions(x.shape[axis])) // block_size, axis)

    y = cast(x, scale.dtype)
    if zero_point is not None:
        y = apply("subtract", y, cast(spread(zero_point), scale.dtype))
    return apply("multiply", y, spread(scale))


# Activations

_operators(
    Relu=activations.relu,
    PRelu=_binary("leaky"),
    Softplus=activations.softplus,
    Softsign=activations.softsign,
    HardSwish=lambda x: apply("multiply", x, activations.hard_sigmoid(x, 1 / 6, 0.5)),
    Mish=lambda x: apply("multiply", x, apply("tanh", activations.softplus(x))),
    LeakyRelu=lambda x, *, alpha=0.01: apply("leaky", x, alpha),
    Elu=lambda x, *, alpha=1.0: activations.elu(x, alpha),
    Celu=lambda x, *, alpha=1.0: activations.elu(x, alpha, alpha),
    Selu=lambda x, *, alpha=1.6732632, gamma=1.050701: scaled(activations.elu(x, alpha), gamma),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: activations.hard_sigmoid(x, alpha, beta),
    ThresholdedRelu=lambda x, *, alpha=1.0: apply("where", apply("less", alpha, x), x, 0),
    Affine=lambda x, *, alpha=1.0, beta=0.0: scaled(x, alpha, beta),
    ScaledTanh=lambda x, *, alpha=1.0, beta=1.0: recurrent.MAPS["scaled_tanh"](x, alpha, beta),
    Swish=lambda x, *, alpha=1.0: apply("multiply", x, apply("sigmoid", scaled(x, alpha))),
)


@operator("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activations.gelu(x, approximate == "tanh")


def _softmax(log: bool, x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset >= 13:
        return reductions.softmax(x, [-1 if axis is None else axis], log)
    first = check_axis(1 if axis is None else axis, x.ndim)
    return reductions.softmax(x, range(first, x.ndim), log)


_operators(Softmax=functools.partial(_softmax, False), LogSoftmax=functools.partial(_softmax, True))


# Products, convolutions and pools

_operators(MatMul=matmul)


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


_operators(
    MaxPool=functools.partial(_pool, "max"),
    AveragePool=functools.partial(_pool, "mean"),
    LpPool=functools.partial(_pool, "norm"),
    GlobalMaxPool=lambda x: reduce("max", x, range(2, x.ndim), True),
    GlobalAveragePool=lambda x: reductions.mean(x, range(2, x.ndim), True),
)


# Spectra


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
    x = _unsqueeze(x, [2]) if x.ndim == 2 else x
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
_operators(
    HannWindow=functools.partial(_cosine_window, [0.5, -0.5]),
    BlackmanWindow=functools.partial(_cosine_window, [0.42, -0.5, 0.08]),
)


# Reductions and norms


def _reduction(
    function: Callable[[Tensor, Sequence[int], bool], Tensor],
    x: Tensor,
    axes: Ints = (),
    *,
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
) -> Tensor:
    return function(x, axes if axes or noop_with_empty_axes else range(x.ndim), bool(keepdims))


def _product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Each pass multiplies one half of an axis by the other."""
    for axis in (axes := sorted({check_axis(axis, x.ndim) for axis in axes})):
        while (size := x.shape[axis]) != 1:
            spare = size % 2 if size else 2
            x = moves.pad(x, [(0, spare * (k == axis)) for k in range(x.ndim)], 1)
            x = apply("multiply", *[sliced(x, {axis: slice(k, None, 2)}) for k in (0, 1)])
    return x if keepdims or not axes else _squeeze(x, axes)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": functools.partial(reduce, "sum"),
    "Max": functools.partial(reduce, "max"),
    "Min": reductions.minimum,
    "Mean": reductions.mean,
    "Prod": _product,
    "SumSquare": reductions.sum_of_squares,
    "L1": lambda x, *how: reduce("sum", apply("abs", x), *how),
    "L2": lambda *given: apply("sqrt", reductions.sum_of_squares(*given)),
    "LogSum": lambda *given: apply("log", reduce("sum", *given)),
    "LogSumExp": reductions.log_sum_exp,
}
_operators(**{f"Reduce{k}": functools.partial(_reduction, f) for k, f in _REDUCTIONS.items()})


def _arg_extreme(
    largest: bool, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Tensor:
    return reductions.arg_extreme(x, axis, largest, bool(select_last_index), bool(keepdims))


_operators(
    ArgMax=functools.partial(_arg_extreme, True), ArgMin=functools.partial(_arg_extreme, False)
)


@operator("TopK")
def _top(
    x: Tensor, k: Ints, *, axis: int = -1, largest: Flag = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    (count,) = k
    return ranking.top(x, count, axis, bool(largest))


@operator("CumSum")
def _cumulative_sum(x: Tensor, axis: Ints, *, exclusive: Flag = 0, reverse: Flag = 0) -> Tensor:
    (along,) = axis
    flip = {along: slice(None, None, -1 if reverse else 1)}
    x = sliced(x, flip)
    x = indexing.shifted(x, along, 1) if exclusive and x.size else x
    return sliced(indexing.running_sum(x, along), flip)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    memo: Memo,
) -> Tensor:
    def fold() -> tuple[Tensor, Tensor]:
        factor = apply("divide", scale, apply("sqrt", apply("add", variance, epsilon)))
        return factor, apply("subtract", bias, apply("multiply", mean, factor))

    factor, offset = memo.made((scale, bias, mean, variance), fold)
    return affine(x, per_channel(factor, x.ndim), per_channel(offset, x.ndim))


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    batch, channels, *rest = x.shape
    grouped = reshape(x, (batch, num_groups, channels // num_groups, *rest))
    y = standardize(grouped, range(2, grouped.ndim), epsilon)[0]
    # Before opset 21 they had an entry for each group, and since then for each channel.
    scale, bias = (reshape(own, (num_groups, -1, *[1] * len(rest))) for own in (scale, bias))
    return reshape(affine(y, scale, bias), x.shape)


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _group_norm(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y, *moments = standardize(x, range(check_axis(axis, x.ndim), x.ndim), epsilon)
    return affine(y, scale, bias), *moments


@operator("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    inverse = reductions.inverse_rms(x, range(check_axis(axis, x.ndim), x.ndim), epsilon)
    return affine(apply("multiply", x, inverse), scale, None)


@operator("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = _REDUCTIONS[f"L{p}"](x, [axis], True)
    return apply("divide", x, apply("where", apply("equal", norm, 0), 1, norm))


# Shapes and moves

_operators(Size=lambda x: np.asarray(x.size, np.int64))


@operator("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@operator("ConstantOfShape")
def _filled(shape: Ints, *, value: Array | None = None) -> Tensor:
    return moves.expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Range")
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Tensor:
    first, stop, step = start.item(), limit.item(), delta.item()
    steps = evaluate(positions(max(math.ceil((stop - first) / step), 0)))
    return np.asarray(first + steps * step, start.dtype)


@operator("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: Flag = 0) -> Tensor:
    return reshape(x, shape if allowzero else [n or x.shape[k] for k, n in enumerate(shape)])


@operator("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    gone = {check_axis(k, x.ndim) for k in axes} or {k for k, n in enumerate(x.shape) if n == 1}
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"cannot squeeze the axes {sorted(gone)} of {x.shape}")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    shape = list(x.shape)
    for axis in sorted([check_axis(axis, x.ndim + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return reshape(x, shape)


@operator("Transpose")
def _transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return transpose(x, perm or range(x.ndim)[::-1])


@operator("Expand")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    return moves.expand(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile")
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return indexing.tile(x, repeats)


@operator("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return moves.concat([part for part in parts if part.shape != (0,)] or parts, axis)


@operator("Slice")
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Tensor:
    cuts, count = {}, len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        # Backwards from before the first element, ONNX still takes that element.
        size = x.shape[check_axis(axis, x.ndim)]
        cuts[axis] = slice(max(start, -size), end, step)
    return sliced(x, cuts)


@operator("Split")
def _split(
    x: Tensor, split: Ints = (), *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    size = x.shape[check_axis(axis, x.ndim)]
    if split and (min(split) < 0 or sum(split) != size or len(split) != outputs):
        raise ValueError(f"cannot split axis {axis} of {x.shape} into {split!s:.200}")
    ends = itertools.accumulate(split or [-(-size // outputs)] * outputs, initial=0)
    return [sliced(x, {axis: slice(*pair)}) for pair in itertools.pairwise(ends)]


@operator("Pad")
def _pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths, axes = [(0, 0)] * x.ndim, range(x.ndim) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[check_axis(axis, x.ndim)] = before, after
    if mode != "constant":
        return indexing.pad_from_itself(x, widths, mode)
    if isinstance(value, Value | np.ndarray):
        value = reshape(value, ()) if value.size else None
    return moves.pad(x, widths, 0 if value is None else value)


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.select(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along(x, indices, axis)


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *outer, depth = indices.shape
    if not 0 < depth <= x.ndim - batch_dims or not 0 <= batch_dims <= len(outer):
        raise ValueError(f"cannot index {x.shape} with {indices.shape}")
    coordinates = [positions(outer[k], k, len(outer)) for k in range(batch_dims)]
    coordinates += [moves.take(indices, np.asarray(k), -1) for k in range(depth)]
    return indexing.take_at(x, coordinates)


@operator("ScatterND")
def _scatter_nd(
    x: Tensor,
    indices: Array,
    updates: Tensor,
    *,
    reduction: Literal["none", "add", "mul", "max", "min"] = "none",
) -> Tensor:
    functions = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
    return indexing.put_at(x, indices, updates, functions.get(reduction))


@operator("Scatter")
@operator("ScatterElements")
def _scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add"] = "none",
) -> Tensor:
    return indexing.put_along(x, indices, updates, axis, reduction == "add")


@operator("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Tensor:
    order = [batch_axis, time_axis, *range(2, x.ndim)]
    return transpose(indexing.reverse_sequences(transpose(x, order), lengths), order)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    count, indices = int(depth.item()), _unsqueeze(cast(indices, np.int64), [axis])
    indices = apply("where", apply("less", indices, 0), apply("add", indices, count), indices)
    off, on = (moves.take(values, np.asarray(k), 0) for k in (0, 1))
    return apply("where", apply("equal", indices, positions(count, axis, indices.ndim)), on, off)


@operator("Trilu")
def _triangle(x: Tensor, k: Ints = (0,), *, upper: Flag = 1) -> Tensor:
    (diagonal,), (*_, rows, columns) = k, x.shape
    pair = (
        apply("add", positions(rows, 0, 2), min(max(diagonal, -rows), columns)),
        positions(columns),
    )
    return apply("where", apply("less_equal", *pair[:: 1 if upper else -1]), x, 0)


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, _, height, width), block = x.shape, (blocksize, blocksize)
    x = reshape(x, (batch, *((*block, -1) if mode == "DCR" else (-1, *block)), height, width))
    x = transpose(x, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, -1, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, -1, height, width))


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


_operators(**{kind: functools.partial(recurrent.build, kind) for kind in recurrent.ONNX_GATES})
