"""Samples for an imported graph, whose file does not say which axes are batch and time.

The first axis of the data counts the samples. One more after it counts calls that carry the state.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, Arrays, as_floats, is_ragged, live_steps
from ..graph.axes import Rows
from ..graph.tracing import read_input, read_inputs
from ..graph.unrolling import Unrolled
from ..graph.values import Shape, Tensor
from ..layers import ImportedGraph, Layer
from ..layers.base import State
from .batches import Window
from .trainees import Backward, Port, Trainee


class Arrangement(NamedTuple):
    """How samples become calls."""

    has_steps: bool
    # "batch": they lie along the first axis of one call. "ones": each is a call whose first axis
    # is 1. "whole": each has all the axes of a call.
    samples: str
    # The outputs' counts of axes, in a call on a batch of several samples.
    ranks: Mapping[str, int] = {}

    def to_streams(self, array: Array) -> Array:
        return {"batch": array[None], "ones": array[:, None], "whole": array}[self.samples]

    def to_samples(self, array: Array) -> Array:
        if self.samples == "ones" and array.shape[1:2] == (1,):
            return array[:, 0]
        return array[0, ...] if self.samples == "batch" else array

    def count_streams(self, batch: Window) -> int:
        return 1 if self.samples == "batch" else batch.size

    def joined(self, ys: list[Arrays], batch: Window) -> Arrays:
        """The calls' outputs, laid out as their targets are."""
        outputs = {}
        for name, targets in batch.targets.items():
            each = [self.to_samples(y[name]) for y in ys]
            # `squeeze()` also drops the batch, if that has one sample.
            each = [y[None] if y.ndim < self.ranks.get(name, 0) else y for y in each]
            outputs[name] = (
                np.stack(each, 1)[:, : targets.y.shape[1]] if self.has_steps else each[0].copy()
            )
        return outputs


