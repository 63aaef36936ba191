"""A model that is any graph, such as a whole ONNX file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._calls import Signature
from .._executor import Plan
from ..checks import Array, Arrays, as_floats, check_choice, check_dtype
from ..config import BACKENDS
from ..graph.lowering.schedule import Target
from ..graph.tracing import Function, Plans, read_input
from ..graph.values import Tensor, describe, placeholder
from .base import Layer, State


class Graph(Layer):
    """Nodes over named inputs and outputs. `from_onnx` makes one.

    One input, output or state is an array, and several are a dict by name. They have the shapes
    that `inputs` and `outputs` declare. `state` maps each output that is state to the input that it
    feeds, and a state goes by that input's name. It starts at zero.

    Printing a graph lists its nodes, and printing its `plan` lists the jobs that run them.
    """

    dtype: np.dtype[Any]

    def __init__(
        self,
        function: Function,
        *,
        state: Mapping[str, str] | None = None,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        parameters: Mapping[str, Any],
    ) -> None:
        self.dtype, self.backend = check_dtype(dtype), check_choice("backend", backend, BACKENDS)
        pairs = _check_state(state, function)
        super().__init__(function=function, state=pairs, dtype=self.dtype.name, backend=backend)
        self.inputs = {n: d for n, d in function.inputs.items() if n not in pairs.values()}
        self.outputs = {n: d for n, d in function.outputs.items() if n not in pairs}
        self.states = {name: function.inputs[name] for name in pairs.values()}
        self._start({name: np.shape(array) for name, array in parameters.items()}, parameters, dict)

    def __call__(  # type: ignore[override]
        self, x: Any, state: State = None
    ) -> tuple[Any, State]:
        """Inference: returns the output and the next state."""
        signature, arrays = self._prepare(x, state)
        for port in signature.inputs[len(arrays) :]:
            arrays[port.name] = np.zeros(port.shape, port.dtype)
        results = signature.call(arrays)
        assert results is not None
        count = len(self.outputs)
        return _public(self.outputs, results[:count]), _public(self.states, results[count:])

    def plan(self, x: Any = None, state: State = None) -> Plan:
        """The plan for inputs like these. In place of an array, a tuple gives just its shape."""
        if x is None:
            x = {name: declared.sized() for name, declared in self.inputs.items()}
        named = _named("x", self.inputs, x)
        arrays = {n: np.zeros(v, bool) if type(v) is tuple else v for n, v in named.items()}
        return self._prepare(arrays, state)[0].plan

    def stream(self, state: State = None) -> GraphStream:  # type: ignore[override]
        """A state for one client. Each step is one call of the graph."""
        return GraphStream(self, state)

    def __repr__(self) -> str:
        def listed(declared: Mapping[str, Any]) -> str:
            return ", ".join(f"{name}: {own}" for name, own in declared.items())

        state = f"; state {listed(self.states)}" if self.states else ""
        return f"Graph({listed(self.inputs)} → {listed(self.outputs)}{state})"

    def __str__(self) -> str:
        plans = self._plans()
        # The nodes depend on the sizes, so try some until the graph takes them.
        for size in (1, 64, 512, 576, 16000) if not plans.function.fixed else ():
            inputs: dict[str, Tensor] = {}
            for name, declared in plans.function.inputs.items():
                shape = list(declared.sized())
                free = [k for k, n in enumerate(declared.shape or ()) if not isinstance(n, int)]
                if free and name in self.inputs:
                    shape[free[-1]] = size
                inputs[name] = placeholder(name, tuple(shape), declared.dtype)
            try:
                nodes = describe(dict(plans.trace(inputs)))
            except ValueError:
                continue
            shapes = ", ".join(f"{name} = {list(x.shape)}" for name, x in inputs.items())
            return f"{self!r}\nwith {shapes}:\n{nodes}"
        return repr(self)

    def _plans(self) -> Plans:
        weights = self._weights
        if weights.plans is None:
            target = Target(self.dtype, self._isa, self.backend)
            config = self._config
            weights.plans = Plans(config["function"], weights.arrays, config["state"], target)
        plans: Plans = weights.plans
        return plans

    def _prepare(self, x: Any, state: State) -> tuple[Signature, Arrays]:
        """The plan, with the inputs and any state as it takes them."""
        plans = self._plans()
        arrays = plans.read(_named("x", self.inputs, x))
        if state is None:
            return plans.signature(arrays, plans.state_shapes(arrays)), arrays
        states = self._read_state(state)
        return plans.signature(arrays, {n: h.shape for n, h in states.items()}), arrays | states

    def _read_state(self, state: State) -> Arrays:
        if not self.states:
            raise ValueError("state must be None, as the graph was given no state= pairs")
        named = _named("state", self.states, state)
        if named.keys() != self.states.keys():
            raise ValueError(f"state must have {list(self.states)}, got {list(named)!s:.300}")
        return {name: read_input(name, named[name], own) for name, own in self.states.items()}


class GraphStream:
    def __init__(self, model: Graph, state: State = None) -> None:
        self.model = model
        self._signature: Signature | None = None
        self._weights = model._weights
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._flat_state = np.zeros(0, model.dtype)
        if state is not None:
            self.state = state

    @property
    def state(self) -> State:
        if self._shapes is None:
            zeros = [np.zeros(own.sized(), own.dtype) for own in self.model.states.values()]
            return _public(self.model.states, zeros)
        end, parts = 0, []
        for name, shape in self._shapes.items():
            part = self._flat_state[end : (end := end + math.prod(shape))]
            parts.append(part.reshape(shape).astype(self.model.states[name].dtype))
        return _public(self.model.states, parts)

    @state.setter
    def state(self, state: State) -> None:
        arrays = self.model._read_state(state)
        flat = np.concatenate([array.ravel() for array in arrays.values()])
        self._flat_state, self._signature = as_floats("state", flat, self.model.dtype), None
        self._shapes = {name: array.shape for name, array in arrays.items()}

    def step(self, x: Any) -> Any:
        if self._signature is not None and self._weights is self.model._weights:
            y = self._signature.step(x, self._flat_state)
            if y is not None:
                return y
        self._weights, plans = self.model._weights, self.model._plans()
        arrays = plans.read(_named("x", self.model.inputs, x))
        shapes = self._shapes or plans.state_shapes(arrays)
        self._signature = plans.signature(arrays, shapes)
        if self._shapes is None:
            self._shapes = shapes
            self._flat_state = np.zeros(self._signature.state_size, self.model.dtype)
        return self._signature.step(arrays, self._flat_state)


def _named(argument: str, declared: Mapping[str, Any], given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if len(declared) != 1:
        raise ValueError(
            f"{argument} must be a dict of {list(declared)}, got {type(given).__name__}"
        )
    return dict.fromkeys(declared, given)


def _public(declared: Mapping[str, Any], arrays: list[Array]) -> Any:
    if len(arrays) > 1:
        return dict(zip(declared, arrays, strict=True))
    return arrays[0] if arrays else None


def _check_state(state: Mapping[str, str] | None, function: Function) -> dict[str, str]:
    if not isinstance(state, Mapping | None):
        raise TypeError(f"state must map outputs to the inputs that they feed, got {state!r:.80}")
    pairs = dict(state or {})
    for after, before in pairs.items():
        if after not in function.outputs or before not in function.inputs:
            raise ValueError(
                f"state must map outputs ({list(function.outputs)!s:.300}) to inputs "
                f"({list(function.inputs)!s:.300}), got {after!r}: {before!r}"
            )
        if before in function.fixed or function.inputs[before].shape is None:
            raise ValueError(f"{before!r} cannot be state: it decides a shape, or declares none")
    if len(set(pairs.values())) < len(pairs):
        raise ValueError(f"state must feed each input from one output, got {pairs}")
    return pairs
