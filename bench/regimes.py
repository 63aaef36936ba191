"""The regimes that have speed targets, and shapes that cover them."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from bench.cases import Case, Shape


class Regime(NamedTuple):
    """Cases whose ratios (a peer's time over ours) are summed up together."""

    name: str
    holds: Callable[[Case], bool]
    mean: float | None = None
    floor: float | None = None
    against: str | None = None  # None is the fastest peer.


def _is(case: Case, mode: str) -> bool:
    plain = case.dtype == "float32" and case.backend != "blas" and not case.ragged
    return plain and case.mode == mode


def _sequences(case: Case) -> bool:
    return _is(case, "inference") and not case.is_step


def _batches(case: Case) -> bool:
    return _sequences(case) and case.shape.batch > 1


def _blas(mode: str, name: str) -> list[Regime]:
    def holds(case: Case, dtype: str) -> bool:
        return (case.backend, case.dtype, case.mode, case.ragged) == ("blas", dtype, mode, False)

    def batches(case: Case) -> bool:
        return holds(case, "float32") and case.shape.batch > 1

    return [
        Regime(f"blas float64, {name}", lambda c: holds(c, "float64"), 1.5, 1.1, "pytorch"),
        Regime(f"blas float32 batches, {name}", batches, 1.3, 0.8, "pytorch"),
    ]


REGIMES = [
    Regime(
        "one streaming step, hidden ≤ 128",
        lambda c: _is(c, "inference") and c.is_stream and c.shape.hidden <= 128,
        10,
        4,
    ),
    Regime("one sequence", lambda c: _sequences(c) and c.shape.batch == 1, 2.2, 1.2),
    Regime("batches, hidden ≤ 64", lambda c: _batches(c) and c.shape.hidden <= 64, 2, 1.3),
    Regime("batches, hidden ≥ 96", lambda c: _batches(c) and c.shape.hidden >= 96, 1.2, 1.0),
    Regime("all whole-sequence inference", _sequences),
    Regime("forward + backward", lambda c: _is(c, "train"), 2.5, 1.2),
    Regime("forward + backward", lambda c: _is(c, "train"), against="pytorch"),
    Regime("ragged forward + backward", lambda c: c.ragged, 4, 2.5, "pytorch"),
    Regime(
        "fit, hidden ≤ 128", lambda c: _is(c, "fit") and c.shape.hidden <= 128, 3, 1.6, "pytorch"
    ),
    *_blas("inference", "inference"),
    *_blas("train", "forward + backward"),
]

DEFAULT_SHAPES = [
    Shape(1, 1, 8, 32),
    Shape(1, 1, 128, 128),
    Shape(1, 2048, 1, 16),
    Shape(1, 100, 16, 64),
    Shape(1, 100, 64, 128),
    Shape(1, 100, 256, 256),
    Shape(1, 50, 512, 512),
    Shape(4, 100, 128, 256),
    Shape(32, 100, 4, 32),
    Shape(32, 100, 8, 64),
    Shape(32, 100, 32, 128),
    Shape(64, 100, 128, 256),
]

# The least and greatest sizes of each family of random shapes.
_FAMILIES = [
    (Shape(1, 20, 1, 16), Shape(1, 500, 300, 512)),
    (Shape(2, 20, 1, 8), Shape(96, 200, 64, 64)),
    (Shape(2, 20, 16, 96), Shape(64, 100, 300, 128)),
    (Shape(2, 20, 16, 129), Shape(64, 100, 300, 400)),
    (Shape(1, 1, 1, 8), Shape(1, 1, 128, 128)),
]


def suits(shape: Shape, mode: str) -> bool:
    """Whether a race in this mode says anything on this shape."""
    return {
        "inference": True,
        "train": shape.time > 1,
        "ragged": shape.batch > 1,
        "fit": shape.batch > 1 and shape.hidden <= 128,
    }[mode]


def random_shapes(count: int, seed: int, mode: str) -> list[Shape]:
    """Log-uniform sizes, from each family that suits the mode in turn."""
    rng = np.random.default_rng(seed)
    families = [family for family in _FAMILIES if suits(family[1], mode)]
    return [
        Shape(*np.exp(rng.uniform(np.log(least), np.log(greatest))).round().astype(int).tolist())
        for least, greatest in islice(cycle(families), count)
    ]
