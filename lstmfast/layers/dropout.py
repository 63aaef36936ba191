"""Dropout, as a layer and between the levels of a stack."""

from __future__ import annotations

from .. import _rowwise
from ..checks import Array, Arrays, check_flag, check_number
from .base import Layer
from .stage import Batch, Stage, StageBackward, StageState, StepPlan


class DropoutStage(Stage):
    def __init__(self, rate: float, variational: bool) -> None:
        self.rate, self.variational, self.is_random = rate, variational, rate > 0

    def plan_step(self, plan: StepPlan, state: StageState) -> bool:
        return True

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        rate, key = (0.0, 0) if batch.key is None else (self.rate, batch.key_for(position))

        def drop(array: Array) -> Array:
            # Only a model's first stage can meet padding that is not zero yet.
            if rate == 0 and (batch.lengths is None or position):
                return array
            out = batch.empty(array, array.shape[2], array.dtype)
            _rowwise.drop(array, batch.lengths, out, rate, key, self.variational, batch.first_step)
            return out

        return drop(x), lambda dy, dstate, input_grad, _: (drop(dy) if input_grad else None, {})


class IdentityStage(DropoutStage):
    """Hands its input on, with zeros for padding."""

    def __init__(self) -> None:
        super().__init__(0, False)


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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [DropoutStage(self._config["p"], self._config["variational"])]
