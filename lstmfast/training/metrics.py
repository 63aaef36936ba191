"""Figures that `fit` reports beside the loss. Each is a mean over the targets."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import losses
from ..checks import Array, check_choice

LOSSES = ("mse", "mae", "huber", "quantile", "cross_entropy", "binary_cross_entropy", "ctc")
NAMES = ("accuracy", "rmse", *LOSSES[:-1])
Metrics: TypeAlias = Iterable[str | Callable[..., Any]] | str | Callable[..., Any]


class Metric(NamedTuple):
    """`function` is None for accuracy, which depends on what the outputs mean."""

    function: Callable[..., Any] | None
    # From the mean to the figure.
    finish: Callable[[float], float] = float


def read_metrics(given: Metrics) -> dict[str, Metric]:
    """By the names that they get in the history."""
    found = {}
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if callable(item):
            inner = item.func if isinstance(item, functools.partial) else item
            name, metric = getattr(inner, "__name__", type(inner).__name__), Metric(item)
        elif (name := check_choice("metrics", item, NAMES)) == "rmse":
            metric = Metric(losses.mse, math.sqrt)
        else:
            metric = Metric(getattr(losses, name, None))
        if name in found or name in ("loss", "lr", "seconds"):
            raise ValueError(f"metrics must each have a name of their own, got {name!r} twice")
        found[name] = metric
    return found


def accuracy(outputs: Array, targets: Array, threshold: float | None, **options: Any) -> float:
    """Of yes-or-no answers with a `threshold`, and otherwise of the class with the top score."""
    is_one_hot = outputs.shape == targets.shape
    if is_one_hot and threshold is not None:
        is_right = (outputs > threshold) == (targets > 0.5)
    elif is_one_hot:
        is_right = (outputs.argmax(-1) == targets.argmax(-1))[..., None]
    elif outputs.shape[:-1] == targets.shape:
        is_right = outputs.argmax(-1) == targets
    else:
        raise ValueError(
            f"accuracy needs targets with the outputs' shape {outputs.shape}, or without its last "
            f"axis, got {targets.shape}"
        )
    is_right = np.broadcast_to(is_right, targets.shape)
    weights = _weights(targets, options)
    return float(
        np.average(
            is_right, weights=None if weights is None else np.broadcast_to(weights, targets.shape)
        )
    )


def measured(
    function: Callable[..., Any], outputs: Array, targets: Array, options: Mapping[str, Any]
) -> float:
    """A function that lacks one of a loss's keywords gets just the targets that count, in a row."""
    taken = inspect.signature(function).parameters
    if not (options.keys() <= taken.keys() or any(p.kind == p.VAR_KEYWORD for p in taken.values())):
        if (weights := _weights(targets, options)) is not None:
            has_time = "lengths" in options or "batch_first" in options
            axes = max(1 + has_time, np.ndim(options.get("sample_weight", 0)))
            counts = weights.reshape(weights.shape[:axes]) > 0
            counts = np.broadcast_to(counts, targets.shape[:axes])
            outputs, targets = outputs[counts], targets[counts]
        options = {}
    result = function(outputs, targets, **options)
    return float(result[0] if isinstance(result, tuple) else result)


def _weights(targets: Array, options: Mapping[str, Any]) -> Array | None:
    lengths, weights = options.get("lengths"), options.get("sample_weight")
    return losses.target_weights(targets.shape, lengths, weights, options.get("batch_first", True))
