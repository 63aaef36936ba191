"""The weights that a graph multiplies by, each seen as a matrix of (outputs, inputs)."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..cells.levels import ROW_SCALE, SCALES, restored
from ..checks import Array, Arrays, Shapes, as_numbers, check_count, check_shape
from .reference import MAX_AXES
from .values import Shape, Tensor, Value, in_order, is_known


class Layout(NamedTuple):
    """A weight's last axes hold its `inputs`, or if it `is_transposed`, its first ones."""

    shape: Shape
    inputs: int
    is_transposed: bool = False

    @property
    def matrix_shape(self) -> Shape:
        return math.prod(self.shape) // self.inputs, self.inputs

    def matrix(self, weight: Array) -> Array:
        if self.is_transposed:
            return weight.reshape(self.inputs, -1).T
        return weight.reshape(-1, self.inputs)

    def weight(self, matrix: Array) -> Array:
        return (matrix.T if self.is_transposed else matrix).reshape(self.shape)


class Use(NamedTuple):
    """A node that multiplies by a weight, with the outputs of one of its groups."""

    node: Value
    layout: Layout
    outputs: int


def read_layouts(given: Mapping[str, Any] | None) -> dict[str, Layout]:
    """They may come from a file."""
    layouts = {}
    for name, (sizes, inputs, is_transposed) in (given or {}).items():
        check_count("a layout's count of axes", len(sizes), 2, MAX_AXES)
        shape = tuple([check_count("a layout's size", size, 1, sys.maxsize) for size in sizes])
        if math.prod(shape) % check_count("a layout's inputs", inputs):
            raise ValueError(f"a weight of shape {shape} cannot have {inputs} inputs")
        layouts[name] = Layout(shape, inputs, bool(is_transposed))
    return layouts


def held_shapes(parameters: Mapping[str, Any], layouts: Mapping[str, Layout]) -> Shapes:
    """Those of a graph's weights, of which the ones with a layout are held as matrices."""
    scales = {name + scale for name in layouts for scale in SCALES}
    shapes = {name: np.shape(array) for name, array in parameters.items() if name not in scales}
    return shapes | {name: layout.matrix_shape for name, layout in layouts.items()}


def as_matrices(parameters: Any, layouts: Mapping[str, Layout]) -> Any:
    """These parameters, with the floats that are to be rounded seen through their layouts."""
    if not isinstance(parameters, Mapping):
        return parameters
    return dict(parameters) | {
        name: layout.matrix(check_shape(name, as_numbers(name, parameters[name]), layout.shape))
        for name, layout in layouts.items()
        if name in parameters and name + ROW_SCALE not in parameters
    }


def as_floats_again(arrays: Arrays, layouts: Mapping[str, Layout]) -> Arrays:
    """A quantized graph's weights in their own shapes. Its plans round them to the same levels."""
    floats = dict(arrays)
    for name, layout in layouts.items():
        parts = [floats.pop(name + part) for part in ("", *SCALES)]
        floats[name] = layout.weight(restored(*parts))
    return floats


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def sources_of(matrix: Tensor) -> list[Value]:
    """The weights that a known matrix is made from, apart from scales and biases.

    There are none if it is a product itself, which has saved work already and would lose digits.
    """
    made_from = in_order([matrix])
    if any(value.primitive == "product" for value in made_from):
        return []
    return [value for value in made_from if value.primitive == "weight" and is_matrix(value.shape)]


def uses_in(outputs: Iterable[Tensor]) -> Iterator[tuple[str, Use]]:
    """With the name of the weight."""
    for node in in_order(outputs, into_known=False):
        if node.primitive == "product" and is_known(right := node.inputs[1]):
            sides = [(right, right.shape[-1], math.prod(right.shape[1:-1]), True)]
        elif node.primitive == "recur":
            weights = [x for x in node.inputs[1:] if is_known(x) and x.ndim == 2]
            sides = [(x, x.shape[0], x.shape[1], False) for x in weights]
        else:
            continue
        for matrix, columns, depth, ends_in_outputs in sides:
            is_transposed = ends_in_outputs != _moves_last_axis(matrix)
            for source in sources_of(matrix):
                layout = nearest_layout(source.shape, depth, is_transposed)
                yield source.kind, Use(node, layout, columns)


def _moves_last_axis(matrix: Tensor) -> bool:
    """A wrong answer would only have the weight rounded twice, by its rows and by its columns."""
    transposes = [value for value in in_order([matrix]) if value.kind == "transpose"]
    return sum(value.settings[-1] != value.ndim - 1 for value in transposes) % 2 == 1


def nearest_layout(shape: Shape, inputs: int, is_transposed: bool = False) -> Layout:
    """The one that cuts between two axes, with about this many inputs."""
    ordered = shape if is_transposed else shape[::-1]
    counts = [math.prod(ordered[:axes]) for axes in range(1, len(shape))]
    nearest = min(counts, key=lambda count: max(count / inputs, inputs / count))
    return Layout(shape, nearest, is_transposed)
