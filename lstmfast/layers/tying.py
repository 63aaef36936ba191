"""An output layer whose weight is the model's embedding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._weights import Backend
from ..cells.levels import precisions_for, rounded
from ..checks import Array, Arrays, Shapes
from ..config import load_backend
from .pointwise import Affine, Dense, DenseStage
from .stage import Batch, Stage, StageBackward, StageState

NEEDS_EMBEDDING = "must be in a Sequential, after the Embedding whose weight it uses"


class TiedStage(DenseStage):
    """Names its gradients as the whole model does, since they belong to two layers."""

    def __init__(self, table: Array, names: dict[str, str], loose: LooseStage) -> None:
        self.table, self.names, arrays = table, names, {"weight": table}
        if precision := precisions_for({"weight": table.shape}, loose.quantized).get("weight"):
            arrays = rounded("weight", table, precision)
        super().__init__(arrays | loose.arrays, loose.isa, loose.backend)
        self.parameter_names = tuple(names[role] for role in ("weight", *loose.arrays))

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        y, dense_backward = super().run(x, state, batch, position, keep)
        if dense_backward is None:
            return y, None

        def backward(
            dy: Array, dstate: StageState, input_grad: bool, weight_grad: bool
        ) -> tuple[Array | None, Arrays]:
            dx, grads = dense_backward(dy, dstate, input_grad, weight_grad)
            return dx, {self.names[role]: gradient for role, gradient in grads.items()}

        return y, backward


class LooseStage(Stage):
    """Holds a TiedDense's place until a Sequential gives it the table."""

    def __init__(self, arrays: Arrays, isa: str, backend: Backend, quantized: str | None) -> None:
        self.arrays, self.isa, self.backend, self.quantized = arrays, isa, backend, quantized
        self.last: TiedStage | None = None

    def tie(self, table: Array, names: dict[str, str]) -> TiedStage:
        tied = self.last
        if tied is None or tied.table is not table or tied.names != names:
            tied = self.last = TiedStage(table, names, self)
        return tied

    def run(self, *_: Any, **__: Any) -> Any:
        raise ValueError(f"TiedDense {NEEDS_EMBEDDING}")

    for_streams = run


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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [
            LooseStage(arrays, self._isa, load_backend(self.backend, self._isa), self.quantized)
        ]

    def _as_dense(self, table: Array) -> Dense:
        return Dense(**self.config(), parameters={"weight": table, **self.parameters()})
