"""From frames to smaller frames, or to a vector of their channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..cells.frames import check_frame, check_sizes
from ..checks import check_choice
from ..graph import steps
from ..graph.moves import reshape
from ..graph.primitives import apply, reduce
from ..graph.scopes import Scope
from ..graph.values import Value
from .base import Layer

MODES = ("mean", "max")


class SpatialPool(Layer):
    """The "mean" or "max" of each channel over a frame: (..., height, width, channels) to
    (..., channels). With `size`, over each block of that many pixels a side, to a smaller frame.

    >>> import numpy as np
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
            input_shape=self.input_shape, mode=check_choice("mode", mode, MODES), size=block
        )

    def _build(self, x: Value, scope: Scope) -> Value:
        (height, width, channels), mode = self.input_shape, self._config["mode"]
        tall, wide = self._config["size"] or (height, width)
        blocks = reshape(x, (height // tall, tall, width // wide, wide, channels))
        y = reduce("sum" if mode == "mean" else "max", blocks, (1, 3))
        y = apply("divide", y, tall * wide) if mode == "mean" else y
        y = steps.computed(reshape(y, self.output_shape or (channels,)))
        # The output is less to copy than the input.
        return steps.clear(y) if steps.is_raw(x) else y
