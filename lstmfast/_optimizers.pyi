from .checks import Array

DESCENT: int
MOMENTUM: int
NESTEROV: int
ADAM: int

def norm(gradients: tuple[Array, ...]) -> float: ...
def update(
    gradients: tuple[Array, ...],
    weights: tuple[Array, ...],
    moments: tuple[Array, ...],
    counts: tuple[int, ...],
    results: list[Array],
    rule: int,
    rate: float,
    decay: float,
    shrink: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    gradient_scale: float,
    gradient_limit: float,
) -> None: ...
