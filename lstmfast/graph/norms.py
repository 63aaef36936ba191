"""The nodes of layer norm and batch norm, and the running statistics that training moves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._steps import BatchNormJob, LayerNormJob
from ..checks import Array, Arrays
from .steps import Flow, Kernel, Node, like
from .values import Value
from .weights import Owner, Packing, Weights

GAINS, RUNNING = ("weight", "bias"), ("running_mean", "running_var")


class Gains(Packing):
    """A row for the weight and one for the bias, which are ones and zeros if a layer has none."""

    def __init__(
        self, owner: Owner, roles: Iterable[str], width: int, dtype: np.dtype[Any]
    ) -> None:
        self.owner, self.width, self.dtype = owner, width, dtype
        self.roles = [role for role in roles if role in GAINS]
        self.names = tuple([owner.prefix + role for role in self.roles])

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        arrays, rows = snapshot[self.owner.place].arrays, np.empty((2, self.width), self.dtype)
        rows[0], rows[1] = arrays.get("weight", 1), arrays.get("bias", 0)
        return rows

    @np.errstate(all="ignore")
    def pull_back(self, prepared: Array, gradient: Array) -> Arrays:
        """The gradient has such rows, perhaps longer, for each piece of the work."""
        total = gradient[..., : self.width].sum(0, np.float64).astype(self.dtype)
        return {self.owner.prefix + role: total[GAINS.index(role)] for role in self.roles}


class Statistics(Gains):
    """After those rows, one for the running mean and one for the running variance."""

    def __init__(self, owner: Owner, arrays: Arrays, momentum: float, unbiased: bool) -> None:
        super().__init__(owner, arrays, len(arrays[RUNNING[0]]), arrays[RUNNING[0]].dtype)
        self.momentum, self.unbiased = momentum, unbiased
        self.running = tuple([owner.prefix + role for role in RUNNING])

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        arrays = snapshot[self.owner.place].arrays
        return np.array([*super().prepare(snapshot), *[arrays[role] for role in RUNNING]])

    @np.errstate(all="ignore")
    def moved(self, snapshot: Sequence[Weights], tape: Array) -> Arrays:
        """The running statistics after a batch. One row has no variance, and teaches nothing."""
        batch, count = tape[:-1].reshape(2, -1).copy(), tape[-1]
        if self.unbiased:
            batch[1] *= count / (count - 1)
        old = np.array([snapshot[self.owner.place].arrays[role] for role in RUNNING])
        new = (old + self.momentum * (batch - old)).astype(old.dtype)
        is_sound = count > 1 and np.isfinite(new).all()
        return dict(zip(self.running, new, strict=True)) if is_sound else {}


def layer_norm(x: Value, weights: Gains, epsilon: float) -> Value:
    """Over the last axis."""
    settings = epsilon, x.shape[-1]
    kernel = Kernel(LayerNormJob, settings, weights=weights, rereads=(0,), formula=epsilon)
    return Node("map layer-norm", kernel, [x], [like(x)], x.rows).output


def batch_norm(
    x: Value, mask: Value | None, weights: Statistics, epsilon: float, measures: bool
) -> Node:
    """Over the last axis. If it `measures`, it takes the batch's statistics, its tape."""
    settings = epsilon, measures, x.shape[-1]
    flow = Flow.ALL_STEPS if measures else Flow.SAME_STEP
    kernel = Kernel(BatchNormJob, settings, flow, weights, rereads=(0, 1), has_tape=measures)
    return Node("map batch-norm", kernel, [x, mask if measures else None], [like(x)], x.rows)
