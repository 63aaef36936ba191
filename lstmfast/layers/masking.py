"""Steps that the input itself marks as absent, anywhere in a sequence, as Keras has them."""

from __future__ import annotations

from ..checks import check_choice, check_flag, check_number
from ..graph import steps
from ..graph.scopes import Mask, Scope
from ..graph.values import Rows, Value
from .base import Layer, Place


class Masking(Layer):
    """Makes the recurrent layers and pools after it skip the steps that equal `value`.

    A masked step is one whose features all equal `value`; they become zero. With `tokens`, the
    layer stands before an `Embedding` and looks at the ids. Prefer `lengths` for trailing padding.

    fill: what a recurrent layer gives at a masked step: its "previous" output (the initial h before
        the first), or "zeros". A stream gives that there even if a `LastPool` follows.
    first_only: the mask ends after the first level of recurrence, as in Keras 3.16.0.
    everywhere: False has only recurrent layers and means skip steps, and leaves the mask as it is
        at a `Flip`, as Keras does.

    >>> from lstmfast import GRU, Sequential
    >>> y, _ = Sequential(Masking(0.0), GRU(1, 4))([[1.0], [0.0], [2.0]])
    >>> bool((y[1] == y[0]).all())
    True
    """

    def __init__(
        self,
        value: float = 0.0,
        *,
        tokens: bool = False,
        fill: str = "previous",
        first_only: bool = False,
        everywhere: bool = True,
    ) -> None:
        self.takes_tokens = self.gives_tokens = check_flag("tokens", tokens)
        super().__init__(
            value=check_number("value", value),
            tokens=self.takes_tokens,
            fill=check_choice("fill", fill, ("previous", "zeros")),
            first_only=check_flag("first_only", first_only),
            everywhere=check_flag("everywhere", everywhere),
        )

    def _placed(self, place: Place) -> Layer:
        if place.follows_time:
            raise ValueError("must come before every layer that looks along time")
        return self

    def _build(self, x: Value, scope: Scope) -> Value:
        if x.rows < Rows.STEP:
            raise ValueError("Masking needs a time axis, and gets a value without one")
        if scope.flags:
            raise ValueError("resets and truncate must be None in a model with Masking")
        config = self._config
        live, repeats = steps.differs(x, config["value"]), config["fill"] == "previous"
        scope.mask = Mask(live, repeats, config["first_only"], config["everywhere"])
        return x if self.takes_tokens else steps.clear(x, live)
