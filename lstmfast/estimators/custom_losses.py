"""A user's loss need take only outputs and targets. These give it weights and steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ..checks import Array

Function: TypeAlias = Callable[..., Any]


def takes(loss: Function, option: str) -> bool:
    parameters = inspect.signature(loss).parameters
    return option in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def with_weights(loss: Function) -> Function:
    """`loss`, with a `sample_weight`. One that has none is called for each distinct weight."""
    if takes(loss, "sample_weight"):
        return loss

    def weighted(outputs: Array, targets: Array, sample_weight: Array | None = None) -> Any:
        if sample_weight is None:
            return loss(outputs, targets)
        total, gradient = 0.0, np.zeros_like(outputs)
        order = sample_weight.argsort(kind="stable")
        for rows in np.split(order, 1 + np.flatnonzero(np.diff(sample_weight[order]))):
            share = sample_weight[rows].sum() / sample_weight.sum()
            value, part = loss(outputs[rows], targets[rows])
            total, gradient[rows] = total + share * value, share * part
        return total, gradient

    return weighted


def over_steps(loss: Function) -> Function:
    """A loss for (batch, time, ...) that gives `loss` each step with a weight as one sample."""

    def on_steps(outputs: Array, targets: Array, lengths: Array, sample_weight: Any = None) -> Any:
        weights = 1.0 * (np.arange(outputs.shape[1]) < lengths[:, None])
        if sample_weight is not None:
            weights *= sample_weight.reshape(len(weights), -1)
        live, gradient = weights > 0, np.zeros_like(outputs)
        options = {"sample_weight": weights[live]} if np.ptp(weights[live]) else {}
        value, gradient[live] = loss(outputs[live], targets[live], **options)
        return value, gradient

    return on_steps
