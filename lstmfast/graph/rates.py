"""Streams through windows that keep no state in a call: strides, pools and "valid" convolutions.

Such a stream counts its steps. That count says how many steps a chunk completes on each time axis,
and where each layer's next window starts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, Arrays, as_floats, check_count, check_shape, check_tokens
from .axes import Count, Extent
from .batches import Batch
from .models import Runnable
from .resampling import Taps, is_causal_window, slide, tap_width
from .sections import Section
from .states import State
from .steps import Node, like
from .streams import Stream, check_one_model
from .traced import Traced
from .values import Rows, Value, placeholder
from .windows import MIN_WINDOW_STEPS

# More would overflow a count of steps after the largest repeat.
MAX_STEPS = 1 << 53


class Sliding(NamedTuple):
    """A node of windows. A step on its `source` axis counts as `scale` of its taps' steps."""

    taps: Taps
    source: Rows
    target: Rows
    scale: int
    place: Value


class Resampler:
    """A model's graph for streams, with a history and a place for each node that needs them."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.slidings = traced, list[Sliding]()
        self.before, after = [*traced.scope.initial], list[Value]()
        made: dict[Any, Any] = {}
        for value in traced.whole.order:
            if isinstance(value, Node):
                operands: list[Any] = [x and made.get(x, x) for x in value.operands]
                if is_causal_window(value):
                    node = self._resumed(value, operands[0])
                    after += filter(None, node.results[1:])
                else:
                    name = f"{value.primitive} {value.kind}"
                    results = [None if y is None else like(y) for y in value.results]
                    node = Node(name, value.kernel, operands, results, value.rows)
                made.update(zip(value.results, node.results, strict=True))
            elif value.primitive != "result":
                inputs = [made.get(x, x) if isinstance(x, Value) else x for x in value.inputs]
                made[value] = Value(
                    value.primitive, value.kind, tuple(inputs), value.shape, value.dtype,
                    value.settings, value.rows,
                )  # fmt: skip
        self.outputs = {name: made[y] for name, y in traced.outputs.items()}
        self.after = [*[made[y] for y in traced.final], *after]
        given = [*traced.inputs.values(), *self.before, *[own.place for own in self.slidings]]
        self.section = Section(given, [*self.outputs.values(), *self.after], traced.scope.target)
        self.axes = {value.rows for value in self.section.order if value.rows > Rows.STEP}
        self.ends = np.cumsum([0, *[value.size for value in self.before]]).tolist()
        self.keeps_pace = all(y.rows == Rows.STEP for y in self.outputs.values())

    def _resumed(self, node: Node, x: Value) -> Node:
        (taps, kind), y = node.kernel.settings, node.output
        width = tap_width(node)
        place = placeholder("place", (2,), x.dtype)
        history = placeholder("state", (taps.span - 1, width), x.dtype) if taps.span > 1 else None
        self.before += filter(None, [history])
        self.slidings.append(Sliding(taps, x.rows, y.rows, x.size // width * taps.repeats, place))
        weights = node.kernel.weights
        return slide(x, taps, y.rows, y.shape, kind, weights=weights, history=history, place=place)

    def levels(self, flat: Array) -> list[Array]:
        """Views of flat states, which have a row for each stream."""
        parts = zip(self.before, self.ends, self.ends[1:], strict=False)
        return [flat[:, start:end].reshape(len(flat), *x.shape) for x, start, end in parts]

    def advance(
        self, weights: dict[Any, Any], given: Arrays, flat: Array, seen: Any
    ) -> tuple[list[Arrays], Array]:
        """From (streams, steps, ...) inputs: each stream's outputs, and the next flat states.

        `seen` has each stream's steps so far, or is one number for all of them.
        """
        size, steps = next(iter(given.values())).shape[:2]
        done = {axis: _completed(axis, seen) for axis in (Rows.STEP, *self.axes)}
        new = {axis: _completed(axis, seen + steps) - done[axis] for axis in done}
        values = weights | {self.traced.inputs[name]: x for name, x in given.items()}
        for taps, source, target, scale, place in self.slidings:
            values[place] = own = np.empty((size, 2), flat.dtype)
            own[:, 0] = done[target] * taps.stride - taps.before - done[source] * scale
            own[:, 1] = done[source] * scale
        following = np.empty_like(flat)
        values.update(zip(self.before, self.levels(flat), strict=True))
        values.update(zip(self.after, self.levels(following), strict=True))
        others = {
            axis: Extent(count) if type(count) is int else Extent(int(count.max()), count)
            for axis, count in new.items()
        }
        self.section.infer(values, Batch(size, steps, others=others))
        results: list[Arrays] = [{} for _ in range(size)]
        for name, y in self.outputs.items():
            counts = [new[y.rows]] * size if type(seen) is int else new[y.rows]
            for own_results, rows, count in zip(results, values[y], counts, strict=True):
                own_results[name] = rows[:count]
        return results, following


def _completed(axis: Rows, steps: Count) -> Count:
    """Padding in front comes with the first step, and not before it."""
    return axis.count(steps) * (steps > 0)


class ResampledStream(Stream):
    """`run` gives the steps of the output that its chunk completes, which may be none.

    Unless the model gives a step for each that it takes, so does `step`, and `step_many` gives a
    list of those. The state is a dict: the count of "steps" so far, the model's own state as
    "layers", and as "windows" the latest steps that the other layers still need.
    """

    __slots__ = ("_resampler", "_seen")

    def __init__(self, model: Runnable, state: State = None) -> None:
        self.model, self._shapes, cache = model, None, model._cache
        cache.resampler = cache.resampler or Resampler(model._stream_graph(resamples=True))
        self._resampler: Resampler = cache.resampler
        self.state = state

    @property
    def state(self) -> State:
        """A copy of the state. Assign to restore one, or a model's state to start from that."""
        layout = self.model._layout
        with self:
            flat, seen = self._flat_state.copy(), self._seen
        histories = self._resampler.levels(flat[None])[len(layout.shapes) :]
        return {"steps": seen, "layers": layout.public(flat), "windows": [x[0] for x in histories]}

    @state.setter
    def state(self, state: State) -> None:
        layout, seen = self.model._layout, 0
        flat = np.zeros(self._resampler.ends[-1], layout.dtype)
        if isinstance(state, Mapping):
            histories = self._resampler.levels(flat[None])[len(layout.shapes) :]
            if state.keys() != {"steps", "layers", "windows"} or (
                len(state["windows"]) != len(histories)
            ):
                raise ValueError(
                    f'state must have "steps", "layers" and {len(histories)} "windows", as that '
                    "of a stream of this model has"
                )
            for own, given in zip(histories, state["windows"], strict=True):
                name = "each of the state's windows"
                own[0] = check_shape(name, as_floats(name, given, flat.dtype), own.shape[1:])
            seen, state = check_count("steps", state["steps"], 0, MAX_STEPS), state["layers"]
        flat[: layout.size] = layout.flat(state)
        with self:
            self._flat_state, self._seen = flat, seen

    def reset(self) -> None:
        """Go back to the start."""
        self.state = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ResampledStream, (self.model, self.state)

    def _read(self, name: str, x: Any, leading: tuple[int | str, ...]) -> Arrays:
        """As (streams, steps, ...) arrays by name."""
        traced, x = self._resampler.traced, self.model._read_step(name, x, leading)
        arrays = {}
        for key, own in x.items() if type(x) is dict else [(traced.x.kind, x)]:
            added = 0 if leading == ("time",) else 1 if leading else (0, 1)
            arrays[key] = own = np.ascontiguousarray(np.expand_dims(own, added))
            if tokens := traced.scope.tokens.get(traced.inputs[key]):
                check_tokens(key, own, tokens, None)
        return arrays

    def _advance(self, streams: Sequence[Any], given: Arrays) -> list[Arrays]:
        """A long chunk goes in windows. No stream moves until all of it is done."""
        resampler, seen = self._resampler, [stream._seen for stream in streams]
        weights = resampler.traced.weights(self.model._snapshot())
        flat = np.array([stream._flat_state for stream in streams])
        steps = next(iter(given.values())).shape[1]
        first: Any = seen[0] if len(set(seen)) == 1 else np.array(seen, np.intp)
        size, pieces = max(resampler.traced.window_rows, MIN_WINDOW_STEPS), []
        for start in range(0, steps or 1, size):
            window = {name: x[:, start : start + size] for name, x in given.items()}
            results, following = resampler.advance(weights, window, flat, first + start)
            # Without steps, a state that an input gives has not yet begun.
            flat = following if steps else flat
            pieces.append(results)
        for stream, row in zip(streams, flat, strict=True):
            stream._flat_state, stream._seen = row.copy(), stream._seen + steps
        if len(pieces) == 1:
            return pieces[0]
        return [{name: np.concatenate([own[0][name] for own in pieces]) for name in results[0]}]

    def _step_in_general(self, x: Any, out: Any) -> Any:
        if out is not None:
            raise ValueError("out must be None in a stream whose layers pool, stride or pad")
        with self:
            (named,) = self._advance([self], self._read("x", x, ()))
        return _plain({k: y[0] for k, y in named.items()} if self._resampler.keeps_pace else named)

    def _run_in_general(self, chunk: Any) -> Any:
        with self:
            return _plain(self._advance([self], self._read("chunk", chunk, ("time",)))[0])

    def _step_many(self, streams: Sequence[Stream], X: Any) -> Any:
        check_one_model(streams)
        results = self._advance(streams, self._read("X", X, (len(streams),)))
        if not self._resampler.keeps_pace:
            return [*map(_plain, results)]
        return _plain({name: np.concatenate([own[name] for own in results]) for name in results[0]})


def _plain(named: Arrays) -> Any:
    return named if len(named) > 1 else named.popitem()[1]
