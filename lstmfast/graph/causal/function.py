"""A function of whole clips as one of chunks, with its history among its inputs and outputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...checks import Arrays, Shapes, check_count
from ..limits import within_limits
from ..probing import Notes, probing
from ..reference import evaluate
from ..tracing import Declared, Function, Multiple, Trace
from ..values import Shape, Tensor, Value, in_order, is_known, key_of, placeholder, weight
from .following import Ending, Followed, Follower
from .signals import Chunk, LongerHop, Signal, resized

# The clip is the first of these that the file's limits allow. A trace computes nothing, so a long
# one is cheap, and it shows cuts that a short one would hide. Usual strides divide them.
CLIP_LENGTHS = (2**10 * 3**2 * 5**2 * 7**2, 2**9 * 3**2 * 5, 2**7 * 3 * 5, 2**5 * 3)
MAX_HOP = 1 << 16
# What is tried at import for the free axes other than time.
FREE_SIZES = (1, 64)
MAX_CLIPS = 8

# Each input's shape for one step.
Sizes = tuple[Shape, ...]


class Refusal(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the graph cannot stream along time: {cause}")


class Clip(NamedTuple):
    """The source's graph on so many steps."""

    steps: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    order: list[Value]
    notes: Notes


class Streamed(NamedTuple):
    """A chunk's graph. `axes` has the axis of time of each output that has one."""

    outputs: dict[str, Tensor]
    axes: dict[str, int]
    chunk: Chunk
    origins: dict[Value, str]


