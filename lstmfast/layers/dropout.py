"""Dropout as a layer."""

from __future__ import annotations

from ..checks import check_flag, check_number
from ..graph.scopes import Scope
from ..graph.values import Value
from .base import Layer


class Dropout(Layer):
    """In `forward`, zeroes each feature with probability `p` and scales the rest by 1 / (1 − p).

    With `variational`, a sequence has the same mask at every step.

    >>> Dropout(0.5)([[1.0, 2.0]])[0]
    array([[1., 2.]])
    """

    def __init__(self, p: float = 0.5, *, variational: bool = False) -> None:
        super().__init__(
            p=check_number("p", p, minimum=0, below=1),
            variational=check_flag("variational", variational),
        )

    def _build(self, x: Value, scope: Scope) -> Value:
        return scope.dropped(x, self._config["p"], self._config["variational"])
