"""Layer norm and batch norm."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._program import MAX_WIDTH
from ..cells.frames import check_frame
from ..checks import Arrays, check_count, check_dtype, check_flag, check_number
from ..graph.norms import RUNNING, Gains, Statistics, batch_norm, layer_norm
from ..graph.scopes import Scope
from ..graph.values import Value
from .base import Layer


class Norm(Layer):
    """y = (x − mean) / √(variance + eps) · weight + bias, with a weight for each feature.

    size: the features of a step, or a frame's (height, width, channels), whose channels it takes.
    scale, bias: whether it has the weight, which starts at 1, and the bias, which starts at 0.
    """

    dtype: np.dtype[Any]

    def __init__(
        self,
        size: int | Sequence[int],
        eps: float,
        scale: bool,
        bias: bool,
        dtype: DTypeLike,
        parameters: Mapping[str, Any] | None,
        running: Sequence[str] = (),
        **config: Any,
    ) -> None:
        self.dtype = check_dtype(dtype)
        self.input_shape = self.output_shape = check_frame(size) if np.iterable(size) else None
        step = self.input_shape or (check_count("size", size, maximum=MAX_WIDTH),)
        self.input_size = self.output_size = math.prod(step)
        super().__init__(
            size=self.input_shape or step[0],
            eps=check_number("eps", eps, minimum=1e-30),
            **config,
            scale=check_flag("scale", scale),
            bias=check_flag("bias", bias),
            dtype=self.dtype.name,
        )
        names = [*["weight"] * bool(scale), *["bias"] * bool(bias), *running]

        def initial() -> Arrays:
            return {name: np.full(step[-1], name in ("weight", "running_var")) for name in names}

        self._start(dict.fromkeys(names, step[-1:]), parameters, initial)


class LayerNorm(Norm):
    """Normalises each step by the mean and variance of its own features; see `Norm`.

    >>> LayerNorm(2)([[1.0, 3.0], [5.0, 0.0]])[0].round(3)
    array([[-1.,  1.],
           [ 1., -1.]], dtype=float32)
    """

    mixes_features = True

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        eps: float = 1e-5,
        scale: bool = True,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(size, eps, scale, bias, dtype, parameters)

    def _build(self, x: Value, scope: Scope) -> Value:
        weights = Gains(scope.owner, self._weights.arrays, x.shape[-1], self.dtype)
        return layer_norm(x, weights, self._config["eps"])


class BatchNorm(Norm):
    """Normalises each feature by its mean and variance over many steps; see `Norm`.

    `forward` takes those of its batch's own steps, without padding or masked steps. Calls and
    streams take the parameters "running_mean" and "running_var". The first `backward` of each
    `forward` moves those towards the batch's, unless they are among its `frozen`. Their gradient
    is zero, and optimisers leave them alone.

    momentum: the share of a batch in the running statistics, as in PyTorch. Keras's is 1 − this.
    unbiased: whether a batch of n steps adds its variance times n / (n − 1), as in PyTorch.
    frozen: training also takes the running statistics, and leaves them as they are.

    >>> y, _, backward = (norm := BatchNorm(1)).forward([[[1.0], [3.0]]])
    >>> grads = backward(y)[2]
    >>> y.round(3).ravel(), norm.parameters()["running_mean"]
    (array([-1.,  1.], dtype=float32), array([0.2], dtype=float32))
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        unbiased: bool = True,
        frozen: bool = False,
        scale: bool = True,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        if not 0 <= (momentum := check_number("momentum", momentum)) <= 1:
            raise ValueError(f"momentum must be from 0 to 1, got {momentum}")
        super().__init__(
            size, eps, scale, bias, dtype, parameters, RUNNING, momentum=momentum,
            unbiased=check_flag("unbiased", unbiased), frozen=check_flag("frozen", frozen),
        )  # fmt: skip

    def _build(self, x: Value, scope: Scope) -> Value:
        config = self._config
        weights = Statistics(
            scope.owner, self._weights.arrays, config["momentum"], config["unbiased"]
        )
        # `scope.live` would count this as the use that `first_only` allows.
        mask = scope.mask
        has_ended = not mask or (mask.first_only and mask.first_user is not None)
        live = mask.live if mask and not has_ended and mask.live.rows == x.rows else None
        measures = scope.mode.trains and not config["frozen"]
        node = batch_norm(x, live, weights, config["eps"], measures)
        if node.tape:
            scope.statistics.append((weights, node.tape))
        return node.output

    def _untrained(self) -> Collection[str]:
        return RUNNING
