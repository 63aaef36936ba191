"""Losses. Each returns its mean as a float, and the gradient of that mean with the outputs' shape.

All take:

lengths: one for each sequence, where the first two axes are (batch, time), or (time, batch) with
    `batch_first=False`. Padding may hold anything; it adds no loss and gets a zero gradient.
sample_weight: (batch,), or any leading part of the targets' shape, such as (batch, time). The mean
    is Σ weight · loss / Σ weight, and whatever has no weight is treated as padding.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from . import _ctc, _losses
from .checks import (
    Array,
    as_floats,
    as_integers,
    as_lengths,
    as_numbers,
    check_count,
    check_flag,
    check_number,
    live_steps,
    pad_targets,
)

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "ctc",
    "huber",
    "mae",
    "mse",
    "quantile",
    "softmax",
]

Result: TypeAlias = tuple[float, Array]


def mse(
    outputs: Any,
    targets: Any,
    lengths: Any = None,
    *,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """Mean squared error. `outputs` and `targets` have the same shape.

    >>> mse([1.0, 2.0], [1.0, 4.0])
    (2.0, array([ 0., -2.]))
    """
    return _pointwise(_losses.SQUARED, outputs, targets, lengths, sample_weight, batch_first)


def mae(
    outputs: Any,
    targets: Any,
    lengths: Any = None,
    *,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """Mean absolute error. `outputs` and `targets` have the same shape.

    >>> mae([1.0, 2.0], [1.0, 4.0])
    (1.0, array([ 0. , -0.5]))
    """
    return _pointwise(_losses.ABSOLUTE, outputs, targets, lengths, sample_weight, batch_first)


def huber(
    outputs: Any,
    targets: Any,
    lengths: Any = None,
    *,
    delta: float = 1.0,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """Half the squared error up to `delta`, and linear beyond. Both arrays have the same shape.

    >>> huber([1.0, 2.0], [1.0, 4.0])
    (0.75, array([ 0. , -0.5]))
    """
    delta = check_number("delta", delta, above=0)
    return _pointwise(_losses.HUBER, outputs, targets, lengths, sample_weight, batch_first, delta)


def quantile(
    outputs: Any,
    targets: Any,
    lengths: Any = None,
    *,
    quantiles: Any = 0.5,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """The pinball loss. With one number as `quantiles`, both arrays have the same shape.

    With a list of Q, `outputs` is (..., Q) and `targets` is (...) or (..., 1).

    >>> quantile([[0.0, 0.0]], [4.0], quantiles=[0.25, 0.75])
    (2.0, array([[-0.125, -0.375]]))
    """
    levels = as_numbers("quantiles", quantiles)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must be a number or a list between 0 and 1, got {quantiles}")
    if levels.ndim:
        outputs, targets = as_floats("outputs", outputs, None), as_numbers("targets", targets)
        leading = outputs.shape[:-1]
        if outputs.shape[-1:] != levels.shape or targets.shape not in (leading, (*leading, 1)):
            raise ValueError(
                f"outputs must have shape (..., {len(levels)}), one for each of the quantiles, and "
                f"targets (...) or (..., 1), got {outputs.shape} and {targets.shape}"
            )
        targets = np.broadcast_to(targets.reshape(*leading, 1), outputs.shape)
    setting = levels if levels.ndim else float(levels)
    return _pointwise(
        _losses.QUANTILE, outputs, targets, lengths, sample_weight, batch_first, setting
    )


def binary_cross_entropy(
    logits: Any,
    targets: Any,
    lengths: Any = None,
    *,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """Cross-entropy of sigmoid(logits), in nats. `targets` are from 0 to 1, in the same shape.

    >>> loss, gradient = binary_cross_entropy([0.0, 0.0], [1, 0])
    >>> round(loss, 4), gradient
    (0.6931, array([-0.25,  0.25]))
    """
    return _pointwise(_losses.LOGISTIC, logits, targets, lengths, sample_weight, batch_first)


def cross_entropy(
    logits: Any,
    targets: Any,
    lengths: Any = None,
    *,
    sample_weight: Any = None,
    batch_first: bool = True,
) -> Result:
    """Cross-entropy of softmax(logits), in nats. `logits` is (..., classes), and `targets` (...).

    >>> loss, gradient = cross_entropy([[0.0, 0.0]], [1])
    >>> round(loss, 4), gradient
    (0.6931, array([[ 0.5, -0.5]]))
    """
    logits, labels = _as_logits(logits), as_numbers("targets", targets)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if labels.shape != shape:
        hint = "; for one-hot rows, use y.argmax(-1)" if labels.shape == logits.shape else ""
        raise ValueError(
            f"targets must have shape {shape}, a class index for each row of logits "
            f"{logits.shape}, got {labels.shape}{_axis_hint(labels.shape, shape) or hint}"
        )
    weights = target_weights(shape, lengths, sample_weight, batch_first)
    if weights is not None and labels.dtype.kind != "i":
        labels = np.where(weights > 0, labels, 0)
    labels = as_integers("targets", labels)
    loss, gradient = _run(_losses.SOFTMAX, logits, labels, weights, classes)
    if math.isnan(loss):
        allowed = (labels >= 0) & (labels < classes)
        _check_targets(labels, allowed, weights, f"class indices from 0 to {classes - 1}")
    return loss, gradient


def ctc(
    logits: Any,
    targets: Any,
    lengths: Any = None,
    target_lengths: Any = None,
    blank: int = 0,
    *,
    sample_weight: Any = None,
    batch_first: bool = True,
    skipped: list[int] | None = None,
) -> Result:
    """Connectionist temporal classification: the mean over sequences of −log P(target), in nats.

    logits: (batch, time, classes). Log probabilities work too, and probabilities are refused.
    targets: a list of label sequences, or (batch, longest) in either layout with `target_lengths`.
    blank: the class that stands for no label. -1 is the last.
    sample_weight: (batch,).
    skipped: a target needs a frame for each label, and one more between equal neighbours. A
        sequence with fewer is an error, unless this list is given: then it is left out of the
        mean, and its index in the batch is appended.

    >>> round(ctc(np.zeros((1, 2, 2)), [[1]])[0], 4)  # 3 of the 4 paths spell it.
    0.2877
    """
    frames, lengths, blank = read_frames(logits, lengths, blank, batch_first)
    refuse_probabilities(frames, lengths)
    size = len(frames)
    weights = target_weights((size,), None, sample_weight, True)
    weights = np.ones(size) if weights is None else weights
    labels, counts, needed = _read_labels(targets, target_lengths, weights, frames.shape[2], blank)
    if not isinstance(skipped, list | None):
        raise TypeError(f"skipped must be a list to append to, or None, got {skipped!r:.60}")
    if short := np.flatnonzero(lengths < needed).tolist():
        if skipped is None:
            raise ValueError(
                f"sequence {short[0]} has {lengths[short[0]]} frames, but its target needs "
                f"{needed[short[0]]}: one for each label, and one between equal neighbours; "
                "pass skipped=[] to leave such sequences out"
            )
        skipped += short
        weights[short] = 0
    weights /= weights.sum() or 1
    each, gradient = _ctc.loss(
        np.ascontiguousarray(frames), lengths, labels, counts, weights, blank
    )
    return math.fsum(each * weights), gradient if batch_first else gradient.swapaxes(0, 1)


def softmax(logits: Any) -> Array:
    """Probabilities along the last axis of (..., classes).

    >>> softmax([[1.0, 1.0]])
    array([[0.5, 0.5]])
    """
    logits = _as_logits(logits)
    result = np.empty(logits.shape, logits.dtype)
    _losses.evaluate(
        _losses.SOFTMAX, logits.ravel(), None, None, result.ravel(), logits.shape[-1], 1
    )
    return result


def target_weights(
    shape: tuple[int, ...], lengths: Any, sample_weight: Any, batch_first: bool
) -> Array | None:
    """Each target's weight, in an array that broadcasts to `shape`. None if all are 1."""
    batch_axis = int(not batch_first and len(shape) > 1)
    weights = None
    if sample_weight is not None:
        weights = as_numbers("sample_weight", sample_weight).astype(np.float64)
        per_sample = shape[batch_axis : batch_axis + 1]
        if weights.shape != (shape[: weights.ndim] if weights.ndim > 1 else per_sample):
            raise ValueError(
                f"sample_weight must have shape {per_sample} or the leading axes of the targets' "
                f"{shape}, got {weights.shape}"
            )
        leading = (1, len(weights)) if batch_axis and weights.ndim == 1 else weights.shape
        weights = weights.reshape(leading + (1,) * (len(shape) - len(leading)))
    if lengths is not None:
        if len(shape) < 2:
            raise ValueError(f"lengths needs targets with batch and time axes, got shape {shape}")
        steps = shape[1 - batch_axis]
        live = live_steps(as_lengths(lengths, shape[batch_axis], steps), steps)
        live = (live.T if batch_axis else live).reshape(shape[:2] + (1,) * (len(shape) - 2))
        if weights is None:
            return live.astype(np.float64)
        weights = np.where(live, weights, 0)
    if weights is not None and not (allowed := (weights >= 0) & (weights < np.inf)).all():
        raise ValueError(f"sample_weight must be finite and at least 0, got {weights[~allowed][0]}")
    return weights


