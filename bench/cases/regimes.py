"""The regimes that have speed targets, and fresh shapes that cover them."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from scipy.stats import qmc

from bench.cases.recurrent import CELLS, Case, Shape
from bench.contestants import ORT_INT8

Family = tuple[Shape, Shape]  # The least sizes and the greatest.

STEP = Shape(1, 1, 1, 8), Shape(1, 1, 128, 128)
SEQUENCE = Shape(1, 20, 1, 16), Shape(1, 500, 300, 512)
NARROW = Shape(2, 20, 1, 8), Shape(96, 200, 64, 64)
MIDDLING = Shape(2, 20, 16, 96), Shape(64, 100, 300, 128)
WIDE = Shape(2, 20, 16, 128), Shape(64, 100, 300, 512)
WIDE_SEQUENCE = Shape(1, 20, 16, 128), Shape(1, 200, 300, 512)


def seed_for(*purpose: Any) -> int:
    return crc32(repr(purpose).encode())


def fresh_sizes(least: Any, greatest: Any, count: int, seed: int) -> list[list[int]]:
    """Log-uniform, as a Latin hypercube: each size visits every `count`-th of its range once."""
    rng = np.random.default_rng(seed_for(seed, *least, *greatest))
    shares = qmc.LatinHypercube(len(least), seed=rng).random(count)
    return (least * np.divide(greatest, least) ** shares).round().astype(int).tolist()


def fresh_shapes(families: list[Family], count: int, seed: int) -> list[Shape]:
    """From each family in turn. Hidden sizes are by turns odd, as drawn, and a multiple of 16."""
    drawn = [
        iter(fresh_sizes(*family, len(range(k, count, len(families))), seed))
        for k, family in enumerate(families[:count])
    ]
    shapes = []
    for k in range(count):
        turn, place = divmod(k, len(families))
        shape, (least, greatest) = Shape(*next(drawn[place])), families[place]
        odd = min(shape.hidden, greatest.hidden - 1) | 1
        hidden = [odd, shape.hidden, 16 * round(shape.hidden / 16)][(turn + place) % 3]
        shapes.append(shape._replace(hidden=min(max(hidden, least.hidden), greatest.hidden)))
    return shapes


class Regime(NamedTuple):
    """Cases whose ratios (a peer's time over ours) are summed up together."""

    name: str
    mean: float
    floor: float
    against: str | None  # None is the fastest floating-point peer.
    families: list[Family]
    options: dict[str, Any]  # Of Case.
    fits: Callable[[Shape], bool] = lambda shape: shape.time > 1
    modes: tuple[str, ...] = ("inference",)

    def _cases(self, mode: str, shapes: list[Shape]) -> list[Case]:
        cases = [Case(shape, cell, mode, **self.options) for cell, shape in product(CELLS, shapes)]
        return [case for case in cases if self.against in (None, *case.peers)]

    def fresh_cases(self, count: int, seed: int) -> list[Case]:
        """Each mode has its share of `count` shapes. Regimes of the same work get the same."""
        cases, share = [], -(-count // len(self.modes))
        for mode in self.modes:
            shapes = fresh_shapes(self.families, share, seed_for(seed, mode, self.options))
            cases += self._cases(mode, shapes)
        return cases

    def holds(self, case: Case) -> bool:
        own = self._cases(case.mode, [case.shape])
        return case.mode in self.modes and self.fits(case.shape) and case in own


def _is_step(shape: Shape) -> bool:
    return shape[:2] == (1, 1) and shape.hidden <= 128


def _is_sequence(shape: Shape) -> bool:
    return shape.time > 1 and shape.batch == 1


def _is_batch(shape: Shape) -> bool:
    return shape.time > 1 and shape.batch > 1


def _is_wide(shape: Shape) -> bool:
    return shape.time > 1 and shape.hidden >= 128


_ANY, _INTEGERS, _BOTH = [NARROW, SEQUENCE, WIDE], [WIDE, WIDE_SEQUENCE], ("inference", "train")
REGIMES = {
    "step": Regime("one streaming step, hidden ≤ 128", 10, 4, None, [STEP], {}, _is_step),
    "sequence": Regime("one sequence", 2.4, 1.4, None, [SEQUENCE], {}, _is_sequence),
    "narrow": Regime(
        "batches, hidden ≤ 64", 2.4, 1.45, None, [NARROW], {},
        lambda shape: _is_batch(shape) and shape.hidden <= 64,
    ),
    "wide": Regime(
        "batches, hidden ≥ 96", 1.75, 1.1, None, [WIDE, MIDDLING], {},
        lambda shape: _is_batch(shape) and shape.hidden >= 96,
    ),
    "train": Regime("forward + backward", 3, 1.3, None, _ANY, {}, modes=("train",)),
    "mixed": Regime(
        "forward + backward, mixed, hidden ≥ 128", 1.8, 1.15, None, [WIDE], {"precision": "mixed"},
        lambda shape: _is_batch(shape) and _is_wide(shape), ("train",),
    ),
    "ragged": Regime(
        "forward + backward, ragged", 4, 2.5, "pytorch", [NARROW, WIDE], {"shortest": 1},
        modes=("train",),
    ),
    "int16": Regime(
        "int16, hidden ≥ 128", 1.8, 1.3, None, _INTEGERS, {"precision": "int16"}, _is_wide
    ),
    "int8": Regime(
        "int8, hidden ≥ 128", 2.5, 1.7, None, _INTEGERS, {"precision": "int8"}, _is_wide
    ),
    "ort-int8": Regime("int8 LSTM", 1.25, 0.95, ORT_INT8, _INTEGERS, {"precision": "int8"}),
    "fit": Regime(
        "a whole `fit`, hidden ≤ 128", 3, 1.6, "pytorch", [NARROW, MIDDLING], {},
        lambda shape: shape.hidden <= 128, ("fit",),
    ),
    "blas64": Regime(
        '`backend="blas"`, float64', 1.5, 1.1, "pytorch", _ANY,
        {"backend": "blas", "dtype": "float64"}, modes=_BOTH,
    ),
    "blas32": Regime(
        '`backend="blas"`, float32, batches', 1.3, 0.8, "pytorch", [NARROW, WIDE, MIDDLING],
        {"backend": "blas"}, _is_batch, _BOTH,
    ),
}  # fmt: skip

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


def suits(shape: Shape, mode: str) -> bool:
    """Whether a race in this mode says anything on this shape."""
    return {
        "inference": True,
        "train": shape.time > 1,
        "ragged": shape.batch > 1,
        "fit": shape.batch > 1 and shape.hidden <= 128,
    }[mode]


def random_shapes(count: int, seed: int, mode: str) -> list[Shape]:
    """From every family that suits the mode."""
    families = [SEQUENCE, NARROW, MIDDLING, WIDE, STEP]
    return fresh_shapes([family for family in families if suits(family[1], mode)], count, seed)
