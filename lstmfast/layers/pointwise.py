"""Layers that treat each step alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._program import MAX_WIDTH
from ..cells.activations import LAYER_ACTIVATIONS, ActivationSpec, check_activation
from ..cells.frames import Grid
from ..cells.levels import float_shapes, integers_among
from ..cells.wiring import compile_dense
from ..checks import (
    Arrays,
    Shapes,
    as_generator,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
)
from ..config import BACKENDS, load_backend
from ..graph import steps
from ..graph.scopes import Scope
from ..graph.values import Value
from ..graph.weights import Matrices, Table
from .base import Layer, Place, Seed


class Affine(Layer):
    """The settings of a dense layer, whether or not it owns its weight."""

    mixes_features = True
    can_quantize = True
    dtype: np.dtype[Any]
    input_size: int
    output_size: int
    # Where this is a convolution.
    _grid: Grid | None = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool,
        dtype: DTypeLike,
        backend: str,
        quantized: str | None,
    ) -> None:
        self.dtype = check_dtype(dtype)
        self.input_size = check_count("input_size", input_size, maximum=MAX_WIDTH)
        self.output_size = check_count("output_size", output_size, maximum=MAX_WIDTH)
        self.backend = check_choice("backend", backend, BACKENDS)
        super().__init__(
            input_size=self.input_size,
            output_size=self.output_size,
            bias=check_flag("bias", bias),
            dtype=self.dtype.name,
            backend=self.backend,
        )
        self._take_precision(quantized)

    def _product(
        self, x: Value, scope: Scope, table: Table | None = None, precision: str | None = None
    ) -> Value:
        """With an embedding's `table`, that is the weight, rounded to any `precision`."""
        arrays, grid, shape = self._weights.arrays, self._grid, self.output_shape
        shape, inputs = shape or (self.output_size,), x.shape[-1]
        # Patches of the narrower side are less to move, and waste fewer lanes.
        folds = grid is not None and shape[-1] < inputs and math.prod(grid.kernel) > 1
        tied = (("weight", np.dtype(precision).itemsize),) if precision else ()
        program = compile_dense(
            inputs, shape[-1], "bias" in arrays, self.dtype, self._isa, grid, folds,
            integers_among(arrays) + tied,
        )  # fmt: skip
        weights = Matrices(
            scope.owner, program, load_backend(self.backend, self._isa), float_shapes(arrays),
            grid=grid, folds=folds, table=table, precision=precision,
        )  # fmt: skip
        name = "product convolution" if grid else "product dense"
        return steps.each_step(name, x, program, weights, shape)


class Dense(Affine):
    """y = x · weightᵀ + bias over the last axis. Both start as uniform in ±1/√input_size.

    >>> Dense(8, 2)(np.zeros((4, 10, 8)))[0].shape
    (4, 10, 2)
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        quantized: str | None = None,
        seed: Seed = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(input_size, output_size, bias, dtype, backend, quantized)
        kernel, self._takes_last_axis = self._grid.kernel if self._grid else (), not self._grid
        shapes: Shapes = {"weight": (self.output_size, self.input_size, *kernel)}
        if bias:
            shapes["bias"] = (self.output_size,)

        def initial() -> Arrays:
            rng, bound = as_generator("seed", seed), 1 / math.sqrt(math.prod(shapes["weight"][1:]))
            return {name: rng.uniform(-bound, bound, shape) for name, shape in shapes.items()}

        self._start(shapes, parameters, initial)

    def _build(self, x: Value, scope: Scope) -> Value:
        if self._grid:
            return self._product(x, scope)
        return steps.each_row(x, lambda row: self._product(row, scope))


class Activation(Layer):
    """Applies "sigmoid", "tanh", "relu", "softsign", "linear", "elu", "selu", "gelu", "gelu_tanh",
    "silu" or "softplus" to each feature.

    A tuple gives a curve its numbers: ("hard_sigmoid", slope=0.2, offset=0.5), ("leaky_relu",
    slope=0.01), ("elu", alpha=1), ("linear", scale, offset), or ("scaled_tanh", a, b) for
    a · tanh(b · x).

    >>> Activation("relu")([-1.0, 2.0])[0]
    array([0., 2.])
    """

    def __init__(self, activation: ActivationSpec) -> None:
        spec, self._curve = check_activation("activation", activation, LAYER_ACTIVATIONS)
        super().__init__(activation=spec)

    def _build(self, x: Value, scope: Scope) -> Value:
        return steps.activation(x, self._curve)


class Softmax(Layer):
    """Probabilities over the last axis, or with `log` their logarithms. Losses take the logits.

    >>> Softmax()([0.0, 0.0])[0]
    array([0.5, 0.5])
    """

    mixes_features = True

    def __init__(self, *, log: bool = False) -> None:
        super().__init__(log=check_flag("log", log))

    def _placed(self, place: Place) -> Layer:
        if place.gets_frames:
            raise ValueError("gets frames; losses.softmax takes it over their channels")
        return self

    def _build(self, x: Value, scope: Scope) -> Value:
        return steps.softmax(x, self._config["log"])
