"""Layers without weights that models from other frameworks put around their recurrent ones."""

from __future__ import annotations

from ..checks import check_choice, check_count
from ..graph import steps
from ..graph.moves import sliced
from ..graph.primitives import apply
from ..graph.scopes import Scope
from ..graph.values import Value
from .base import Layer


class Merge(Layer):
    """The "sum", "mean" or "product" of two directions: (..., 2 · size) to (..., size).

    >>> Merge(2, "sum")([1.0, 2.0, 30.0, 40.0])[0]
    array([31., 42.])
    """

    mixes_features = True

    def __init__(self, size: int, mode: str = "sum") -> None:
        self.output_size = check_count("size", size)
        self.input_size = 2 * self.output_size
        super().__init__(
            size=self.output_size, mode=check_choice("mode", mode, ("sum", "mean", "product"))
        )

    def _build(self, x: Value, scope: Scope) -> Value:
        x, size, mode = steps.unpadded(x), self._config["size"], self._config["mode"]
        halves = sliced(x, {0: slice(size)}), sliced(x, {0: slice(size, None)})
        y = apply("multiply" if mode == "product" else "add", *halves)
        return steps.computed(apply("multiply", y, 0.5) if mode == "mean" else y)


class Flip(Layer):
    """Reverses each sequence's own steps. In a Sequential, `batch_first` follows the other layers.

    >>> Flip()([[[1.0], [2.0], [9.0]]], lengths=[2])[0].ravel()
    array([2., 1., 0.])
    """

    uses_time = True

    def __init__(self, *, batch_first: bool | None = None) -> None:
        super().__init__(batch_first=check_choice("batch_first", batch_first, (None, True, False)))
        self.batch_first = self._config["batch_first"] is not False

    def _direction_after(self, direction: str | None) -> str | None:
        return direction and {"forward": "reverse", "reverse": "forward"}.get(direction, "mixed")

    def _build(self, x: Value, scope: Scope) -> Value:
        if "resets" in scope.inputs:
            raise ValueError("resets must be None in a model with Flip, which reorders the steps")
        if scope.mask and scope.mask.everywhere:
            scope.mask.live = steps.flip(scope.mask.live)
        return steps.flip(x)
