"""The matrices and vectors that a cell reads, made from the parameters that its equations name.

They may be slices of those, or transposed, joined, or any function of them. They are made once for
each update, and their gradient goes back the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._program import Program
from ..._weights import Backend
from ...cells.levels import (
    PRECISIONS,
    SCALES,
    Integers,
    fitting_precision,
    integers_among,
    restored,
    rounded,
)
from ...checks import Array, Arrays
from ..gradients import gradients
from ..reference import compute
from ..values import Rows, Tensor, Value, in_order, placeholder
from ..weights import Matrices, Owner


class Formulas:
    """Tensors by name, each a function of the values that are `given`."""

    def __init__(self, given: Sequence[Value], results: Mapping[str, Tensor]) -> None:
        self.results, self.order = results, in_order(results.values(), given=given)

    def evaluate(self, given: Mapping[Value, Array]) -> tuple[Arrays, dict[Value, Array]]:
        """The results, and all the values on the way."""
        found = dict(given)
        for value in self.order:
            found[value] = compute(value, [_array_of(x, found) for x in value.inputs])
        return {name: _array_of(y, found) for name, y in self.results.items()}, found


def _array_of(x: Tensor, found: Mapping[Value, Array]) -> Array:
    return found[x] if isinstance(x, Value) else x


class Derivation:
    """From the values of the `parameters` to the `weights` of a cell."""

    def __init__(self, parameters: Mapping[str, Value], weights: Mapping[str, Tensor]) -> None:
        self.parameters, self.weights = parameters, weights
        self.forward = Formulas([*parameters.values()], weights)

    @functools.cached_property
    def backward(self) -> tuple[dict[str, Value], Formulas]:
        """What stands for each weight's gradient, and the parameters' gradients from those."""
        seeds: dict[str, Value] = {}
        # Two weights can be one value, so each gets a node of its own.
        ends: dict[Value, Value] = {}
        for name, y in self.weights.items():
            if isinstance(y, Value):
                seeds[name] = placeholder(name, y.shape, y.dtype, Rows.SHARED)
                ends[Value("move", "reshape", (y,), y.shape, y.dtype)] = seeds[name]
        found = gradients(in_order(ends), ends, self.parameters.values())
        results = {name: found[x] for name, x in self.parameters.items() if x in found}
        given = [*self.parameters.values(), *self.forward.order, *seeds.values()]
        return seeds, Formulas(given, results)

    def integers(self, arrays: Arrays) -> Integers:
        """A matrix is rounded like the finest of the parameters that it comes from."""
        held = {name: arrays[name].dtype.name for name in self.parameters}
        found = []
        for name, weight in self.weights.items() if integers_among(arrays) else ():
            sources = [x for x in in_order([weight]) if not x.inputs and x.ndim == 2]
            asked = {held[x.kind] if held[x.kind] in PRECISIONS else None for x in sources}
            finest = next((own for own in (None, *PRECISIONS) if own in asked), None)
            if precision := fitting_precision(weight.shape, finest):
                found.append((name, np.dtype(precision).itemsize))
        return tuple(found)


class DerivedWeights(list[Any]):
    """Each direction's packed weights, and the `values` from which they were made."""

    values: list[dict[Value, Array]]


class Derived(Matrices):
    """Its roles are the parameters' names in the equations."""

    def __init__(
        self,
        owner: Owner,
        program: Program,
        backend: Backend,
        derivation: Derivation,
        suffixes: tuple[str, ...],
        integers: Integers,
    ) -> None:
        super().__init__(owner, program, backend, derivation.parameters, suffixes)
        self.derivation, self.integers = derivation, integers

    def pack(self, arrays: Arrays, table: Array | None) -> DerivedWeights:
        packed, parameters = DerivedWeights(), self.derivation.parameters
        packed.values = []
        for suffix in self.suffixes:
            own = self.by_role(arrays, suffix)
            levels = {
                name: [own[name + k] for k in ("", *SCALES)] for name, _ in integers_among(own)
            }
            own |= {name: restored(*parts) for name, parts in levels.items()}
            made, values = self.derivation.forward.evaluate(
                {x: own[k] for k, x in parameters.items()}
            )
            made = {name: np.require(x, self.program.dtype, ["C", "A"]) for name, x in made.items()}
            for name, itemsize in self.integers:
                weight = self.derivation.weights[name]
                parts = (
                    levels.get(weight.kind)
                    if isinstance(weight, Value) and not weight.inputs
                    else None
                )
                if parts and parts[0].itemsize == itemsize:
                    made |= {name + k: part for k, part in zip(("", *SCALES), parts, strict=True)}
                else:
                    made |= rounded(name, made[name], f"int{8 * itemsize}")
            packed.append(self._packed(made))
            packed.values.append(values)
        return packed

    def pull_back(self, prepared: DerivedWeights, gradient: list[Arrays]) -> Arrays:
        (seeds, formulas), grads = self.derivation.backward, {}
        for suffix, values, own in zip(self.suffixes, prepared.values, gradient, strict=True):
            found, _ = formulas.evaluate(values | {x: own[name] for name, x in seeds.items()})
            # Callers change gradients in place, so each needs memory of its own.
            unused = {id(array) for array in own.values()}
            for name, array in found.items():
                is_own = id(array) in unused
                unused.discard(id(array))
                grads[self.owner.prefix + name + suffix] = array if is_own else array.copy()
        return grads
