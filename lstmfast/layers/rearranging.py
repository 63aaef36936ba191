"""Layers without weights that models from other frameworks put around their recurrent ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..checks import Array, Arrays, check_choice, check_count
from .base import Layer
from .inputs import NEW_EPISODE
from .stage import Batch, Flow, Stage, StageBackward, StageState


class MergeStage(Stage):
    def __init__(self, width: int, mode: str) -> None:
        self.width, self.mode = width, mode

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        first, second = np.split(batch.unpadded(x), 2, axis=2)
        y = batch.empty(x, self.width, x.dtype)
        (np.multiply if self.mode == "product" else np.add)(first, second, out=y)
        slopes: list[Any] = [1.0, 1.0]
        if self.mode == "mean":
            y *= 0.5
            slopes = [0.5, 0.5]
        elif self.mode == "product" and keep:
            slopes = [second.copy(), first.copy()]

        def backward(dy: Array, *_: Any) -> tuple[Array, Arrays]:
            dy, dx = batch.unpadded(dy), batch.empty(dy, 2 * self.width, dy.dtype)
            return np.concatenate([dy * slope for slope in slopes], axis=2, out=dx), {}

        return y, backward


class FlipStage(Stage):
    flow = Flow.ALL_STEPS

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.boundaries is not None and (batch.boundaries == NEW_EPISODE).any():
            raise ValueError("resets must be None in a model with Flip, which reorders the steps")

        def flipped(array: Array) -> Array:
            out = batch.empty(array, array.shape[2], array.dtype)
            if batch.lengths is None:
                out[...] = array[:, ::-1]
            else:
                rows, steps = np.nonzero(batch.live(array))
                out.fill(0)
                out[rows, steps] = array[rows, batch.lengths[rows] - 1 - steps]
            return out

        batch.mask = batch.mask and batch.mask.flipped(flipped)
        return flipped(x), lambda dy, *_: (flipped(dy), {})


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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [MergeStage(self._config["size"], self._config["mode"])]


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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [FlipStage()]
