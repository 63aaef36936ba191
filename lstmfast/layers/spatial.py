"""From frames to smaller frames, or to the vectors that the other layers take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cells.frames import check_frame, check_sizes
from ..checks import Array, Arrays, check_choice
from .base import Layer
from .dropout import IdentityStage
from .pooling import MaxStage, MeanStage
from .stage import Batch, Stage, StageBackward, StageState

POOLS = {"mean": MeanStage(), "max": MaxStage()}


class SpatialStage(Stage):
    """Pools each block of pixels as if it were a sequence."""

    def __init__(self, frame: tuple[int, ...], size: tuple[int, ...], pool: Stage) -> None:
        self.pool, self.size, self.channels = pool, size, frame[2]
        self.across, self.input_size = frame[1] // size[1], math.prod(frame)
        self.width = self.input_size // math.prod(size)

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        (tall, wide), channels, leading = self.size, self.channels, x.shape[:2]
        lines = batch.unpadded(x).reshape(-1, tall, self.across, wide * channels).swapaxes(1, 2)
        blocks = np.ascontiguousarray(lines).reshape(-1, tall * wide, channels)
        y, pool_backward = self.pool.run(blocks, (), Batch(), position, keep)

        def backward(dy: Array, *_: Any) -> tuple[Array, Arrays]:
            assert pool_backward is not None
            dx = pool_backward(batch.unpadded(dy).reshape(-1, 1, channels), (), True, False)[0]
            assert dx is not None
            dx = dx.reshape(-1, self.across, tall, wide * channels).swapaxes(1, 2)
            return np.ascontiguousarray(dx).reshape(*leading, self.input_size), {}

        return y.reshape(*leading, self.width), backward


class SpatialPool(Layer):
    """The "mean" or "max" of each channel over a frame: (..., height, width, channels) to
    (..., channels). With `size`, over each block of that many pixels a side, to a smaller frame.

    >>> x = np.zeros((4, 10, 12, 16, 8))
    >>> SpatialPool((12, 16, 8))(x)[0].shape, SpatialPool((12, 16, 8), "max", size=2)(x)[0].shape
    ((4, 10, 8), (4, 10, 6, 8, 8))
    """

    input_shape: tuple[int, ...]

    def __init__(
        self,
        input_shape: Sequence[int],
        mode: str = "mean",
        *,
        size: int | Sequence[int] | None = None,
    ) -> None:
        self.input_shape = height, width, channels = check_frame(input_shape)
        self.input_size, self.output_size, block = math.prod(self.input_shape), channels, None
        if size is not None:
            block = tall, wide = check_sizes("size", size, ("height", "width"))
            if height % tall or width % wide:
                raise ValueError(f"size must divide the frame's {height} × {width}, got {size}")
            self.output_shape = (height // tall, width // wide, channels)
            self.output_size = math.prod(self.output_shape)
        super().__init__(
            input_shape=self.input_shape, mode=check_choice("mode", mode, tuple(POOLS)), size=block
        )

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        size = self._config["size"] or self.input_shape[:2]
        return [SpatialStage(self.input_shape, size, POOLS[self._config["mode"]])]


class Flatten(Layer):
    """From (..., height, width, channels) to (..., height × width × channels).

    >>> Flatten((12, 16, 8))(np.zeros((4, 10, 12, 16, 8)))[0].shape
    (4, 10, 1536)
    """

    def __init__(self, input_shape: Sequence[int]) -> None:
        self.input_shape = check_frame(input_shape)
        self.input_size = self.output_size = math.prod(self.input_shape)
        super().__init__(input_shape=self.input_shape)

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        # Stages see frames flattened already, so this only clears the padding.
        return [IdentityStage()]