class Causal:
    """`time` has the time axis of some inputs. The source's own `state` pairs start at zero.

    The pairs are then left out, since whatever they would carry is carried anyway.
    """

    def __init__(
        self, source: Function, time: Mapping[str, int], state: Mapping[str, str], weights: Arrays
    ) -> None:
        self.source, self.time, self.zeroed = source, time, set(state.values())
        self.fixed, self.deciding, self.untrained = source.fixed, source.deciding, source.untrained
        self.given = {n: own for n, own in source.inputs.items() if n not in self.zeroed}
        self.wanted = [name for name in source.outputs if name not in state]
        self.declared_steps, self.hop = _declared_steps(self.given, time), 1
        if fixed := sorted(source.fixed):
            raise Refusal(f"the input {fixed[0]!r:.200} decides a shape: give it in constants=")
        bound = Bound(self, {name: weight(name, array) for name, array in weights.items()})
        found = self._first_that_works(bound)
        self.axes, self.first_state = found.axes, _shapes(found.chunk.before)
        self.inputs = {n: self._in_hops(own, time.get(n)) for n, own in self.given.items()}
        self.outputs = {name: source.outputs[name] for name in self.wanted}
        for name, axis in self.axes.items():
            if (shape := self.outputs[name].shape) and len(shape) == found.outputs[name].ndim:
                self.outputs[name] = self.outputs[name]._replace(shape=_with(shape, axis, None))
        is_free = any(
            not isinstance(size, int) and axis != time.get(name)
            for name, own in self.given.items()
            for axis, size in enumerate(own.shape or ())
        )
        self.pairs = {f"{name}, next": name for name in self.first_state}
        if taken := {*self.pairs, *self.first_state} & {*source.inputs, *source.outputs}:
            raise Refusal(f"its state needs the name {min(taken)!r:.200}, which the file has taken")
        for after, before in self.pairs.items():
            h = found.chunk.before[before]
            declared = Declared((None,) * h.ndim if is_free else h.shape, h.dtype)
            self.inputs[before] = self.outputs[after] = declared

    def __str__(self) -> str:
        return str(self.source)

    def bind(self, weights: Mapping[str, Value]) -> Trace:
        return Bound(self, weights)

    def _in_hops(self, declared: Declared, axis: int | None) -> Declared:
        if axis is None or declared.shape is None:
            return declared
        size = "time" if self.hop == 1 else Multiple.named(self.hop)
        return declared._replace(shape=_with(declared.shape, axis, size))

    def _first_that_works(self, bound: Bound) -> Streamed:
        errors: dict[Sizes, ValueError] = {}
        for free in FREE_SIZES:
            sizes = self.sizes({name: own.sized(free) for name, own in self.given.items()})
            try:
                if sizes not in errors:
                    return self._checked(bound, sizes)
            except Refusal:
                raise
            except ValueError as error:
                errors[sizes] = error
        raise Refusal(f"it cannot be traced on a long clip: {next(iter(errors.values()))}")

    def _checked(self, bound: Bound, sizes: Sizes) -> Streamed:
        """Finds the hop. Then a clip of another length must give the same graph for a chunk."""
        while True:
            clip = bound.clip(sizes, self.hop)
            try:
                found = bound.streamed(clip, self.hop, 1, {})
                break
            except LongerHop as longer:
                self.hop *= longer.factor
                steps = self.declared_steps or 2 * self.hop
                if self.hop > MAX_HOP or self.hop >= steps:
                    raise Refusal(f"{longer.title} needs the whole clip at once") from None
                if steps % self.hop:
                    raise Refusal(
                        f"{longer.title} takes {self.hop} steps at a time, which does not divide "
                        f"the file's {steps}: export it with a free time axis"
                    ) from None
        if not self.declared_steps:
            other = bound.traced(sizes, (clip.steps // self.hop * 2 // 3 | 1) * self.hop)
            try:
                _compare(found, bound.streamed(other, self.hop, 1, {}))
            except LongerHop as longer:
                raise Refusal(f"{longer.title} needs the whole clip at once") from None
        return found

    def sizes(self, shapes: Mapping[str, Shape]) -> Sizes:
        return tuple([
            resized(shapes[n], self.time[n], 1) if n in self.time else shapes[n] for n in self.given
        ])  # fmt: skip

    def steps_in(self, shapes: Mapping[str, Shape]) -> int:
        counts = {name: shapes[name][axis] for name, axis in self.time.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"the inputs must have equally many steps, got {counts!s:.300}")
        return counts.popitem()[1]


class Bound:
    """Traces chunks on one set of weights."""

    def __init__(self, function: Causal, weights: Mapping[str, Value]) -> None:
        self.function, self.trace = function, function.source.bind(weights)
        self.stored = sum(value.size for value in weights.values())
        self._clips: dict[tuple[Sizes, int], Clip] = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = self._on(_shapes(inputs), inputs)
        after = {name: found.chunk.after[before] for name, before in self.function.pairs.items()}
        return found.outputs | after

    def state_shapes(self, arrays: Arrays) -> Shapes:
        return _shapes(self._on(_shapes(arrays), {}).chunk.before)

    def _on(self, shapes: Shapes, inputs: Mapping[str, Tensor]) -> Streamed:
        function, hop = self.function, self.function.hop
        if not (steps := function.steps_in(shapes)):
            raise ValueError("a plan needs at least one step")
        try:
            found = self.streamed(self.clip(function.sizes(shapes), hop), hop, steps // hop, inputs)
        except LongerHop:
            found = None
        if not found or (found.axes, set(found.chunk.before)) != (
            function.axes,
            set(function.first_state),
        ):
            raise Refusal("on inputs of these sizes it treats time in another way")
        return found

    def clip(self, sizes: Sizes, hop: int) -> Clip:
        if (clip := self._clips.get((sizes, hop))) is None:
            if len(self._clips) >= MAX_CLIPS:
                self._clips.clear()
            clip = self._clips[sizes, hop] = self._longest_clip(sizes, hop)
        return clip

    def _longest_clip(self, sizes: Sizes, hop: int) -> Clip:
        if self.function.declared_steps:
            return self.traced(sizes, self.function.declared_steps)
        *longer, shortest = dict.fromkeys([hop * max(-(-n // hop), 8) for n in CLIP_LENGTHS])
        for steps in longer:
            with contextlib.suppress(ValueError):
                return self.traced(sizes, steps)
        return self.traced(sizes, shortest)

    def traced(self, sizes: Sizes, steps: int) -> Clip:
        function, inputs = self.function, dict[str, Tensor]()
        free: dict[Any, int] = {}
        for (name, declared), shape in zip(function.given.items(), sizes, strict=True):
            axis = function.time.get(name)
            own = shape if axis is None else resized(shape, axis, steps)
            inputs[name] = placeholder(name, own, declared.dtype)
            for k, size in enumerate(function.source.inputs[name].shape or ()):
                free |= {} if k == axis or isinstance(size, int) else {size: shape[k]}
        for name in function.zeroed:
            declared = function.source.inputs[name]
            shape = declared.sized(next(iter(free.values()), 1), free)
            inputs[name] = np.broadcast_to(np.zeros((), declared.dtype), shape)
        with probing() as notes:
            outputs = self.trace(inputs)
        outputs = {name: outputs[name] for name in function.wanted}
        order = in_order(outputs.values(), into_known=False)
        _spread(notes.origins, order)
        return Clip(steps, inputs, outputs, order, notes)

    def streamed(self, clip: Clip, hop: int, hops: int, inputs: Mapping[str, Tensor]) -> Streamed:
        """Inputs and state that are not given get placeholders."""
        follower = Follower(chunk := Chunk(hops, inputs), clip.notes, clip.steps // hop)
        made: dict[Value, Followed] = {}
        elements = 0
        for name in self.function.given:
            old, axis = clip.inputs[name], self.function.time.get(name)
            assert isinstance(old, Value)
            shape = old.shape if axis is None else resized(old.shape, axis, hops * hop)
            x = inputs[name] if name in inputs else placeholder(name, shape, old.dtype)
            made[old] = x if axis is None else Signal(x, axis, hop, 0, None, clip.steps)
            elements += x.size
        with within_limits(len(clip.order), self.stored, elements):
            follower.follow(clip.order, made)
            found = {
                name: _output(follower, name, y, made.get(y, y) if isinstance(y, Value) else y)
                for name, y in clip.outputs.items()
            }
        if not (axes := {n: y.axis for n, y in found.items() if isinstance(y, Signal)}):
            name, y = next(iter(clip.outputs.items()))
            origin = clip.notes.origins.get(y) if isinstance(y, Value) else None
            raise Refusal(f"the output {name!r:.200} of {origin or 'the file'} has no time axis")
        outputs = {name: y.body if isinstance(y, Signal) else y for name, y in found.items()}
        return Streamed(outputs, axes, chunk, follower.origins)


def _output(follower: Follower, name: str, old: Tensor, y: Followed) -> Signal | Tensor:
    """It must have the clip's own steps, each as soon as its input has come."""
    output = f"the output {name!r:.200}"
    if isinstance(y, Ending):
        if y.tensor is None:
            raise Refusal(f"{y.refusal}, and {output} depends on that")
        return y.tensor
    if not isinstance(y, Signal):
        return y
    if y.lead < 0:
        raise Refusal(f"{follower.lagged_by[y]} looks ahead, so {output} needs later steps")
    last = follower.resized_by.get(y, "the file")
    if y.runs > 1:
        raise Refusal(f"{output} has time merged with the axis before it")
    if old.shape[y.axis] != y.rate * follower.clip_hops:
        raise Refusal(
            f"after {last}, {output} has {old.shape[y.axis]} steps where a stream would give "
            f"{y.rate * follower.clip_hops}"
        )
    if y.exact < old.shape[y.axis]:
        raise Refusal(f"after {last}, the last steps of {output} depend on where the clip ends")
    follower.chunk.title = output
    return follower.chunk.delayed(y, 0)


def _spread(origins: dict[Value, str], order: list[Value]) -> None:
    """The values within a node get the title of its results."""
    for value in reversed(order):
        for x in value.inputs if value in origins else ():
            if isinstance(x, Value):
                origins.setdefault(x, origins[value])


def _compare(first: Streamed, second: Streamed) -> None:
    def results(found: Streamed) -> list[Tensor]:
        return [*found.outputs.values(), *found.chunk.after.values()]

    order, others = (in_order(results(found), into_known=False) for found in (first, second))
    _spread(first.origins, order)
    for a, b in itertools.zip_longest([*order, *results(first)], [*others, *results(second)]):
        if a is None or b is None or not _is_like(a, b, with_inputs=True):
            title = first.origins.get(a) if isinstance(a, Value) else None
            raise Refusal(f"what {title or 'it'} computes depends on the length of the clip")


def _is_like(a: Tensor, b: Tensor, with_inputs: bool = False) -> bool:
    if (a.shape, is_known(a)) != (b.shape, is_known(b)):
        return False
    if is_known(a):
        return key_of(a) == key_of(b) or np.allclose(evaluate(a), evaluate(b), 1e-6, 0, True)
    assert isinstance(a, Value) and isinstance(b, Value)
    return (a.kind, a.settings, len(a.inputs)) == (b.kind, b.settings, len(b.inputs)) and (
        not with_inputs or all(map(_is_like, a.inputs, b.inputs))
    )


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: x.shape for name, x in tensors.items()}


def _with(shape: tuple[Any, ...], axis: int, size: Any) -> tuple[Any, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


def check_time(time: Any, inputs: Mapping[str, Declared]) -> dict[str, int]:
    """With each axis counted from 0."""
    if not isinstance(time, Mapping):
        raise TypeError(f"time must map inputs to their time axes, got {time!r:.80}")
    if not time or not time.keys() <= inputs.keys():
        raise ValueError(f"time must name inputs among {list(inputs)!s:.300}, got {time!r:.200}")
    axes = {}
    for name, axis in time.items():
        if not (shape := inputs[name].shape):
            raise ValueError(f"the input {name!r:.200} declares no axes, so it cannot have time")
        axes[name] = check_count(f"time[{name!r}]", axis, -len(shape), len(shape) - 1) % len(shape)
    return axes


def _declared_steps(inputs: Mapping[str, Declared], time: Mapping[str, int]) -> int:
    """The clip's length if the file fixes it, and else 0."""
    sizes = {name: (inputs[name].shape or ())[axis] for name, axis in time.items()}
    for name, own in inputs.items():
        for axis, size in enumerate(own.shape or ()):
            if isinstance(size, str) and size in sizes.values() and name not in time:
                raise ValueError(
                    f"time must also have {name!r:.200}: {axis}, since the file calls that axis "
                    f"{size!r:.80} too"
                )
    fixed = {size for size in sizes.values() if isinstance(size, int)}
    if len(fixed) > 1 or min(fixed, default=2) < 2:
        raise ValueError(
            f"the time axes must be free, or have one length of 2 or more, got {sizes!s:.300}. "
            "A file that takes one frame at a time needs state= instead"
        )
    return max(fixed, default=0)
