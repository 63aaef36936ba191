"""Calls of an imported graph that carry its state from one to the next, forward and backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._executor import OutlierFound
from ..checks import Array, Arrays, as_floats, check_shape
from .lowering.schedule import Target
from .stages import Gradients, Pullback, Stages
from .tracing import Plans
from .values import Shape, placeholder
from .weights import Weights
from .winograd import tiling

# Up to here, a float32 holds every integer.
MAX_EXACT_INTEGER = 1 << 24


def staged(
    plans: Plans,
    target: Target,
    arrays: Arrays,
    state_shapes: Mapping[str, Shape] | None,
    takes_tiles: bool,
) -> Stages:
    """For inputs like these, as `Plans.read` gives them. Without shapes, the state is zero."""
    if state_shapes is None:
        state_shapes = plans.state_shapes(arrays)
    # This words the error for shapes that the graph cannot take.
    plans.signature(arrays, state_shapes)
    function, shapes = plans.function, {name: x.shape for name, x in arrays.items()}
    inputs = {
        name: placeholder(name, shape, function.inputs[name].dtype)
        for name, shape in {**shapes, **state_shapes}.items()
        if name not in function.fixed
    }
    with tiling(takes_tiles):
        return Stages(inputs, plans.trace({**arrays, **inputs}), target)


def read_gradients(argument: str, given: Mapping[str, Any], like: Arrays) -> Arrays:
    """Those of some of these results of one stream, with its axis in front."""
    if unknown := [name for name in given if name not in like]:
        raise ValueError(f"{argument} must be among {list(like)}, got {unknown[0]!r:.100}")
    found = {}
    for name, dy in given.items():
        if dy is not None:
            label, y = f"{argument}[{name!r}]" if len(like) > 1 else argument, like[name]
            found[name] = check_shape(label, as_floats(label, dy, y.dtype), y.shape[1:])[None]
    return found


class Found(NamedTuple):
    """The gradients of each call's inputs, of the first state and of the weights."""

    inputs: list[Arrays]
    state: Arrays
    weights: Arrays


class Unrolled:
    """Each array has a first axis of independent streams. Those that it gives are read-only.

    `pairs` maps the outputs that are state to the inputs that they feed. `stages_for` gives the
    stages with Winograd's tiles, or without.
    """

    def __init__(
        self,
        stages_for: Callable[[bool], Stages],
        weights: Weights,
        pairs: Mapping[str, str],
        state: Arrays | None,
    ) -> None:
        self.stages_for, self.weights, self.pairs, self.streams = stages_for, weights, pairs, 0
        # The inputs and state of each call that has a pullback.
        self.kept: list[Arrays] = []
        self._use(stages_for(True))
        self.state = {name: self._held(name, h) for name, h in (state or {}).items()}

    def _use(self, stages: Stages) -> None:
        """Earlier calls run again, as backward takes one set of stages."""
        made = self.weights.made.setdefault(Stages, weakref.WeakKeyDictionary())
        if stages not in made:
            made[stages] = stages.prepare(self.weights.arrays)
        self.stages, self.prepared = stages, made[stages]
        self.pullbacks: list[Pullback] = [
            stages.forward(self.prepared, given, self.streams)[1] for given in self.kept
        ]

    def call(self, x: Arrays, streams: int, keeps: bool = True) -> Arrays:
        """The outputs besides the state. Without `keeps`, there can be no backward."""
        given = {name: self._held(name, x[name]) for name in x if name in self.stages.inputs}
        self.streams = streams
        given |= self.state or {name: self._zeros(name) for name in self.pairs.values()}
        try:
            outputs, pull_back = self.stages.forward(self.prepared, given, streams)
        except OutlierFound:
            self._use(self.stages_for(False))
            outputs, pull_back = self.stages.forward(self.prepared, given, streams)
        self.state = {before: outputs.pop(after) for after, before in self.pairs.items()}
        if keeps:
            self.kept.append(given)
            self.pullbacks.append(pull_back)
        return outputs

    @np.errstate(all="ignore")
    def backward(
        self,
        dys: Sequence[Arrays],
        dstate: Arrays,
        inputs: Collection[str],
        weights: Collection[str],
    ) -> Found:
        """From the gradients of some of each call's outputs, and of some of the last state."""
        stages, prepared = self.stages, self.prepared
        active = stages.active([*inputs, *self.pairs.values()], weights)
        gradients: Gradients = {}
        dxs, later = [], dstate
        for pull_back, dy in zip(self.pullbacks[::-1], dys[::-1], strict=True):
            carried = {y: later[x] for y, x in self.pairs.items() if x in later}
            for name, seed in (dy | carried).items():
                stages.seed(prepared, gradients, name, np.array(seed, stages.dtype, order="C"))
            try:
                pull_back(gradients, active)
            except OutlierFound:
                self._use(self.stages_for(False))
                return self.backward(dys, dstate, inputs, weights)
            found = {
                name: gradients.pop(x) if x in gradients else self._zeros(name)
                for name, x in stages.inputs.items()
                if x in active
            }
            later = {name: found.pop(name) for name in self.pairs.values() if name in found}
            dxs.append(found)
            # What is left of this call leads to nothing that is wanted.
            gradients = {key: own for key, own in gradients.items() if key in prepared.values}
        sums = stages.weight_gradients(prepared, gradients, active)
        grads = {
            name: sums[name] if name in sums else np.zeros_like(self.weights.arrays[name])
            for name in weights
        }
        return Found(dxs[::-1], later, grads)

    def _zeros(self, name: str) -> Array:
        return np.zeros((self.streams, *self.stages.inputs[name].shape), self.stages.dtype)

    def _held(self, name: str, array: Array) -> Array:
        """A copy in floats, so that backward does not depend on the caller's array."""
        held = np.array(array, self.stages.dtype, order="C")
        is_rounded = array.dtype.kind in "iu" and held.dtype == np.float32
        if is_rounded and len(large := array[abs(held) >= MAX_EXACT_INTEGER]):
            raise ValueError(
                f"input {name!r} must hold integers below {MAX_EXACT_INTEGER} in size, "
                f"got {large[0]}"
            )
        return held
