"""A graph whose inputs have the shapes that its file declares, such as a whole ONNX file."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from .._calls import Latest, Signature
from .._executor import Plan
from .._snapshots import Holder, Snapshot
from ..cells.levels import precisions_for
from ..checks import (
    Array,
    Arrays,
    Shapes,
    as_floats,
    as_numbers,
    check_choice,
    check_dtype,
)
from ..config import BACKENDS
from ..graph.batches import read_precision
from ..graph.causal.function import Causal, check_time
from ..graph.causal.pieces import Cutter
from ..graph.lowering.schedule import Target
from ..graph.matrices import Layout, as_floats_again, as_matrices, held_shapes, read_layouts
from ..graph.models import Stepping
from ..graph.stages import Stages
from ..graph.summary import Line, lines_of_values
from ..graph.tracing import MAX_PLANS, Declared, Function, Plans, read_input, read_inputs
from ..graph.unrolling import Unrolled, read_gradients, staged
from ..graph.values import Tensor
from ..graph.weights import Weights
from .base import Backward, Layer, Seed, State
from .graph import Graph


class ImportedGraph(Graph):
    """Nodes over named inputs and outputs. `from_onnx` makes one.

    One input, output or state is an array, and several are a dict by name. They have the shapes
    that `inputs` and `outputs` declare. `state` maps each output that is state to the input that it
    feeds, and a state goes by that input's name. It starts at zero.

    `time` has the time axes of a graph for whole clips. It then takes any number of steps along
    them, and its state is all that the steps so far leave to the later ones.

    Printing a graph lists its nodes, and printing its `plan` lists the jobs that run them.
    """

    dtype: np.dtype[Any]
    can_quantize = True

    def __init__(
        self,
        function: Function,
        *,
        state: Mapping[str, str] | None = None,
        time: Mapping[str, int] | None = None,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        quantized: str | None = None,
        layouts: Mapping[str, Layout] | None = None,
        parameters: Mapping[str, Any],
    ) -> None:
        self.dtype, self.backend = check_dtype(dtype), check_choice("backend", backend, BACKENDS)
        pairs = _check_state(state, function)
        Layer.__init__(self, function=function, state=pairs, dtype=self.dtype.name, backend=backend)
        self._take_precision(quantized)
        self._layouts = read_layouts(layouts)
        if self._layouts:
            self._config["layouts"] = self._layouts
        shapes = held_shapes(parameters, self._layouts)
        precisions = precisions_for({n: shapes[n] for n in self._layouts}, quantized, parameters)
        if precisions.keys() != self._layouts.keys():
            raise ValueError("layouts must name the weights that are given as levels")
        self._holder = Holder(Weights(self._copies(parameters, shapes, precisions)))
        if time is not None:
            given = {n: d for n, d in function.inputs.items() if n not in pairs.values()}
            self._config["time"] = time = check_time(time, given)
            floats = as_floats_again(self._weights.arrays, self._layouts)
            function = causal = Causal(function, time, pairs, floats)
            self._cutter, pairs = Cutter(causal), causal.pairs
        self._function, self._pairs = function, pairs
        self.inputs = {n: d for n, d in function.inputs.items() if n not in pairs.values()}
        self.outputs = {n: d for n, d in function.outputs.items() if n not in pairs}
        self.states = {name: function.inputs[name] for name in pairs.values()}

    def load_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Replace all the weights with copies of these. On an error, none is replaced.

        A quantized graph takes its own kind of parameters, or floats, which it rounds.
        """
        super().load_parameters(as_matrices(parameters, self._layouts))

    def __call__(  # type: ignore[override]
        self, x: Any, state: State = None, lengths: Any = None, *, resets: Any = None
    ) -> tuple[Any, State]:
        """Inference: returns the output and the next state."""
        if lengths is not None or resets is not None:
            _refuse_time("lengths and resets", lengths, resets)
        if self._cutter is not None:
            stream = self.stream(state)
            return stream.run(x), stream.state
        plans, results = self._plans(), None
        if plans.latest is not None and (state is None) == (not self.states):
            given = _named("x", self.inputs, x)
            if given.keys() == self.inputs.keys():
                own = {} if state is None else _named("state", self.states, state)
                results = (
                    plans.latest.call({**own, **given}) if len(own) == len(self.states) else None
                )
        if results is None:
            signature, arrays = self._prepare(plans, x, state)
            for port in signature.inputs[len(arrays) :]:
                arrays[port.name] = np.zeros(port.shape, port.dtype)
            plans.latest, results = signature, signature.call(arrays)
            assert results is not None
        count = len(self.outputs)
        return _public(self.outputs, results[:count]), _public(self.states, results[count:])

    def plan(self, x: Any = None, state: State = None) -> Plan:
        """The plan for inputs like these. In place of an array, a tuple gives just its shape."""
        return self._prepare(self._plans(), self._example(x), state)[0].plan

    def _summary_lines(self, x: Any) -> list[Line]:
        # A window or a pool may not fit the shortest input.
        for size in [2**power for power in range(13)] if x is None else ():
            shapes = {name: declared.sized(size) for name, declared in self.inputs.items()}
            with contextlib.suppress(ValueError):
                return self._summary_lines(shapes)
        return lines_of_values(self._outputs_for(self._example(x)).values())

    def _example(self, x: Any) -> dict[str, Any]:
        if x is None:
            x = {name: declared.sized() for name, declared in self.inputs.items()}
        named = _named("x", self.inputs, x)
        return {n: np.zeros(v, bool) if type(v) is tuple else v for n, v in named.items()}

    def forward(
        self,
        x: Any,
        state: State = None,
        lengths: Any = None,
        rng: Seed = None,
        *,
        resets: Any = None,
        truncate: int | None = None,
        checkpoint: bool | int = False,
        precision: str | None = None,
    ) -> tuple[Any, State, Backward]:
        """Training: a call that also returns the backward function.

        Gradients have the forms of their values. An output or a state that is left out has a
        gradient of zero, and an input of integers gets None. As in the file, nothing is dropped
        out, and a batch norm uses its stored statistics, which optimisers leave alone.
        """
        options = lengths, resets, truncate, checkpoint or None
        _refuse_time("lengths, resets, truncate and checkpoint", *options)
        read_precision(precision, self.dtype)
        arrays = read_inputs(_named("x", self.inputs, x), self.inputs)
        states = None if state is None else self._read_state(state)
        shapes = {name: h.shape for name, h in states.items()} if states else None
        calls = self._unrolled(arrays, shapes, states and _as_stream(states))
        ys, final = calls.call(_as_stream(arrays), 1), calls.state

        def backward(
            dy: Any,
            dstate: State = None,
            input_grad: bool = True,
            *,
            frozen: Collection[str] = (),
            state_grad: bool = True,
        ) -> tuple[Any, State, Arrays]:
            dy, dstate = (
                read_gradients(name, {} if own is None else _named(name, like, own), like)
                for name, own, like in (("dy", dy, ys), ("dstate", dstate, final))
            )
            inputs = self.inputs if input_grad else ()
            found = calls.backward([dy], dstate, inputs, self._trained(frozen))
            dx = _from_stream(self.inputs, found.inputs[0], self.inputs) if input_grad else None
            dstate = _from_stream(self.states, found.state, self.states) if state_grad else None
            return dx, dstate, found.weights

        y = _from_stream(self.outputs, ys, calls.stages.outputs)
        return y, _from_stream(self.states, final, self.states), backward

    def config(self) -> dict[str, Any]:
        return Layer.config(self)

    def __repr__(self) -> str:
        def listed(declared: Mapping[str, Any]) -> str:
            return ", ".join(f"{name}: {own}" for name, own in declared.items())

        state = f"; state {listed(self.states)}" if self.states else ""
        return f"Graph({listed(self.inputs)} → {listed(self.outputs)}{state})"

    def __str__(self) -> str:
        return f"{self!r}\n{self._config['function']}"

    def _refuse_if_graph(self, action: str) -> NoReturn:
        raise TypeError(
            f"a Graph cannot {action} yet: it can be called, streamed, trained and saved. That "
            "needs layers, which from_onnx gives for a plain chain, imported without options"
        )

    def _untrained(self) -> Collection[str]:
        return self._function.untrained

    def _trained(self, frozen: Collection[str]) -> list[str]:
        return [name for name in self._weights.arrays if name not in frozen]

    def _unrolled(self, arrays: Arrays, shapes: Shapes | None, state: Arrays | None) -> Unrolled:
        """For calls on inputs like these and on a state of these shapes, or else on zeros."""
        self._refuse_if_quantized("be trained")
        snapshot, fixed = self._snapshot(), self._function.fixed
        (weights,), cache = snapshot.weights, self._cache.stages
        key = (
            *[(x.shape, x.tobytes() if name in fixed else None) for name, x in arrays.items()],
            *(shapes or {}).values(),
            # Those that decide a shape are part of the plans.
            *[weights.arrays[name].tobytes() for name in self._function.deciding],
        )

        def stages_for(tiles: bool) -> Stages:
            if (stages := cache.get((key, tiles))) is None:
                if len(cache) >= MAX_PLANS:
                    cache.clear()
                target, plans = Target(self.dtype, self._isa, self.backend), self._plans(snapshot)
                stages = cache[key, tiles] = staged(plans, target, arrays, shapes, tiles)
            return stages

        return Unrolled(stages_for, weights, self._pairs, state)

    def _adopt(self, arrays: Arrays) -> None:
        shared_by_streams = self._snapshot().prepared.get(Latest)
        super()._adopt(arrays)
        # Or an idle stream would keep the old weights alive, until its next step.
        for reference in shared_by_streams.valuerefs() if shared_by_streams else ():
            if (latest := reference()) is not None:
                latest.use(None)
                latest.together = None

    def _plans(self, snapshot: Snapshot | None = None) -> Plans:
        (weights,) = (snapshot or self._snapshot()).weights
        if Plans not in weights.made:
            precisions = {name: weights.arrays[name].dtype.name for name in self._layouts}
            target = Target(self.dtype, self._isa, self.backend, precisions)
            floats = as_floats_again(weights.arrays, self._layouts)
            weights.made[Plans] = Plans(self._function, floats, self._pairs, target)
        plans: Plans = weights.made[Plans]
        return plans

    def _outputs_for(self, x: Any) -> dict[str, Tensor]:
        """The graph of a call on inputs like these."""
        plans = self._plans()
        return plans.graph(plans.read(_named("x", self.inputs, x)))

    def _prepare(self, plans: Plans, x: Any, state: State) -> tuple[Signature, Arrays]:
        """The plan, with the inputs and any state as it takes them."""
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

    def _resamples(self) -> bool:
        return False

    def _start_stream(self, state: State) -> tuple[Array, Latest | None, Shapes | None]:
        if state is None:
            return np.zeros(0, self.dtype), None, None
        arrays = self._read_state(state)
        for name, array in arrays.items():
            if array.dtype.kind in "iu" and (is_rounded := array.astype(self.dtype) != array).any():
                raise ValueError(
                    f"state {name!r} must hold integers that are exact in {self.dtype}, got "
                    f"{array[is_rounded][0]}"
                )
        flat = as_floats("state", np.concatenate([*arrays.values()], axis=None), self.dtype)
        return flat, None, {name: array.shape for name, array in arrays.items()}

    def _stream_state(self, flat: Array, shapes: Shapes | None) -> State:
        if shapes is None:
            first = {} if self._cutter is None else self._cutter.function.first_state
            zeros = [
                np.zeros(first.get(n, own.sized()), own.dtype) for n, own in self.states.items()
            ]
            return _public(self.states, zeros)
        end, parts = 0, []
        for name, shape in shapes.items():
            part = flat[end : (end := end + math.prod(shape))]
            parts.append(part.reshape(shape).astype(self.states[name].dtype))
        return _public(self.states, parts)

    def _read_call(self, name: str, x: Any, streams: int | None) -> Arrays:
        named = _named(name, self.inputs, x)
        if streams is None:
            return read_inputs(named, self.inputs)
        return self._read_stacked(name, named, streams, self._plans())

    def _stepping(
        self,
        name: str,
        x: Any,
        leading: tuple[int | str, ...],
        shapes: Shapes | None,
        snapshot: Snapshot | None = None,
    ) -> Stepping:
        snapshot = snapshot or self._snapshot()
        plans, named = self._plans(snapshot), _named(name, self.inputs, x)
        if leading:
            arrays = self._read_stacked(name, named, leading[0], plans)
            first = {key: array[0, ...] for key, array in arrays.items()}
        else:
            arrays = first = plans.read(named)
        shapes = plans.state_shapes(first) if shapes is None else shapes
        plain = plans.signature(first, shapes)
        # Streams that run the same plan share this, and so can step together.
        latest = snapshot.prepared.setdefault(Latest, weakref.WeakValueDictionary()).setdefault(
            plain, Latest()
        )
        if (signature := latest.signature) is None:
            latest.together = plans.together(first, shapes)
            latest.use(signature := plain.bound(snapshot, {}))
        return Stepping(signature, arrays, latest, shapes)

    def _read_stacked(
        self, name: str, named: Mapping[str, Any], count: int | str, plans: Plans
    ) -> Arrays:
        """The inputs of several calls, on a new first axis of this size, or of any."""
        for key, rows in named.items():
            if isinstance(rows, list | tuple):
                shapes = {row.shape for row in rows if isinstance(row, np.ndarray)}
                if len(shapes) > 1:
                    raise ValueError(
                        f"input {key!r:.100} must stack arrays of one shape, got "
                        f"{sorted(shapes)!s:.200}: make a call for each shape"
                    )
        arrays = {key: as_numbers(f"input {key!r:.100}", value) for key, value in named.items()}
        sizes = {len(array) if array.ndim else 0 for array in arrays.values()}
        if len(sizes) != 1 or 0 in sizes or (isinstance(count, int) and count not in sizes):
            each = f"the {count} streams" if isinstance(count, int) else "one or more steps"
            came = {key: array.shape for key, array in arrays.items()}
            raise ValueError(f"{name} must stack {each} on a new first axis, got {came!s:.300}")
        for key in plans.read({key: array[0, ...] for key, array in arrays.items()}):
            arrays[key] = read_input(key, arrays[key], self.inputs[key]._replace(shape=None))
            if key in plans.function.fixed and len({row.tobytes() for row in arrays[key]}) > 1:
                raise ValueError(f"input {key!r} decides a shape, so its rows must all be equal")
        return arrays

    def _run_steps(self, signature: Signature, x: Arrays, state: Array) -> Any:
        steps = len(next(iter(x.values())))
        ys = [signature.step({k: v[t, ...] for k, v in x.items()}, state) for t in range(steps)]
        if len(self.outputs) == 1:
            return np.stack(ys)
        return {name: np.stack([y[name] for y in ys]) for name in self.outputs}


def _named(argument: str, declared: Mapping[str, Any], given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if len(declared) != 1:
        raise ValueError(
            f"{argument} must be a dict of {list(declared)}, got {type(given).__name__}"
        )
    return dict.fromkeys(declared, given)


def _public(declared: Mapping[str, Any], arrays: list[Any]) -> Any:
    if len(arrays) > 1:
        return dict(zip(declared, arrays, strict=True))
    return arrays[0] if arrays else None


def _as_stream(arrays: Arrays) -> Arrays:
    return {name: array[None] for name, array in arrays.items()}


def _from_stream(declared: Mapping[str, Declared], arrays: Arrays, like: Mapping[str, Any]) -> Any:
    """Copies with the dtypes of `like`, and None for what is absent."""
    own = [arrays[n][0, ...].astype(like[n].dtype) if n in arrays else None for n in declared]
    return _public(declared, own)


def _refuse_time(names: str, *options: Any) -> None:
    if any(option is not None for option in options):
        raise ValueError(
            f"{names} must be None, as a Graph does not know which axis is time: "
            "call it on each sequence, or give lengths as an input if the graph has one"
        )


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
