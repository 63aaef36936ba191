from .checks import Array

SQUARED: int
ABSOLUTE: int
HUBER: int
QUANTILE: int
LOGISTIC: int
SOFTMAX: int

def evaluate(
    kind: int,
    outputs: Array,
    targets: Array | None,
    weights: Array | None,
    gradient: Array,
    classes: int,
    uniform_weight: float,
    setting: float = 0,
    settings: Array | None = None,
) -> float: ...
