"""ConvLSTM and Conv2D: the LSTM and the dense layer, with convolutions for their products."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from numpy.typing import DTypeLike

from ..cells.activations import ActivationSpec
from ..cells.frames import Grid, check_frame, check_grid, check_sizes
from ..cells.wiring import LstmCell
from ..checks import check_choice, check_count, check_number
from .base import Layer, Seed
from .pointwise import Dense
from .stacks import Options, Recurrent


def _take_frames(layer: Layer, frame: tuple[int, ...], grid: Grid, channels: int) -> None:
    """Restate in frames the sizes of a layer that was set up for one pixel."""
    output = (grid.height, grid.width, channels)
    layer.input_shape, layer.input_size = frame, math.prod(frame)
    layer.output_shape = check_sizes("the output", output, ("height", "width", "channels"))
    layer.output_size = math.prod(output)
    del layer._config["input_size"]
    layer._config = {"input_shape": frame, **layer._config, "kernel_size": grid.kernel}


class ConvLSTM(Recurrent):
    """The LSTM on (batch, time, height, width, channels), with `hidden_size` channels of its own.

    Frames keep their size, with zeros beyond their edges. The state is (h, c), each (layers, batch,
    height, width, hidden). Kernels are (4 × hidden, channels, height, width), as in PyTorch. The
    options are those of `Recurrent`, but for `bidirectional`, and these of `LSTM`.

    input_shape: a frame's (height, width, channels).
    kernel_size: an odd number, or two of them for the height and the width.
    peephole: "diagonal" lets i, f and o see their own pixel's c, with a weight for each channel.

    >>> import numpy as np
    >>> y, (h, c) = ConvLSTM((12, 16, 1), 8, num_layers=2)(np.zeros((4, 10, 12, 16, 1)))
    >>> y.shape, h.shape
    ((4, 10, 12, 16, 8), (2, 4, 12, 16, 8))
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    can_quantize = False

    def __init__(
        self,
        input_shape: Sequence[int],
        hidden_size: int,
        num_layers: int = 1,
        *,
        kernel_size: int | Sequence[int] = 3,
        peephole: str | None = None,
        forget_bias: float = 1.0,
        gate_activation: ActivationSpec = "sigmoid",
        activation: ActivationSpec = "tanh",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        frame = check_frame(input_shape)
        super().__init__(frame[2], hidden_size, num_layers, **options)
        grid = check_grid(frame, kernel_size, self.hidden_size)
        if self._config.pop("bidirectional"):
            raise ValueError("bidirectional must be False in a ConvLSTM, which runs one way")
        self._config.update(
            peephole=check_choice("peephole", peephole, (None, "diagonal")),
            forget_bias=check_number("forget_bias", forget_bias),
        )
        cell = LstmCell(
            self.hidden_size,
            self._config["bias"],
            gate=self._curve("gate_activation", gate_activation),
            activation=self._curve("activation", activation),
            output_activation=self._curve("activation", activation, clipped=False),
            proj_size=0,
            forget_gate=True,
            peephole=peephole,
            peephole_gates="ifo",
            layer_norm=False,
            cell_clip=None,
            grid=grid,
        )
        _take_frames(self, frame, grid, self.hidden_size)
        self._start_cell(cell, seed, parameters, self._config["forget_bias"])


class Conv2D(Dense):
    """Convolves each frame, keeping its size: (..., height, width, in) to (..., `channels`).

    `weight` is (channels, in, height, width), as in PyTorch, and `bias` is (channels,).

    >>> import numpy as np
    >>> Conv2D((12, 16, 8), 1)(np.zeros((4, 10, 12, 16, 8)))[0].shape
    (4, 10, 12, 16, 1)
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    can_quantize = False

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: int,
        *,
        kernel_size: int | Sequence[int] = 3,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        frame, channels = check_frame(input_shape), check_count("channels", channels)
        self._grid = grid = check_grid(frame, kernel_size, channels)
        super().__init__(
            frame[2], channels, bias=bias, dtype=dtype, backend=backend, seed=seed,
            parameters=parameters,
        )  # fmt: skip
        self._config["channels"] = self._config.pop("output_size")
        _take_frames(self, frame, grid, channels)
