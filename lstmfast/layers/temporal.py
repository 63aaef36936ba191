"""A convolution along time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import DTypeLike

from .._jobs import vector_lanes
from .._program import MAX_WIDTH
from ..cells.levels import float_shapes, integers_among
from ..cells.wiring import compile_dense
from ..checks import Arrays, Shapes, as_generator, check_count
from ..config import load_backend
from ..graph import steps
from ..graph.filters import ChannelFilters, Filters, WindowMatrix, tilings_for
from ..graph.resampling import Taps
from ..graph.scopes import Scope
from ..graph.states import Declaration, StateArray
from ..graph.values import Value
from .base import Seed
from .pointwise import Affine
from .resampling import AlongTime, Padding, read_padding


class Conv1D(AlongTime, Affine):
    """A convolution along time, from (batch, time, input_size) to (batch, steps, output_size).

    The weight is (output_size, input_size / groups, kernel_size), as in PyTorch. It and the bias
    start as uniform in ±1/√(the terms of one output).

    stride: the steps from one window to the next.
    dilation: the steps from one tap of a window to the next.
    groups: the features fall into this many groups, and each output sees only its own.
    padding: the zeros around each sequence. "valid" has none. "same" gives ⌈time / stride⌉ steps,
        with any odd zero at the end. "causal" gives as many, with all the zeros in front. A number
        is for both sides, and a pair is (before, after).

    With "causal" and a stride of 1, the state is the last (kernel_size − 1) × dilation inputs, as
    (1, batch, those steps, input_size), and takes the place of the zeros.

    >>> import numpy as np
    >>> Conv1D(3, 8, 5, stride=2, padding="same")(np.zeros((4, 11, 3)))[0].shape
    (4, 6, 8)
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        kernel_size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        padding: Padding = "valid",
        bias: bool = True,
        batch_first: bool | None = None,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        quantized: str | None = None,
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self.groups = check_count("groups", groups)
        self.can_quantize = self.groups == 1
        Affine.__init__(self, input_size, output_size, bias, dtype, backend, quantized)
        widest = max(self.input_size, self.output_size)
        taps = Taps(
            check_count("kernel_size", kernel_size, maximum=MAX_WIDTH // widest),
            check_count("stride", stride, maximum=MAX_WIDTH),
            check_count("dilation", dilation, maximum=MAX_WIDTH),
        )
        padding, self._taps = read_padding(padding, taps)
        self.kernel_size = taps.size
        if self.input_size % self.groups or self.output_size % self.groups:
            raise ValueError(
                f"groups must divide input_size and output_size, {input_size} and {output_size}, "
                f"got {groups}"
            )
        self._config.update(
            kernel_size=taps.size, stride=taps.stride, dilation=taps.dilation, groups=self.groups,
            padding=padding,
        )  # fmt: skip
        self._take_layout(batch_first)
        kernel = (self.output_size, self.input_size // self.groups, taps.size)
        shapes: Shapes = {"weight": kernel} | ({"bias": kernel[:1]} if bias else {})

        def initial() -> Arrays:
            rng, bound = as_generator("seed", seed), 1 / math.sqrt(math.prod(kernel[1:]))
            return {name: rng.uniform(-bound, bound, shape) for name, shape in shapes.items()}

        self._start(shapes, parameters, initial)

    def _declare_state(self) -> Declaration:
        taps = self._taps
        if self._config["padding"] == "causal" and taps.stride == 1 and taps.span > 1:
            return StateArray(1, (taps.span - 1, self.input_size))
        return super()._declare_state()

    def _build(self, x: Value, scope: Scope) -> Value:
        arrays, size = self._weights.arrays, self.kernel_size
        roles = ("weight", "bias") if "bias" in arrays else ("weight",)
        if self.input_size == self.output_size == self.groups > 1:
            weights = ChannelFilters(scope.owner, roles, size)
            return self._slide(x, scope, x.shape, "weighted", weights)
        is_pointwise = self._taps._replace(dilation=1, is_centred=False) == Taps()
        if is_pointwise and self.groups == 1 and scope.mask is None:
            return self._dense(x, scope)
        if integers_among(arrays):
            # A window is rounded as a whole.
            shape = (size * self.input_size,)
            return self._slide(x, scope, shape, then=lambda windows: self._dense(windows, scope))
        lanes, backend = vector_lanes(self.dtype, self._isa), load_backend(self.backend, self._isa)
        tilings = tilings_for(self._taps, self.input_size, self.output_size, self.groups, lanes)
        filters = Filters(scope.owner, roles, tilings, backend, self._isa, self.input_size)
        return self._slide(x, scope, (self.output_size,), "filtered", filters)

    def _dense(self, windows: Value, scope: Scope) -> Value:
        arrays = self._weights.arrays
        program = compile_dense(
            windows.size, self.output_size, "bias" in arrays, self.dtype, self._isa, None, False,
            integers_among(arrays),
        )  # fmt: skip
        weights = WindowMatrix(
            scope.owner, program, load_backend(self.backend, self._isa), float_shapes(arrays),
            self.kernel_size,
        )  # fmt: skip
        return steps.each_step("product dense", windows, program, weights, (self.output_size,))
