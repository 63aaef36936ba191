"""An embedding that hides words in training, and so learns a vector for unknown ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import Array, as_numbers
from ..graph.scopes import Scope
from ..graph.values import Value, placeholder
from .base import Seed
from .embedding import Embedding

UNKNOWN = 0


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

    def _build(self, x: Value, scope: Scope) -> Value:
        if not scope.mode.trains:
            return super()._build(x, scope)
        rates, salt = np.broadcast_to(self._config["p"], self.num_embeddings), scope.salt()

        def hide(tokens: Array, key: int) -> Array:
            draws = np.random.default_rng((key + salt) % 2**64).random(tokens.shape[::-1]).T
            chances = rates.take(tokens.astype(np.intp, copy=False), mode="clip")
            return np.where(draws < chances, UNKNOWN, tokens)

        scope.drawn[hidden := placeholder("hidden", x.shape, x.dtype, x.rows)] = x, hide
        return super()._build(hidden, scope)
