from typing import Any

from .checks import Array

DESCENT: int
MOMENTUM: int
NESTEROV: int
ADAM: int

def norm(gradients: tuple[Array, ...]) -> float: ...
def zero_moments(count: int, weights: Array) -> Array: ...
def are_like(gradients: tuple[Any, ...], weights: tuple[Array, ...]) -> bool: ...
def update(
    gradients: tuple[Array, ...],
    weights: tuple[Array, ...],
    moments: tuple[Array, ...],
    counts: tuple[int, ...],
    results: list[Any],
    rule: int,
    rate: float,
    decay: float,
    shrink: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    norm_limit: float,
    gradient_limit: float,
    largest: float,
) -> None: ...