def read_frames(
    logits: Any, lengths: Any, blank: int, batch_first: bool
) -> tuple[Array, Array, int]:
    """CTC's logits as (batch, time, classes), with a length for each, and the blank's index."""
    frames, batch_first = as_floats("logits", logits, None), check_flag("batch_first", batch_first)
    if frames.ndim != 3 or not frames.shape[2]:
        axes = "batch, time" if batch_first else "time, batch"
        raise ValueError(f"logits must have shape ({axes}, classes), got {frames.shape}")
    frames = frames if batch_first else frames.swapaxes(0, 1)
    size, steps, classes = frames.shape
    lengths = np.full(size, steps) if lengths is None else as_lengths(lengths, size, steps)
    return frames, lengths, check_count("blank", blank, -classes, classes - 1) % classes


def refuse_probabilities(frames: Array, lengths: Array) -> None:
    """Taken for logits, they would be all but uniform, and give wrong results with no sign."""
    if not lengths.any() or frames.shape[2] == 1:
        return
    # Logits nearly always show themselves in one frame.
    first = frames[lengths.argmax(), 0]
    if not (first.min() >= 0 and first.max() <= 1):
        return
    live = frames[live_steps(lengths, frames.shape[1])]
    # A softmax in 16 bits sums to 1 only roughly, which a few logits could do by chance.
    tolerance = 1e-2 if live.size >= 32 else 1e-6
    if live.min() >= 0 and live.max() <= 1 and abs(live.sum(1, np.float64) - 1).max() < tolerance:
        raise ValueError(
            "logits must be logits or log probabilities, got probabilities: each frame is at least "
            "0 and sums to 1. Pass np.log of them, or leave out the model's last Softmax"
        )


