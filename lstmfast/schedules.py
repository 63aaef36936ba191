"""Learning rates that change. A schedule is any function from the updates made so far to a rate."""

from __future__ import annotations

import dataclasses
import math

from .checks import check_count, check_number

__all__ = ["Cosine", "Exponential", "Step"]


@dataclasses.dataclass(frozen=True)
class _Decay:
    lr: float
    factor: float
    every: int = 1

    def __post_init__(self) -> None:
        check_number("lr", self.lr, minimum=0)
        check_number("factor", self.factor, above=0)
        check_count("every", self.every)


class Step(_Decay):
    """Starts at `lr`, and drops by `factor` after each `every` updates.

    >>> [Step(1.0, factor=0.5, every=2)(step) for step in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __call__(self, step: int) -> float:
        return self.lr * math.pow(self.factor, step // self.every)


class Exponential(_Decay):
    """Starts at `lr`, and falls smoothly, by `factor` over each `every` updates.

    >>> [Exponential(1.0, factor=0.25, every=2)(step) for step in range(3)]
    [1.0, 0.5, 0.25]
    """

    def __call__(self, step: int) -> float:
        return self.lr * math.pow(self.factor, step / self.every)


@dataclasses.dataclass(frozen=True)
class Cosine:
    """Climbs to `lr` over the first `warmup` updates, then falls along half a cosine.

    It reaches `final_lr` after `steps` updates in all, and stays there.

    >>> [Cosine(1.0, steps=4, warmup=2)(step) for step in range(6)]
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """

    lr: float
    steps: int
    warmup: int = 0
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        check_number("lr", self.lr, minimum=0)
        check_count("warmup", self.warmup, 0, check_count("steps", self.steps) - 1)
        check_number("final_lr", self.final_lr, minimum=0)

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        done = min((step - self.warmup) / (self.steps - self.warmup), 1)
        return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * done)) / 2
