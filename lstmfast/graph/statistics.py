"""Batch norm's node, and the running statistics that training moves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from .._steps import BatchNormJob
from ..checks import Array, Arrays
from .steps import Flow, Kernel, Node, like
from .values import Value
from .weights import Owner, Packing, Weights

RUNNING = ("running_mean", "running_var")


class Statistics(Packing):
    """Rows for the running mean and variance, the weight and the bias."""

    def __init__(self, owner: Owner, roles: Iterable[str], momentum: float, unbiased: bool) -> None:
        self.owner, self.momentum, self.unbiased = owner, momentum, unbiased
        self.roles = [role for role in roles if role not in RUNNING]
        self.names = tuple([owner.prefix + role for role in self.roles])
        self.running = tuple([owner.prefix + role for role in RUNNING])

    def prepare(self, snapshot: Sequence[Weights]) -> Array:
        arrays = snapshot[self.owner.place].arrays
        mean, variance = (arrays[role] for role in RUNNING)
        rows = np.empty((4, len(mean)), mean.dtype)
        rows[0], rows[1] = mean, variance
        rows[2], rows[3] = arrays.get("weight", 1), arrays.get("bias", 0)
        return rows

    @np.errstate(all="ignore")
    def pull_back(self, prepared: Array, gradient: Array) -> Arrays:
        rows = dict(zip(("bias", "weight"), gradient.astype(prepared.dtype), strict=True))
        return {name: rows[role] for name, role in zip(self.names, self.roles, strict=True)}

    @np.errstate(all="ignore")
    def moved(self, snapshot: Sequence[Weights], tape: Array) -> Arrays:
        """The running statistics after a batch. One row has no variance, and teaches nothing."""
        batch, count = tape[:-1].reshape(2, -1).copy(), tape[-1]
        if self.unbiased:
            batch[1] *= count / (count - 1)
        old = self.prepare(snapshot)[:2]
        new = (old + self.momentum * (batch - old)).astype(old.dtype)
        is_sound = count > 1 and np.isfinite(new).all()
        return dict(zip(self.running, new, strict=True)) if is_sound else {}


def batch_norm(
    x: Value, mask: Value | None, weights: Statistics, epsilon: float, measures: bool
) -> Node:
    """Over the last axis. If it `measures`, it takes the batch's statistics, its tape."""
    settings = epsilon, measures, x.shape[-1]
    flow = Flow.ALL_STEPS if measures else Flow.SAME_STEP
    kernel = Kernel(BatchNormJob, settings, flow, weights, rereads=(0, 1), has_tape=measures)
    return Node("map batch-norm", kernel, [x, mask if measures else None], [like(x)], x.rows)