class ImportedTrainee(Trainee):
    model: ImportedGraph

    def __init__(self, model: ImportedGraph) -> None:
        self.model, self.inputs, self.outputs = model, model.inputs, model.outputs
        self._arrangements: dict[tuple[int, ...], Arrangement] = {}
        self._values: dict[str, Tensor] = {}

    def ports(
        self, x: Mapping[str, Any], has_lengths: bool
    ) -> tuple[dict[str, Port], dict[str, Rows]]:
        shapes = {name: _shape_of(value) for name, value in x.items()}
        has_steps = self._arrangement(shapes).has_steps
        if not has_steps and (has_lengths or any(map(is_ragged, x.values()))):
            raise ValueError(
                "the sequences must be equally long, as an imported graph does not know which of "
                "its axes is time. Give batches of one length each, or pad them and mask the "
                "targets with sample_weight"
            )
        axis = Rows.STEP if has_steps else Rows.SEQUENCE
        return dict.fromkeys(self.inputs, Port(axis, ())), dict.fromkeys(self.outputs, axis)

    def last_layer(self, output: str) -> tuple[str, Layer] | None:
        return None

    def value_of(self, output: str) -> Tensor | None:
        return self._values[output]

    def takes_windows(self, stateful: bool) -> bool:
        if stateful:
            raise ValueError(
                "stateful must be off for an imported graph: give each sample all its calls, with "
                "truncate"
            )
        return True

    def infer(self, batch: Window, state: State) -> tuple[Arrays, State]:
        if not self.model.quantized:
            # The plans of training serve here too, as those of a call hold the weights.
            return self._run(batch, state, keeps=False)[:2]
        way, steps = self._calls(batch)
        self._values = self.model._outputs_for({k: x[0, ...] for k, x in steps[0].items()})
        states, ys = state or [None] * way.count_streams(batch), []
        for x in steps:
            each = [
                self.model({name: own[stream, ...] for name, own in x.items()}, before)
                for stream, before in enumerate(states)
            ]
            states = [after for _, after in each]
            ys.append({k: np.stack([self._named(y)[k] for y, _ in each]) for k in batch.targets})
        return way.joined(ys, batch), states

    def forward(
        self, batch: Window, state: State, **settings: Any
    ) -> tuple[Arrays, State, Backward]:
        if settings["checkpoint"]:
            raise ValueError("checkpoint must be off for an imported graph: use truncate")
        return self._run(batch, state, keeps=True)

    def entering(self, state: State, size: int) -> State:
        return state

    def restored(self, state: State) -> State:
        return {name: as_floats(name, state[name], self.model.dtype) for name in self.model.states}

    def _run(self, batch: Window, state: State, keeps: bool) -> tuple[Arrays, State, Backward]:
        way, steps = self._calls(batch)
        first = read_inputs({name: x[0, ...] for name, x in steps[0].items()}, self.model.inputs)
        calls: Unrolled = self.model._unrolled(first, None, state)
        self._values = calls.stages.outputs
        ys = [calls.call(x, way.count_streams(batch), keeps) for x in steps]

        def backward(dy: Arrays, frozen: Collection[str]) -> Arrays:
            dys = [
                {
                    name: np.reshape(own[:, step] if way.has_steps else own, y[name].shape)
                    for name, own in dy.items()
                }
                for step, y in enumerate(ys)
            ]
            return calls.backward(dys, {}, (), self.model._trained(frozen)).weights

        return way.joined(ys, batch), calls.state or None, backward

    def _calls(self, batch: Window) -> tuple[Arrangement, list[Arrays]]:
        """Each call's inputs, with a first axis of streams."""
        if batch.resets is not None:
            raise ValueError("resets must be None for an imported graph")
        way = self._arrangement({name: x.shape for name, x in batch.x.items()})
        stacked = {}
        for name, x in batch.x.items():
            x = x if way.has_steps else x[:, None]
            if name in batch.lengths:
                live = live_steps(batch.lengths[name], x.shape[1])
                x = np.where(live.reshape(live.shape + (1,) * (x.ndim - 2)), x, x.dtype.type(0))
            if not x.shape[1]:
                # One call on zeros shows the shapes of the outputs.
                x = np.zeros((len(x), 1, *x.shape[2:]), x.dtype)
            stacked[name] = read_input(name, x, self.model.inputs[name]._replace(shape=None))
        count = next(iter(stacked.values())).shape[1]
        return way, [
            {k: way.to_streams(x[:, step]) for k, x in stacked.items()} for step in range(count)
        ]

    def _arrangement(self, shapes: Mapping[str, Shape]) -> Arrangement:
        key = tuple(map(len, shapes.values()))
        if key not in self._arrangements:
            self._arrangements[key] = self._arrange(shapes)
        return self._arrangements[key]

    def _arrange(self, shapes: Mapping[str, Shape]) -> Arrangement:
        declared = {name: own.shape for name, own in self.model.inputs.items()}
        if fixed := [name for name in declared if name in self.model._config["function"].fixed]:
            raise ValueError(
                f"the input {fixed[0]!r} decides a shape or a branch, so it cannot vary by sample: "
                "give its value to from_onnx in constants="
            )
        extras = {len(shapes[name]) - len(own) for name, own in declared.items() if own is not None}
        extra = max(extras, default=0)
        if len(extras) < 2 and extra in (0, 1) and all(own != () for own in declared.values()):
            firsts = {own[0] for own in declared.values() if own and isinstance(own[0], int)}
            if firsts == {1}:
                return Arrangement(bool(extra), "ones")
            rows = {name: shape[1 + extra :] for name, shape in shapes.items()}
            if not firsts and (ranks := self._ranks_in_a_batch(rows)):
                return Arrangement(bool(extra), "batch", ranks)
        if len(extras) < 2 and extra in (1, 2):
            return Arrangement(extra == 2, "whole")
        expected = ", ".join(f"{name!r}: {own}" for name, own in self.model.inputs.items())
        raise ValueError(
            f"x must have an axis of samples in front of the graph's own axes ({expected}), got "
            f"{dict(shapes)}. Only a first axis that is a batch can count the samples itself"
        )

    def _ranks_in_a_batch(self, shapes: Mapping[str, Shape]) -> dict[str, int] | None:
        """None unless four rows in one call give what their two halves give alone."""
        draw = functools.partial(np.random.default_rng(0).uniform, 0.1, 1)
        x: dict[str, Any] = {
            name: draw((4, *shapes[name])) if own.dtype.kind == "f" else np.ones((4, *shapes[name]))
            for name, own in self.model.inputs.items()
        }
        try:
            whole, *halves = [
                self._named(self.model({name: own[rows] for name, own in x.items()})[0])
                for rows in (slice(4), slice(2), slice(2, 4))
            ]
            joined = {name: np.concatenate([y[name] for y in halves]) for name in whole}
        except ValueError:
            return None
        is_batch = all(
            y.shape == joined[name].shape
            and len(y) == 4
            and np.allclose(y, joined[name], 1e-3, 1e-4, equal_nan=True)
            for name, y in whole.items()
        )
        return {name: y.ndim for name, y in whole.items()} if is_batch else None


def _shape_of(value: Any) -> Shape:
    """A list of sequences has the shape of its longest, after their count."""
    return (len(value), *np.shape(max(value, key=len))) if is_ragged(value) else np.shape(value)
