"""The work of single parts: losses, layers without a state, optimisers, the CRF, CTC decoding."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bench.cases.recurrent import Arrays, Case, Shape, Work, make_weights

LOSSES = ("mse", "mae", "huber", "quantile", "binary_cross_entropy", "cross_entropy")
LAYERS = ("softmax", "tanh", "dropout", "attention pool")  # Forward and backward.
CRF = ("crf loss", "crf decode", "crf marginals")
OPTIMIZERS = {
    "sgd": {},
    "sgd momentum": {"momentum": 0.9},
    "adam": {},
    "adam clipped": {"clip_norm": 1.0},
}
QUANTILE, DROPOUT, RATE = 0.9, 0.2, 0.01


@dataclass(frozen=True)
class PartCase(Work):
    """On (batch, time, width) numbers. An optimiser updates a two-layer LSTM of that width."""

    name: str
    batch: int
    time: int
    width: int

    builder: ClassVar = "part_variants"

    @property
    def peers(self) -> tuple[str, ...]:
        if self.name in (*LOSSES, *LAYERS):
            return "pytorch", "jax"
        return ("jax",) if self.name in CRF else ("pytorch",) * (self.name != "ctc beam_search")

    @property
    def is_random(self) -> bool:
        return self.name == "dropout"

    def weights(self) -> Arrays:
        """An optimiser's, which also serve as its gradients."""
        return make_weights(Case(Shape(1, 1, self.width, self.width, 2)))

    def data(self) -> Arrays:
        """A loss takes "y" as its targets, and a layer as its output's gradient."""
        rng, shape = np.random.default_rng(0), (self.batch, self.time, self.width)
        x, y = rng.standard_normal(shape, np.float32), rng.random(shape, np.float32)
        if self.name in ("cross_entropy", *CRF):
            y = rng.integers(self.width, size=shape[:2])
        if self.name == "attention pool":
            query = rng.standard_normal(self.width, np.float32) / self.width
            return {"x": x, "y": y[:, 0].copy(), "weight": query}
        if self.name in CRF:
            # Sums of these are exact in float32 too, so that all find the same best path.
            weight = rng.standard_normal([self.width] * 2, np.float32)
            x, weight = (np.round(1024 * values) / 1024 for values in (x, weight))
            return {"x": x, "y": y, "weight": weight}
        return {"x": x, "y": y}

    def __str__(self) -> str:
        if self.name in OPTIMIZERS:
            return f"{self.name} on 2 × {self.width} units"
        return f"{self.name} {self.batch},{self.time},{self.width}"
