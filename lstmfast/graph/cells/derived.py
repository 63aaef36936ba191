"""The matrices and vectors that a cell reads, made from the parameters that its equations name.

They may be slices of those, or transposed, joined, or any function of them. They are made once for
each update, and their gradient goes back the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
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
from ..lowering.schedule import Target
from ..plans import plan
from ..primitives import cast
from ..sections import distinct
from ..values import Rows, Tensor, Value, in_order, placeholder
from ..weights import Matrices, Owner

# No parameter has a space in its name.
GRADIENT = "gradient of "


class Formulas:
    """Tensors by name, as one plan on the values that are `given`."""

    def __init__(
        self, given: Mapping[str, Value], results: Mapping[str, Tensor], target: Target
    ) -> None:
        # Each given array that is a result as it is serves once without a copy.
        names = {x: name for name, x in given.items()}
        self.handed_on = {
            name: names.pop(y) for name, y in results.items() if isinstance(y, Value) and y in names
        }
        outputs = {name: y for name, y in results.items() if name not in self.handed_on}
        # A plan would hold what is known, so the same graph is made on inputs.
        made: dict[Value, Value] = {}

        def new(x: Tensor) -> Tensor:
            return made[x] if isinstance(x, Value) else x

        for old in in_order(outputs.values()):
            outline = old.shape, old.dtype, old.settings, Rows.SEQUENCE
            made[old] = Value(old.primitive, old.kind, (*map(new, old.inputs),), *outline)
        inputs = {name: made[x] for name, x in given.items() if x in made}
        self.inputs, self.outputs = [*inputs], [*outputs]
        self.signature = plan(inputs, {name: new(y) for name, y in outputs.items()}, target)

    def __call__(self, arrays: Arrays) -> Arrays:
        """No two of the results share memory."""
        results = {name: arrays[source] for name, source in self.handed_on.items()}
        if self.outputs:
            computed = self.signature.call({name: arrays[name] for name in self.inputs})
            assert computed is not None
            results.update(zip(self.outputs, computed, strict=True))
        return results


class Derivation:
    """From the `parameters` to the `weights` of a cell, and back from the gradients of those."""

    def __init__(
        self, parameters: Mapping[str, Value], weights: Mapping[str, Tensor], target: Target
    ) -> None:
        self.parameters, self.weights, self.target = parameters, weights, target
        typed = {name: cast(y, target.dtype) for name, y in weights.items()}
        self.forward = Formulas(parameters, typed, target)

    @functools.cached_property
    def backward(self) -> Formulas:
        """It takes the parameters, and the gradient of each weight under GRADIENT and its name."""
        given, seeds = dict(self.parameters), {}
        for name, y in self.weights.items():
            if isinstance(y, Value):
                seed = placeholder(name, y.shape, self.target.dtype, Rows.SHARED)
                given[GRADIENT + name] = seeds[distinct(y)] = seed
        found = gradients(in_order(seeds), seeds, self.parameters.values())
        results = {name: found[x] for name, x in self.parameters.items() if x in found}
        return Formulas(given, results, self.target)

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
    """Each direction's packed weights, and the `parameters` that they were made from."""

    parameters: list[Arrays]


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
        directions = [self.by_role(arrays, suffix) for suffix in self.suffixes]
        packed = DerivedWeights([self._packed(self._weights_from(own)) for own in directions])
        packed.parameters = directions
        return packed

    def _weights_from(self, parameters: Arrays) -> Arrays:
        formulas, parts = self.derivation.forward, ("", *SCALES)
        levels = {
            k: [parameters[k + part] for part in parts] for k, _ in integers_among(parameters)
        }
        weights = formulas(parameters | {name: restored(*own) for name, own in levels.items()})
        for name, itemsize in self.integers:
            own = levels.get(formulas.handed_on.get(name, ""))
            if own and own[0].itemsize == itemsize:
                weights |= {name + part: array for part, array in zip(parts, own, strict=True)}
            else:
                weights |= rounded(name, weights[name], f"int{8 * itemsize}")
        return weights

    def pull_back(self, prepared: DerivedWeights, gradient: list[Arrays]) -> Arrays:
        grads = {}
        for suffix, parameters, own in zip(
            self.suffixes, prepared.parameters, gradient, strict=True
        ):
            given = parameters | {GRADIENT + name: array for name, array in own.items()}
            for name, array in self.derivation.backward(given).items():
                grads[self.owner.prefix + name + suffix] = array
        return grads
