"""Pooling with weights, and several poolings side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import Shapes, check_choice, check_choices, check_count, check_dtype
from ..graph import steps
from ..graph.moves import concat
from ..graph.scopes import Scope
from ..graph.values import Value
from ..graph.weights import Vector
from .pooling import Pool, pooled

POOLINGS = ("last", "mean", "max", "attention")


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

    def _build(self, x: Value, scope: Scope) -> Value:
        query = Vector(scope.owner, "query", (self.input_size,))
        parts = [
            steps.attend(x, scope.live(always=False), query).output
            if kind == "attention"
            else pooled(kind, x, scope, self.direction)
            for kind in self.kinds
        ]
        return steps.computed(concat(parts, 0))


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
