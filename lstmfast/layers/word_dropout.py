"""An embedding that hides words in training, and so learns a vector for unknown ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import Array, Arrays, as_numbers
from .base import Seed
from .embedding import Embedding, EmbeddingStage
from .stage import Batch, Stage, StageBackward, StageState

UNKNOWN = 0


class WordDropoutStage(EmbeddingStage):
    is_random = True

    def __init__(self, table: Array, rates: Array, sparse: bool) -> None:
        super().__init__(table, sparse)
        self.rates = np.broadcast_to(rates, len(table))

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.key is not None:
            self._check_range(np.array(x, order="C"), batch)
            # Drawn step by step, so that a window recomputed for backward hides the same words.
            bits = np.random.PCG64(batch.key_for(position)).advance(batch.first_step * len(x))
            draws = np.random.Generator(bits).random(x.shape[::-1]).T
            x = np.where(draws < self.rates.take(x, mode="clip"), UNKNOWN, x)
        return super().run(x, state, batch, position, keep)


class WordDropoutEmbedding(Embedding):
    """An `Embedding` whose `forward` replaces each token by id 0 with probability `p`.

    `p` is one number, or one for each id, so that rare words can be hidden more often.

    >>> layer = WordDropoutEmbedding(3, 1, [0, 0, 1], parameters={"weight": [[0], [1], [2]]})
    >>> layer([1, 2])[0].ravel(), layer.forward([1, 2])[0].ravel()
    (array([1., 2.], dtype=float32), array([1., 0.], dtype=float32))
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        p: Any = 0.1,
        *,
        std: float = 1.0,
        sparse: bool = False,
        dtype: DTypeLike = "float32",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, std=std, sparse=sparse, dtype=dtype, seed=seed,
            parameters=parameters,
        )  # fmt: skip
        rates = np.array(as_numbers("p", p), np.float64)
        if rates.shape not in ((), (self.num_embeddings,)):
            raise ValueError(
                f"p must be a number or have shape ({self.num_embeddings},), got {rates.shape}"
            )
        if not (allowed := (rates >= 0) & (rates <= 1)).all():
            raise ValueError(f"p must be from 0 to 1, got {rates[~allowed][0]}")
        rates.setflags(write=False)
        self._config["p"] = rates if rates.ndim else float(rates)

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [WordDropoutStage(arrays["weight"], self._config["p"], self.sparse)]
