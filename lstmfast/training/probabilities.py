"""Losses that take logits, on outputs that have already been through a sigmoid or a softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import losses
from ..checks import Array
from ..graph.steps import Node
from ..graph.values import Tensor, Value
from ..layers import Activation, Layer, Softmax


def plain(loss: Callable[..., Any]) -> Callable[..., Any]:
    return loss.func if isinstance(loss, functools.partial) else loss


def takes_logits(loss: Callable[..., Any]) -> bool:
    return plain(loss) in (losses.cross_entropy, losses.binary_cross_entropy, losses.ctc)


def gives_probabilities(last: Layer | None, y: Tensor | None = None) -> bool:
    """From the layer that gives an output, or else from its node."""
    if isinstance(last, Softmax):
        return not last.config()["log"]
    if isinstance(last, Activation):
        return bool(last.config()["activation"] == "sigmoid")
    # A sequence's padding is cleared last.
    while isinstance(y, Value) and (
        y.kind == "clear" or (y.primitive == "move" and y.kind != "join")
    ):
        y = y.inputs[0]
    if isinstance(y, Value) and isinstance(node := [*y.inputs, None][0], Node):
        return node.kind == "softmax" and not node.kernel.formula
    if not isinstance(y, Value) or y.primitive != "map":
        return False
    return y.kind == "sigmoid" or (y.kind == "multiply" and _is_softmax(*y.inputs))


def _is_softmax(powers: Tensor, scale: Tensor) -> bool:
    """As `reductions.softmax` builds it: exp(x) · (1 / Σ exp(x))."""
    while isinstance(scale, Value) and scale.kind in ("divide", "reshape", "sum"):
        if scale.kind == "sum":
            return scale.inputs[0] is powers and isinstance(powers, Value) and powers.kind == "exp"
        scale = scale.inputs[-1]
    return False


def through_logits(
    loss: Callable[..., Any], probabilities: Array, targets: Array, **options: Any
) -> tuple[float, Array]:
    """The loss of the logits, which are worked out again, and its gradient by the probabilities."""
    limits = np.finfo(probabilities.dtype)
    kept = np.maximum(probabilities, np.sqrt(limits.tiny))
    logits = np.log(kept)
    if plain(loss) is losses.binary_cross_entropy:
        rest = np.maximum(1 - probabilities, limits.epsneg)
        logits, kept = logits - np.log(rest), kept * rest
    value, gradient = loss(logits, targets, **options)
    return value, gradient / kept