def _read_labels(
    targets: Any, counts: Any, weights: Array, classes: int, blank: int
) -> tuple[Array, Array, Array]:
    """Private copies of CTC's padded targets and their lengths, and the frames that each needs."""
    targets, counts = pad_targets(targets, counts)
    labels, size = as_numbers("targets", targets), len(weights)
    if labels.ndim != 2 or len(labels) != size:
        raise ValueError(
            f"targets must be {size} label sequences, as a list or as ({size}, longest), "
            f"got shape {labels.shape}"
        )
    longest = labels.shape[1]
    counts = np.full(size, longest) if counts is None else counts
    counts = as_lengths(counts, size, longest, "target_lengths") * (weights > 0)
    live = live_steps(counts, longest)
    labels = as_integers("targets", np.where(live, labels, 0))
    allowed = (labels >= 0) & (labels < classes) & (labels != blank)
    _check_targets(labels, allowed, live, f"from 0 to {classes - 1} and not the blank, {blank}")
    repeats = (labels[:, 1:] == labels[:, :-1]) & live[:, 1:]
    return labels, counts, counts + repeats.sum(axis=1)


def _as_logits(logits: Any) -> Array:
    array = as_floats("logits", logits, None)
    if not array.ndim or not array.shape[-1]:
        raise ValueError(f"logits must have shape (..., classes), got {array.shape}")
    return array


def _pointwise(
    kind: int,
    outputs: Any,
    targets: Any,
    lengths: Any,
    sample_weight: Any,
    batch_first: bool,
    setting: float | Array = 0.0,
) -> Result:
    outputs = as_floats("logits" if kind == _losses.LOGISTIC else "outputs", outputs, None)
    targets = as_floats("targets", targets, outputs.dtype)
    if targets.shape != outputs.shape:
        raise ValueError(
            f"targets must have the shape of the outputs, {outputs.shape}, got {targets.shape}"
            + _axis_hint(targets.shape, outputs.shape)
        )
    weights = target_weights(outputs.shape, lengths, sample_weight, batch_first)
    if kind == _losses.LOGISTIC and targets.size and not 0 <= targets.min() <= targets.max() <= 1:
        _check_targets(targets, (targets >= 0) & (targets <= 1), weights, "from 0 to 1")
    return _run(kind, outputs, targets, weights, 1, setting)


def _axis_hint(given: tuple[int, ...], expected: tuple[int, ...]) -> str:
    if (*given, 1) == expected:
        return "; use y[..., None]"
    return "; use y[..., 0]" if given == (*expected, 1) else ""


def _check_targets(targets: Array, allowed: Array, weights: Array | None, expected: str) -> None:
    wrong = ~allowed if weights is None else ~allowed & (weights > 0)
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"targets must be {expected}, got {targets[index]} at index {index}")


def _run(
    kind: int,
    outputs: Array,
    targets: Array,
    weights: Array | None,
    classes: int,
    setting: float | Array = 0.0,
) -> Result:
    def for_each_target(values: Array) -> Array:
        spread = np.empty(targets.shape, outputs.dtype)
        spread[...] = values
        return spread.ravel()

    total = float(targets.size)
    if weights is not None and total:
        total = weights.sum() * (targets.size // weights.size)
    if not total:
        return 0.0, np.zeros(outputs.shape, outputs.dtype)
    shares = None if weights is None else for_each_target(weights / total)
    settings = (setting, None) if isinstance(setting, float) else (0.0, for_each_target(setting))
    gradient = np.empty(outputs.shape, outputs.dtype)
    arrays = outputs.ravel(), targets.ravel(), shares, gradient.ravel()
    return _losses.evaluate(kind, *arrays, classes, 1 / total, *settings), gradient
