"""Weights of a user's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import as_numbers, check_count, check_dtype
from ..graph.scopes import Scope
from ..graph.values import Value, placeholder
from ..symbols.nodes import LAYER, Carried
from ..symbols.symbol import Symbol, Timing, check_name, new_call
from .base import Layer, State


class Weight(Layer):
    """What holds a `Parameter` among a graph's layers. It gives its "weight" for each sequence."""

    pools = True
    dtype: np.dtype[Any]

    def __init__(
        self, shape: Sequence[int], *, dtype: DTypeLike = "float32", parameters: Mapping[str, Any]
    ) -> None:
        self.dtype = check_dtype(dtype)
        sizes = tuple([check_count("each size of a parameter", size) for size in shape])
        super().__init__(shape=sizes, dtype=self.dtype.name)
        self._start({"weight": sizes}, parameters, dict)

    def _build(self, x: Value, scope: Scope) -> Value:
        return scope.parameter("weight", self._config["shape"])

    def _on_symbols(self, x: Any, state: State, name: str | None) -> tuple[Symbol, State]:
        call = new_call(LAYER, (), {"name": check_name(name) or "parameter"}, self)
        example = Carried(placeholder("weight", self._config["shape"], self.dtype))
        return Symbol(call, 0, example, Timing(), has_batch=False), None


class Parameter(Symbol):
    """A symbol whose numbers are trained, starting from `value`. It has no batch axis.

    In a `Graph` it goes by `name + ".weight"`. Each graph that uses it shares its present `value`.

    >>> import lstmfast as lf
    >>> x, scale = lf.Input((None, 2)), Parameter([1.0, 10.0], name="scale")
    >>> lf.Graph(x, x * scale).parameters()
    {'scale.weight': array([ 1., 10.], dtype=float32)}
    """

    def __init__(
        self, value: Any, *, name: str | None = None, dtype: DTypeLike = "float32"
    ) -> None:
        array = as_numbers("value", value)
        self._layer = Weight(array.shape, dtype=dtype, parameters={"weight": array})
        vars(self).update(vars(self._layer._on_symbols(None, None, name)[0]))

    @property
    def value(self) -> np.ndarray[Any, Any]:
        """Its numbers now, read-only."""
        return self._layer.parameters()["weight"]
