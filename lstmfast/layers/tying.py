"""An output layer whose weight is the model's embedding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..cells.levels import can_round
from ..checks import Array, Shapes
from ..graph.scopes import Scope
from ..graph.values import Value
from .pointwise import Affine, Dense

NEEDS_EMBEDDING = "must be in a Sequential or a Graph, after the Embedding whose weight it uses"


class TiedDense(Affine):
    """A `Dense` layer whose weight is that of the `Embedding` at the start of its `Sequential`.

    It maps (..., embedding_dim) to a logit for each token, and owns only a bias, which starts at
    zero. The table is one parameter, and its gradient is the sum over both uses. Start it small
    (`std=0.1`), or the first logits are large.

    >>> from lstmfast import LSTM, Embedding, Sequential
    >>> model = Sequential(Embedding(65, 32, std=0.1), LSTM(32, 32), TiedDense(32, 65))
    >>> model([1, 2, 3])[0].shape, list(model[2].parameters())
    ((3, 65), ['bias'])
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        quantized: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(input_size, output_size, bias, dtype, backend, quantized)
        shapes: Shapes = {"bias": (self.output_size,)} if bias else {}
        self._start(shapes, parameters, lambda: dict.fromkeys(shapes, np.zeros(output_size)))

    def _build(self, x: Value, scope: Scope) -> Value:
        shape = self.output_size, self.input_size
        tables = {table.names: table for table in scope.tables if table.shape == shape}
        if len(tables) != 1:
            cause = f"fits the weights of {len(tables)} embeddings" if tables else NEEDS_EMBEDDING
            raise ValueError(f"TiedDense {cause}")
        precision = self.quantized if can_round(shape) else None
        return self._product(x, scope, tables.popitem()[1], precision)

    def _as_dense(self, table: Array) -> Dense:
        return Dense(**self.config(), parameters={"weight": table, **self.parameters()})
