"""Token ids to vectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _rowwise
from ..checks import (
    Array,
    Arrays,
    as_generator,
    check_count,
    check_dtype,
    check_flag,
    check_number,
    check_tokens,
)
from .base import Layer, Seed
from .cell_stage import CellStage
from .folding import FoldedCellStage, is_worth_folding
from .sparse import RowGradient
from .stage import Batch, Stage, StageBackward, StageState, StepPlan


class EmbeddingStage(Stage):
    parameter_names = ("weight",)

    def __init__(self, table: Array, sparse: bool = False) -> None:
        self.table, self.width, self.sparse = table, table.shape[1], sparse

    def plan_step(self, plan: StepPlan, state: StageState) -> bool:
        plan.table = self.table
        plan.x = plan.y = np.zeros((len(plan.y), 1, self.width), self.table.dtype)
        return True

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        tokens = np.array(x, order="C")
        self._check_range(tokens, batch)
        y = batch.empty(x, self.width, self.table.dtype)
        _rowwise.look_up(self.table, tokens, batch.lengths, y)

        def backward(
            dy: Array, dstate: StageState, _: bool, weight_grad: bool
        ) -> tuple[None, Arrays]:
            if not weight_grad:
                return None, {}
            return None, {"weight": self._gradient(tokens, batch, dy)}

        return y, backward

    def _gradient(self, tokens: Array, batch: Batch, dy: Array) -> Any:
        rows = np.unique(tokens[batch.live(tokens)]) if self.sparse else None
        values = np.zeros((len(self.table if rows is None else rows), self.width), self.table.dtype)
        if len(values):
            places = tokens if rows is None else rows.searchsorted(tokens)
            _rowwise.add_to_table(values, places, batch.lengths, dy)
        return values if rows is None else RowGradient(rows, values, self.table.shape)

    def _check_range(self, tokens: Array, batch: Batch) -> None:
        check_tokens("x", tokens, len(self.table), batch.lengths, batch.first_step)


class FoldingStage(EmbeddingStage):
    """An embedding that does nothing but look up, so that the cell after it can do that instead."""

    folded: tuple[Stage, Stage] | None = None

    def fuse(self, following: Stage, rows: int) -> tuple[Stage, Stage]:
        folded = self.folded
        if folded is None or folded[0] is not following:
            if type(following) is not CellStage or not is_worth_folding(
                self.table, following, rows
            ):
                return self, following
            folded = self.folded = following, FoldedCellStage(following, self.table)
        return TokenStage(self.table), folded[1]


class TokenStage(EmbeddingStage):
    """What is left of an embedding that is folded into the next stage: it hands the ids on."""

    def plan_step(self, plan: StepPlan, state: StageState) -> bool:
        ids = np.arange(len(self.table), dtype=self.table.dtype)[:, None]
        return EmbeddingStage(ids).plan_step(plan, state)

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        self._check_range(x, batch)
        return x.astype(self.table.dtype)[..., None], lambda d_table, *_: (
            None,
            {"weight": d_table},
        )


class Embedding(Layer):
    """Looks up a row of `weight` for each token id. The rows start as normal with deviation `std`.

    With `sparse`, the gradient is a `RowGradient`, and optimisers move only the rows that it has,
    so that an update of a large vocabulary costs no more than one of a small one.

    >>> Embedding(100, 8)([[4, 7, 99]])[0].shape
    (1, 3, 8)
    """

    takes_tokens = True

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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        table = arrays["weight"]
        return [EmbeddingStage(table, sparse=True) if self.sparse else FoldingStage(table)]
