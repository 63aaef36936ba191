"""From a sequence to one row: (batch, time, features) to (batch, features)."""

from __future__ import annotations

from ..checks import check_choice
from ..graph import steps
from ..graph.moves import concat, reshape, sliced
from ..graph.scopes import Scope
from ..graph.values import Value
from .base import Layer, Place


def pooled(kind: str, x: Value, scope: Scope, direction: str | None = None) -> Value:
    """The "mean" or the "max" over time, or the "last" step of features of this direction."""
    mask = scope.live(always=kind == "mean")
    if kind != "last":
        return steps.pool(kind, x, mask)
    if direction != "both":
        return steps.end("first" if direction == "reverse" else "last", x, mask)
    if x.size % 2:
        raise ValueError(f"x must have an even width to hold both directions, got {x.size}")
    flat, half = reshape(x, (x.size,)), x.size // 2
    halves = {"last": sliced(flat, {0: slice(half)}), "first": sliced(flat, {0: slice(half, None)})}
    ends = [steps.end(which, steps.computed(own), mask) for which, own in halves.items()]
    return steps.computed(reshape(concat(ends, 0), x.shape))


class Pool(Layer):
    """An empty sequence gives zeros. In a Sequential, `batch_first` follows the other layers."""

    uses_time = pools = True

    def __init__(self, *, batch_first: bool | None = None) -> None:
        super().__init__(batch_first=check_choice("batch_first", batch_first, (None, True, False)))
        self.batch_first = self._config["batch_first"] is not False


class MeanPool(Pool):
    """The mean over each sequence's own steps.

    >>> MeanPool()([[[1.0], [3.0], [9.0]]], lengths=[2])[0]
    array([[2.]])
    """

    def _build(self, x: Value, scope: Scope) -> Value:
        return pooled("mean", x, scope)


class MaxPool(Pool):
    """Each feature's maximum over each sequence's own steps.

    >>> MaxPool()([[[1.0], [3.0], [9.0]]], lengths=[2])[0]
    array([[3.]])
    """

    def _build(self, x: Value, scope: Scope) -> Value:
        return pooled("max", x, scope)


class LastPool(Pool):
    """The step at which the features' `direction` ends: "forward", "reverse", or "both" for the
    two halves of a bidirectional output. In a Sequential it follows the recurrent layer before it.

    >>> LastPool("both")([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]], lengths=[2])[0]
    array([[3., 2.]])
    """

    def __init__(self, direction: str | None = None, *, batch_first: bool | None = None) -> None:
        super().__init__(batch_first=batch_first)
        self.direction = check_choice("direction", direction, (None, "forward", "reverse", "both"))
        self._config["direction"] = self.direction

    def _placed(self, place: Place) -> Layer:
        if self.direction is not None:
            return self
        if place.direction == "mixed":
            raise ValueError(
                "gets features that mix both directions: pool before the Dense layer, or give it "
                "a direction"
            )
        return LastPool(place.direction, batch_first=self._config["batch_first"])

    def _build(self, x: Value, scope: Scope) -> Value:
        # In a stream, each step in turn is the last one.
        if scope.mode.streams and self.direction in (None, "forward"):
            return x
        return pooled("last", x, scope, self.direction)
