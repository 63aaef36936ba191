"""Pooling with weights, and several poolings side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._cross_attention import Attention
from ..checks import Array, Arrays, Shapes, check_choice, check_choices, check_count, check_dtype
from .pooling import LastStage, MaxStage, MeanStage, Pool, PoolStage
from .stage import Batch, Stage, StageBackward, StageState

POOLINGS = ("last", "mean", "max", "attention")


class AttentionStage(PoolStage):
    parameter_names = ("query",)

    def __init__(self, query: Array) -> None:
        self.query = query

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.mask is not None and batch.mask.everywhere:
            return batch.mask.run(self, x, state, batch, position, keep)
        y, shares = np.zeros((len(x), x.shape[2]), x.dtype), np.zeros(x.shape[:2], x.dtype)
        # Each sequence has one target, and its steps are both the keys and the values.
        kept, spans = x.copy() if keep else x, (np.arange(len(x)), np.ones(len(x), np.intp))
        attention, queries = Attention(kept, kept, None, batch.lengths, None), y + self.query
        attention.run(queries, shares, y, *spans)
        if not keep:
            return y[:, None], None

        def backward(dy: Array, *_: Any) -> tuple[Array, Arrays]:
            dx = batch.empty(kept, kept.shape[2], kept.dtype)
            dx.fill(0)
            dqueries = attention.backward(queries, shares, dy[:, 0], *spans, dx)[0]
            with np.errstate(all="ignore"):
                return dx, {"query": dqueries.sum(0, np.float64).astype(dx.dtype)}

        return y[:, None], backward


class JoinedStage(PoolStage):
    def __init__(self, parts: list[Stage], input_size: int) -> None:
        self.parts, self.width = parts, len(parts) * input_size
        self.parameter_names = tuple(name for part in parts for name in part.parameter_names)

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        ys, backwards = zip(
            *(part.run(x, state, batch, position, keep) for part in self.parts), strict=True
        )
        width = x.shape[2]

        def backward(dy: Array, *options: Any) -> tuple[Array, Arrays]:
            dx, grads = backwards[0](dy[..., :width], *options)
            for index, part in enumerate(backwards[1:], 1):
                own_dx, own_grads = part(dy[..., index * width : (index + 1) * width], *options)
                dx += own_dx
                grads |= own_grads
            return dx, grads

        return np.concatenate(ys, axis=2), backward


class JoinedPool(Pool):
    """Any of "last", "mean", "max" and "attention" side by side: (batch, kinds × input_size).

    "last" needs the `direction` of `LastPool`, and "attention" has the weight of `AttentionPool`.

    >>> JoinedPool(1, ("mean", "max"))([[[1.0], [3.0], [9.0]]], lengths=[2])[0]
    array([[2., 3.]], dtype=float32)
    """

    input_size: int

    def __init__(
        self,
        input_size: int,
        kinds: str | Sequence[str] = ("mean", "max"),
        *,
        direction: str | None = None,
        batch_first: bool | None = None,
        dtype: DTypeLike = "float32",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(batch_first=batch_first)
        self.input_size = check_count("input_size", input_size)
        self.kinds = check_choices("kinds", kinds, POOLINGS)
        directions = ("forward", "reverse", "both", *([] if "last" in self.kinds else [None]))
        self.direction = check_choice("direction", direction, directions)
        self.dtype, self.output_size = check_dtype(dtype), len(self.kinds) * self.input_size
        self._config.update(
            input_size=self.input_size,
            kinds=self.kinds,
            direction=self.direction,
            dtype=self.dtype.name,
        )
        shapes: Shapes = {"query": (self.input_size,)} if "attention" in self.kinds else {}
        self._start(shapes, parameters, lambda: {k: np.zeros(shape) for k, shape in shapes.items()})

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        last = LastStage(self.direction or "forward")
        stages: dict[str, Stage] = {"last": last, "mean": MeanStage(), "max": MaxStage()}
        if arrays:
            stages["attention"] = AttentionStage(arrays["query"])
        return [JoinedStage([stages[kind] for kind in self.kinds], self.input_size)]


class AttentionPool(JoinedPool):
    """The mean of each sequence's steps, weighted by softmax(x · query) over time.

    The weight `query`, (input_size,), starts at zero, which gives the plain mean.

    >>> AttentionPool(1, parameters={"query": [50.0]})([[[1.0], [3.0], [2.0]]])[0]
    array([[3.]], dtype=float32)
    """

    def __init__(
        self,
        input_size: int,
        *,
        batch_first: bool | None = None,
        dtype: DTypeLike = "float32",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            input_size, "attention", batch_first=batch_first, dtype=dtype, parameters=parameters
        )
        del self._config["kinds"], self._config["direction"]
