"""The work of the CTC, generation and perplexity benchmarks."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bench.cases.recurrent import Arrays, Case, Shape, Work


@dataclass(frozen=True)
class CtcCase(Work):
    """From logits to the mean loss and its gradient."""

    batch: int
    frames: int
    classes: int
    labels: int

    builder: ClassVar = "ctc_variants"

    def data(self) -> Arrays:
        """Lengths go from half the most to the most."""
        rng, shares = np.random.default_rng(0), np.linspace(0.5, 1, self.batch + 1)[1:]
        shares = rng.permutation(shares)
        return {
            "logits": rng.standard_normal((self.batch, self.frames, self.classes), np.float32),
            "targets": rng.integers(1, self.classes, (self.batch, self.labels)),
            "lengths": np.ceil(shares * self.frames).astype(int),
            "target_lengths": np.ceil(shares * self.labels).astype(int),
        }

    def __str__(self) -> str:
        return (
            f"ctc loss {self.batch} × {self.frames}, {self.classes} classes, {self.labels} labels"
        )


@dataclass(frozen=True)
class GenerationCase(Work):
    """`count` tokens after token 0, from an embedding, an LSTM and a dense layer."""

    tokens: int
    layers: int
    hidden: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    count: int = 50

    builder: ClassVar = "generation_variants"

    @property
    def is_random(self) -> bool:
        return self.temperature > 0

    @property
    def recurrent(self) -> Case:
        return Case(Shape(1, 1, self.hidden, self.hidden, self.layers))

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The embedding and the dense layer's weight."""
        shape = (2, self.tokens, self.hidden)
        return tuple(np.random.default_rng(0).standard_normal(shape, np.float32))

    def __str__(self) -> str:
        way = "top-k" if self.top_k else "top-p" if self.top_p < 1 else "sample"
        way = way if self.is_random else "greedy"
        return f"generate {self.layers} × {self.hidden}, {self.tokens} tokens, {way}"


@dataclass(frozen=True)
class PerplexityCase(GenerationCase):
    """The same model scores one text of `count` tokens."""

    builder: ClassVar = "perplexity_variants"

    def text(self) -> np.ndarray:
        return np.random.default_rng(1).integers(self.tokens, size=self.count)

    def __str__(self) -> str:
        return f"perplexity {self.layers} × {self.hidden}, {self.tokens} tokens, {self.count} steps"
