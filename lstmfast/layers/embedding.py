"""Token ids to vectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import DTypeLike

from ..checks import as_generator, check_count, check_dtype, check_flag, check_number
from ..graph import steps
from ..graph.scopes import Scope
from ..graph.values import Value
from ..graph.weights import Table
from .base import Layer, Seed


class Embedding(Layer):
    """Looks up a row of `weight` for each token id. The rows start as normal with deviation `std`.

    With `sparse`, the gradient is a `RowGradient`, and optimisers move only the rows that it has,
    so that an update of a large vocabulary costs no more than one of a small one.

    >>> Embedding(100, 8)([[4, 7, 99]])[0].shape
    (1, 3, 8)
    """

    takes_tokens = True
    output_size: int

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        std: float = 1.0,
        sparse: bool = False,
        dtype: DTypeLike = "float32",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self.dtype = check_dtype(dtype)
        self.num_embeddings = check_count("num_embeddings", num_embeddings)
        self.output_size = check_count("embedding_dim", embedding_dim)
        self.sparse = check_flag("sparse", sparse)
        super().__init__(
            num_embeddings=self.num_embeddings,
            embedding_dim=self.output_size,
            std=check_number("std", std, minimum=0),
            sparse=self.sparse,
            dtype=self.dtype.name,
        )
        shape = (self.num_embeddings, self.output_size)
        self._start(
            {"weight": shape},
            parameters,
            lambda: {"weight": as_generator("seed", seed).normal(0, std, shape)},
        )

    def _build(self, x: Value, scope: Scope) -> Value:
        table = Table(scope.owner, "weight", (self.num_embeddings, self.output_size))
        scope.tables = (table,)
        scope.expect_tokens(x, self.num_embeddings)
        y = steps.look_up(x, table, scope.mode.dtype, self.sparse)
        if not self.sparse and scope.mask is None:
            scope.foldable[y] = x
        return y
