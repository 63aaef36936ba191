"""Following the time axis through a clip's graph, with a rule for each primitive."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..activations import clamp
from ..indexing import running_sum
from ..moves import expand, reshape, sliced, take, windows
from ..primitives import apply, reduce
from ..probing import Notes
from ..reference import evaluate, folded, slices
from ..rewriting import with_inputs
from ..values import SCATTERS, Tensor, Value, in_order, is_known
from . import moves
from .constants import continued, counting, linear
from .signals import Chunk, NotCausal, Signal, cut, resized

POOLS = "pools over time"


class Ending(NamedTuple):
    """What depends on where the clip ends. Only a cell's final state has a `tensor` so far."""

    refusal: str
    tensor: Tensor | None = None


Followed: TypeAlias = "Signal | Ending | Tensor"


class Follower:
    """Says what each value of the clip's graph is in the chunk's."""

    def __init__(self, chunk: Chunk, notes: Notes, clip_hops: int) -> None:
        self.chunk, self.notes, self.clip_hops = chunk, notes, clip_hops
        # For each signal, the node that made it lag, and the last that changed its length.
        self.lagged_by: dict[Signal, str] = {}
        self.resized_by: dict[Signal, str] = {}
        # The title of the node that each new value came from.
        self.origins: dict[Value, str] = {}
        self._final_states: dict[Signal, Sequence[Tensor | None]] = {}
        self._latched: list[Value] = []

    def follow(self, order: Sequence[Value], made: dict[Value, Followed]) -> None:
        """Adds to `made`, which has the inputs. A refusal counts only where it is used."""
        for value in order:
            if value in made:
                continue
            title = self.chunk.title = self.notes.origins.get(value, self.chunk.title)
            inputs = [made.get(x, x) if isinstance(x, Value) else x for x in value.inputs]
            try:
                y = made[value] = self._any(value, inputs)
            except NotCausal as error:
                y = made[value] = Ending(f"{title} {error}")
            if isinstance(new := y.body if isinstance(y, Signal) else y, Value):
                self.origins.setdefault(new, title)
            if isinstance(y, Signal):
                self._note_causes(y, value, inputs, title)

    def _note_causes(self, y: Signal, value: Value, inputs: list[Followed], title: str) -> None:
        given = [
            (x, old) for x, old in zip(inputs, value.inputs, strict=True) if isinstance(x, Signal)
        ]
        laggards = sorted(
            [x for x, _ in given if x in self.lagged_by], key=lambda x: x.lead / x.rate
        )
        # Padding makes up for a lag only if the steps that it adds are not used up again.
        is_padded = value.shape[y.axis] > y.runs * y.rate * self.clip_hops
        if y.lead < 0 or (laggards and is_padded):
            self.lagged_by[y] = self.lagged_by[laggards[0]] if laggards else title
        x, old = min(given, key=lambda pair: pair[0].exact / pair[0].rate)
        is_kept = old.shape[x.axis] * y.rate * y.runs == value.shape[y.axis] * x.rate * x.runs
        self.resized_by[y] = self.resized_by.get(x, title) if is_kept else title

    def _any(self, value: Value, inputs: list[Followed]) -> Followed:
        signals = {k: x for k, x in enumerate(inputs) if isinstance(x, Signal)}
        if not value.size:
            return np.zeros(value.shape, value.dtype)
        if value.kind == "join" and signals:
            return self._join(value, inputs)
        tensors = [x.tensor if isinstance(x, Ending) else x for x in inputs]
        given = [x for x in tensors if x is not None]
        if endings := [x for x in inputs if isinstance(x, Ending)]:
            if signals or value.primitive != "move" or len(given) < len(inputs):
                return Ending(endings[0].refusal)
            return Ending(endings[0].refusal, with_inputs(value, _plain(given)))
        if signals:
            rule = getattr(self, f"_{value.primitive}")
            y: Followed = rule(value, given, *next(iter(signals.items())))
            return y
        if value.kind == "running":
            return running_sum(_plain(given)[0], *value.settings)
        return with_inputs(value, _plain(given))

    def _stepwise(
        self, value: Value, inputs: Sequence[Signal | Tensor], axes: Mapping[int, int], axis: int
    ) -> Signal:
        """A node that treats each step alike. `axes` has the axis of time in its inputs."""
        signals = {k: x for k, x in enumerate(inputs) if isinstance(x, Signal)}
        like = min(signals.values(), key=lambda x: x.lead)
        like = dataclasses.replace(like, exact=min(x.exact for x in signals.values()))
        for k, x in signals.items():
            if (axes.get(k), like.rate, like.runs) != (x.axis, x.rate, x.runs):
                raise NotCausal("combines each step with other steps of the whole clip")
        aligned = {k: self._along_time(inputs[k], own, like) for k, own in axes.items()}
        lead = min(x.lead for x in aligned.values())
        aligned = {k: self.chunk.delayed(x, lead) for k, x in aligned.items()}

        def built(part: str, steps: int) -> Tensor:
            parts = {k: getattr(x, part) for k, x in aligned.items()}
            own = _plain([parts.get(k, x) for k, x in enumerate(inputs)])
            if value.kind == "running":
                return running_sum(own[0], *value.settings)
            shape = resized(value.shape, axis, like.runs * steps)
            y = Value(value.primitive, value.kind, tuple(own), shape, value.dtype, value.settings)
            return _as_run(y, value) if value.primitive == "recur" else folded(y)

        head = built("head", lead) if lead > 0 else None
        exact = min(x.exact for x in aligned.values())
        body = built("body", self.chunk.hops * like.rate)
        return Signal(body, axis, like.rate, lead, head, exact, like.runs)

    def _along_time(self, x: Signal | Tensor, axis: int, like: Signal) -> Signal:
        """A tensor that is as long as time here, though no step of input has a part in it."""
        if isinstance(x, Signal):
            return x
        if like.runs > 1:
            x = reshape(x, (*x.shape[:axis], like.runs, -1, *x.shape[axis + 1 :]))
            return self._along_time(x, axis + 1, dataclasses.replace(like, runs=1)).merged()
        if isinstance(x, Value):
            order, title = in_order([x], given=self._latched), self.chunk.title
            sources = [(value, self._source(value, x.shape[axis], like)) for value in order]
            made: dict[Value, Followed] = {value: y for value, y in sources if y is not None}
            self.follow(order, made)
            self.chunk.title, y = title, made.get(x)
            if isinstance(y, Signal) and (y.axis, y.rate, y.runs) == (axis, like.rate, 1):
                return y
        if not is_known(x):
            raise NotCausal("reads a value for each step from an input that time= does not name")
        return continued(self.chunk, x, axis, like)

    def _source(self, value: Value, length: int, like: Signal) -> Signal | None:
        """If the value counts to this length, or repeats another so often."""
        if value in self.notes.ranges and value.size == length:
            first, slope = (np.array([n], value.dtype) for n in self.notes.ranges[value])
            return linear(counting(self.chunk, like.rate, like.lead, length), first, slope, 0)
        if value.kind == "expand":
            (x,) = value.inputs
            shape = (1,) * (value.ndim - x.ndim) + x.shape
            for axis, sizes in enumerate(zip(shape, value.shape, strict=True)):
                if sizes == (1, length):
                    body, head = (
                        expand(x, resized(value.shape, axis, steps)) if steps > 0 else None
                        for steps in (self.chunk.hops * like.rate, like.lead)
                    )
                    assert body is not None
                    return Signal(body, axis, like.rate, like.lead, head, length)
        return None

    def _map(self, value: Value, inputs: list[Signal | Tensor], k: int, x: Signal) -> Signal:
        back = value.inputs[k].ndim - x.axis
        axes = {
            index: old.ndim - back
            for index, old in enumerate(value.inputs)
            if old.ndim >= back and old.shape[-back] != 1
        }
        return self._stepwise(value, inputs, axes, value.ndim - back)

    def _product(self, value: Value, inputs: list[Signal | Tensor], k: int, x: Signal) -> Signal:
        groups = value.ndim - 2
        if x.axis == (0 if k else groups):
            return self._stepwise(value, inputs, {0: groups, 1: 0}, groups)
        if k == 0 and x.axis < groups:
            return self._stepwise(value, inputs, {0: x.axis}, x.axis)
        if k == 1 and x.axis == x.body.ndim - 1:
            return self._stepwise(value, inputs, {1: x.axis}, groups + 1)
        raise NotCausal(POOLS)

    def _reduce(self, value: Value, inputs: list[Signal | Tensor], k: int, x: Signal) -> Signal:
        if value.kind == "running" and x.axis not in value.settings:
            return self._stepwise(value, inputs, {0: x.axis}, x.axis)
        if value.kind == "running" and x.runs == 1:
            return self._running_sum(x)
        if x.axis in value.settings or value.kind in SCATTERS:
            raise NotCausal(POOLS)
        axis = x.axis - sum(gone < x.axis for gone in value.settings)
        return self._stepwise(value, inputs, {0: x.axis}, axis)

    def _running_sum(self, x: Signal) -> Signal:
        initial = expand(np.zeros((), x.body.dtype), resized(x.body.shape, x.axis, 1))
        if x.head is not None:
            initial = reduce("sum", x.head, [x.axis], keepdims=True)
        name, total = self.chunk.carried(initial)
        terms = apply("where", self.chunk.is_before(x, 0), 0, x.body) if x.lead < 0 else x.body
        body = apply("add", running_sum(terms, x.axis), total)
        self.chunk.after[name] = cut(body, x.axis, -1)
        head = None if x.head is None else running_sum(x.head, x.axis)
        return dataclasses.replace(x, body=body, head=head)

    def _move(
        self, value: Value, inputs: list[Signal | Tensor], k: int, x: Signal
    ) -> Signal | Tensor:
        axis = x.axis
        match value.kind, value.settings:
            case "reshape", _:
                return moves.reshaped(self.chunk, x, value)
            case "expand", _:
                axis += value.ndim - x.body.ndim
            case "transpose", order:
                axis = order.index(axis)
            case "slice", ranges:
                others = dict(enumerate(slices(ranges)[:-1]))
                others[axis] = slice(None)
                y = x.mapped(lambda part: sliced(part, others))
                if ranges[axis] == range(value.inputs[0].shape[axis]):
                    return y
                found = moves.sliced_in_time(self.chunk, _in_one_run(y), ranges[axis])
                self._latched += [found] if isinstance(found, Value) else []
                return found
            case "windows", (along, stride, dilation) if along == axis:
                size = value.shape[-1]
                span = (size - 1) * dilation + 1
                return self.chunk.windowed(
                    _in_one_run(x), span, stride, lambda x: windows(x, axis, size, stride, dilation)
                )
            case "take", (along,):
                indices = value.inputs[1]
                if k == 0 and along == axis:
                    if not is_known(indices):
                        raise NotCausal("picks steps by indices that depend on the data")
                    return moves.taken_in_time(self.chunk, _in_one_run(x), evaluate(indices))
                axis += along if k else (indices.ndim - 1) * (along < axis)
        return self._stepwise(value, inputs, {k: x.axis}, axis)

    def _join(self, value: Value, inputs: list[Followed]) -> Followed:
        """Parts come before the longest signal, or last as long as it, or come after it."""
        parts = list(zip(inputs, value.settings, strict=True))
        signals = [(x, own[x.axis]) for x, own in parts if isinstance(x, Signal)]
        main, steps = max(signals, key=lambda pair: len(pair[1]))
        if any(x.axis != main.axis for x, _ in signals):
            raise NotCausal("joins values that have time on different axes")
        axis, middle = main.axis, steps[len(steps) // 2]
        if len(steps) != value.shape[axis]:
            _in_one_run(main)
        early, lasting = [], []
        for x, own in parts:
            if own[axis].start - own[axis].step >= middle:
                continue
            if isinstance(x, Ending):
                return Ending(x.refusal)
            if own[axis][-1] + own[axis].step <= middle:
                early.append((x, own))
            else:
                lasting.append((self._along_time(x, axis, main), own))
        whole = [(moves.after_its_front(self.chunk, x, own, early), own) for x, own in lasting]
        return moves.interleaved(self.chunk, whole, value)

    def _recur(self, value: Value, inputs: list[Signal | Tensor], k: int, x: Signal) -> Followed:
        if value.kind == "state":
            if x not in self._final_states:
                return self._stepwise(value, inputs, {0: 0}, 1)
            refusal = f"{self.chunk.title} pools over time, since the graph uses its final state"
            return Ending(refusal, self._final_states[x][value.settings[0]])
        cell, reverse, _ = value.settings
        first = 1 + len(cell.shapes(value.inputs[0].shape[2])) * len(reverse)
        states = range(first, first + len(cell.state_sizes))
        if k or x.axis != 1:
            # Each step of time is a sequence of its own, such as the bands of a spectrum.
            axes = {0: 0} | {index: int(index in states) for index in range(first, len(inputs))}
            return self._stepwise(value, inputs, axes, 0)
        if any(reverse):
            raise NotCausal("runs backwards in time")
        if any(isinstance(other, Signal) for other in inputs[1:]):
            raise NotCausal("takes its initial state from the whole clip")
        for lengths in _plain(inputs[states.stop :]):
            if not is_known(lengths) or (evaluate(lengths) != value.shape[1]).any():
                raise NotCausal("takes the sequences' lengths, which a stream does not have")
        weights, initial = _plain(inputs[1:first]), _plain(inputs[first : states.stop])
        return self._recur_in_time(value, _in_one_run(x), weights, initial)

    def _recur_in_time(
        self, value: Value, x: Signal, weights: list[Tensor], initial: list[Tensor]
    ) -> Signal:
        def run(
            part: Tensor, states: Sequence[Tensor], *more: Tensor
        ) -> tuple[Tensor, list[Tensor]]:
            shape, given = resized(value.shape, 1, part.shape[1]), (part, *weights, *states, *more)
            y = _as_run(
                Value("recur", value.kind, given, shape, value.dtype, value.settings), value
            )
            return y, [
                Value("recur", "state", (y,), h.shape, value.dtype, (k,))
                for k, h in enumerate(states)
            ]

        head, initial = (None, initial) if x.head is None else run(x.head, initial)
        names, states = zip(*map(self.chunk.carried, initial), strict=True)
        if x.lead >= 0:
            body, final = run(x.body, states)
        else:
            # The steps that do not exist yet are moved to the end, and left out by a length.
            batch, count, _ = x.body.shape
            missing = apply("multiply_add", self.chunk.clock(), -x.rate, -x.lead)
            missing, steps = clamp(missing, 0, count), np.arange(count)
            moved = take(x.body, clamp(apply("add", missing, steps), None, count - 1), 1)
            body, final = run(moved, states, expand(apply("subtract", count, missing), (batch,)))
            body = take(body, clamp(apply("subtract", steps, missing), 0, None), 1)
        self.chunk.after.update(zip(names, final, strict=True))
        y = dataclasses.replace(x, body=body, head=head)
        ends_with_input = x.exact == value.shape[1] == x.lead + x.rate * self.clip_hops
        self._final_states[y] = final if ends_with_input else [None] * len(final)
        return y


def _as_run(y: Value, like: Value) -> Value:
    """A cell is never folded, even on constants."""
    y.rows = like.rows
    return y


def _in_one_run(x: Signal) -> Signal:
    if x.runs > 1:
        raise NotCausal("works along an axis in which time is merged with the one before it")
    return x


def _plain(inputs: Sequence[Signal | Tensor]) -> list[Tensor]:
    return [x for x in inputs if not isinstance(x, Signal)]
