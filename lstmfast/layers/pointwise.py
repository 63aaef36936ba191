"""Layers that treat each step alone. To the engine they are cells without a state."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._engine import Pass
from .._program import MAX_WIDTH, Program
from .._weights import PACKED, Backend, PackedWeights
from ..cells.activations import ActivationSpec, check_activation
from ..cells.frames import Grid, as_kernel, as_matrix
from ..cells.levels import Integers, float_shapes, in_words, integers_among
from ..checks import (
    Array,
    Arrays,
    Shapes,
    as_generator,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
)
from ..config import BACKENDS, load_backend
from .base import Layer, Place, Seed
from .stage import Batch, Recipe, Stage, StageBackward, StageState

Settings: TypeAlias = tuple[tuple[str, Any], ...]


@functools.lru_cache(maxsize=256)
def _compile_dense(
    inputs: int,
    outputs: int,
    bias: bool,
    dtype: np.dtype[Any],
    isa: str,
    grid: Grid | None,
    folds: bool,
    integers: Integers,
) -> Program:
    p = Program(dtype, isa, inputs, 0, grid, integers)
    y = p.sums(outputs)
    p.product(p.input, "weight", y, p.vector("bias", outputs) if bias else 0, folds=folds)
    return p.finish(y)


@functools.lru_cache(maxsize=256)
def _compile_equation(
    name: str, settings: Settings, width: int, dtype: np.dtype[Any], isa: str
) -> PackedWeights:
    p = Program(dtype, isa, width)
    y = p.value(width, kept=True)
    p.phase(width)
    p.equation(name, p.input, y, **dict(settings))
    return PackedWeights(p.finish(y), {}, PACKED)


class StatelessStage(Stage):
    grid: Grid | None = None
    folds = False

    def weights_for(self, width: int, dtype: np.dtype[Any]) -> PackedWeights:
        raise NotImplementedError

    def as_pass(self, x: Array) -> Recipe:
        weights = self.weights_for(x.shape[2], x.dtype)
        return weights.program, (weights,), (False,), False

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        input_size, dtype = x.shape[2], x.dtype
        weights = self.weights_for(input_size, dtype)
        # With each step as a sequence of its own, threads can share even one long sequence.
        flat = (
            batch.lengths is None
            and (x.swapaxes(0, 1) if batch.time_major else x).flags.c_contiguous
        )

        def rows(array: Array) -> Array:
            if not flat:
                return array
            return (array.swapaxes(0, 1) if batch.time_major else array).reshape(
                -1, 1, array.shape[2]
            )

        y = batch.empty(x, self.width or input_size, dtype)
        done = Pass(
            weights.program,
            (weights,),
            (False,),
            rows(x),
            rows(y),
            (),
            batch.lengths,
            None,
            None,
            keep,
        ).run()
        if not keep:
            return y, None

        def backward(
            dy: Array, dstate: StageState, input_grad: bool, weight_grad: bool
        ) -> tuple[Array | None, Arrays]:
            dx = batch.empty(dy, input_size, dtype) if input_grad else None
            found = done.backward(rows(dy), (), None if dx is None else rows(dx), weight_grad)[0]
            return dx, {
                name: as_kernel(gradient, self.grid, self.folds) for name, gradient in found.items()
            }

        return y, backward


class DenseStage(StatelessStage):
    def __init__(
        self, arrays: Arrays, isa: str, backend: Backend, grid: Grid | None = None
    ) -> None:
        weight, self.grid, self.pixels = arrays["weight"], grid, grid.pixels if grid else 1
        outputs, inputs, *kernel = float_shapes(arrays)["weight"]
        # Patches of the narrower side are less to move, and waste fewer lanes.
        self.folds = outputs < inputs and math.prod(kernel) > 1
        integers = integers_among(arrays)
        dtype = np.dtype(np.float32) if integers else weight.dtype
        program = _compile_dense(
            inputs, outputs, "bias" in arrays, dtype, isa, grid, self.folds, integers
        )
        arrays = in_words(arrays | {"weight": as_matrix(weight, self.folds)}, program)
        self.width = outputs * self.pixels
        self.weights, self.parameter_names = PackedWeights(program, arrays, backend), tuple(arrays)

    def weights_for(self, width: int, dtype: np.dtype[Any]) -> PackedWeights:
        return self.weights


class EquationStage(StatelessStage):
    """One kernel of include/cells, on rows of any width."""

    def __init__(self, name: str, isa: str, **settings: Any) -> None:
        self.name, self.isa, self.settings = name, isa, tuple(settings.items())

    def weights_for(self, width: int, dtype: np.dtype[Any]) -> PackedWeights:
        return _compile_equation(self.name, self.settings, width, dtype, self.isa)


class Affine(Layer):
    """The settings of a dense layer, whether or not it owns its weight."""

    mixes_features = True
    can_quantize = True
    dtype: np.dtype[Any]
    input_size: int
    output_size: int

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


class Dense(Affine):
    """y = x · weightᵀ + bias over the last axis. Both start as uniform in ±1/√input_size.

    >>> Dense(8, 2)(np.zeros((4, 10, 8)))[0].shape
    (4, 10, 2)
    """

    # Where this is a convolution.
    _grid: Grid | None = None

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
        kernel = self._grid.kernel if self._grid else ()
        shapes: Shapes = {"weight": (self.output_size, self.input_size, *kernel)}
        if bias:
            shapes["bias"] = (self.output_size,)

        def initial() -> Arrays:
            rng, bound = as_generator("seed", seed), 1 / math.sqrt(math.prod(shapes["weight"][1:]))
            return {name: rng.uniform(-bound, bound, shape) for name, shape in shapes.items()}

        self._start(shapes, parameters, initial)

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [DenseStage(arrays, self._isa, load_backend(self.backend, self._isa), self._grid)]


class Activation(Layer):
    """Applies "sigmoid", "tanh", "relu", "softsign" or "linear" to each feature.

    A tuple gives a curve its numbers: ("hard_sigmoid", slope=0.2, offset=0.5), ("leaky_relu",
    slope=0.01), ("linear", scale, offset), or ("scaled_tanh", a, b) for a · tanh(b · x).

    >>> Activation("relu")([-1.0, 2.0])[0]
    array([0., 2.])
    """

    def __init__(self, activation: ActivationSpec) -> None:
        spec, self._curve = check_activation("activation", activation)
        super().__init__(activation=spec)

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [EquationStage("activation", self._isa, activation=self._curve)]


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

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [EquationStage("softmax", self._isa, variant=self._config["log"], whole_rows=True)]
