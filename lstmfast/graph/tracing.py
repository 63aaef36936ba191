"""A function of named arrays, traced to a graph and planned for each shape that it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._calls import Signature
from .._jobs import GuardJob
from ..checks import Array, Arrays, as_numbers
from .counters import kept_exact
from .lanes import fits_lanes, gains_from_lanes, in_lanes
from .lowering.schedule import Streams, Target
from .many import Together
from .plans import plan
from .symmetry import Mirroring
from .values import Shape, Tensor, Value, is_known, placeholder, weight
from .winograd import tiling

# The plans of this many shapes are kept. They share their weights.
MAX_PLANS = 32

Trace: TypeAlias = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
# For each input: its shape, and its bytes if its value is fixed in the plan.
Key: TypeAlias = tuple[tuple[Shape, bytes | None], ...]


class Multiple(str):
    """The name of a time axis whose steps must come so many at once."""

    of: int

    @classmethod
    def named(cls, of: int) -> Multiple:
        name = cls(f"a multiple of {of}")
        name.of = of
        return name


class Declared(NamedTuple):
    """A free axis has a name or None for its size, and a shape of None has any axes."""

    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]

    def allows(self, shape: Shape) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                n == m if isinstance(n, int) else not m % _unit(n)
                for n, m in zip(self.shape, shape, strict=True)
            )
        )

    def sized(self, free: int = 1, named: Mapping[Any, int] | None = None) -> Shape:
        """With sizes for the free axes: by their names, or else `free`."""
        known = named or {}
        return tuple(
            n if isinstance(n, int) else known.get(n, free * _unit(n)) for n in self.shape or ()
        )

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype} of any shape"
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"{self.dtype} ({sizes}{',' * (len(self.shape) == 1)})"


def _unit(size: object) -> int:
    return size.of if isinstance(size, Multiple) else 1


class Function(Protocol):
    """What a `Graph` computes, apart from its weights and sizes. Its `str` lists its nodes."""

    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    # The inputs whose values decide a shape or a branch.
    fixed: Collection[str]
    # The weights that do so.
    deciding: Collection[str]
    # The weights that training leaves alone: those, statistics and fixed tables.
    untrained: Collection[str]

    def bind(self, weights: Mapping[str, Value]) -> Trace:
        """What builds the graph from its inputs. A fixed input comes as an array."""


def read_input(name: str, value: Any, declared: Declared) -> Array:
    """A plain array of the declared dtype. Only floats may lose precision on the way."""
    array = as_numbers(f"input {name!r}", value)
    if not declared.allows(array.shape):
        raise ValueError(f"input {name!r} must be {declared}, got shape {array.shape}")
    with np.errstate(all="ignore"):
        clean = np.require(array, declared.dtype, ["C", "A", "E"])
    if declared.dtype.kind != "f" and clean is not array and not np.array_equal(clean, array):
        raise ValueError(f"input {name!r} must be {declared}, got other {array.dtype} values")
    return clean


def read_inputs(given: Mapping[str, Any], declared: Mapping[str, Declared]) -> Arrays:
    unknown = [name for name in given if name not in declared]
    if missing := [name for name in declared if name not in given] or unknown:
        cause = f"{unknown[0]!r:.100} is not an input" if unknown else f"{missing[0]!r} is missing"
        raise ValueError(f"the inputs are {list(declared)}, and {cause}")
    return {name: read_input(name, given[name], own) for name, own in declared.items()}


class Plans:
    """A function's plans on one set of weights. `state` maps outputs to the inputs they feed."""

    def __init__(
        self, function: Function, weights: Arrays, state: Mapping[str, str], target: Target
    ) -> None:
        self.function, self.state = function, state
        self.trace = function.bind({name: weight(name, array) for name, array in weights.items()})
        self.input_names = [name for name in function.inputs if name not in state.values()]
        self.output_names = [name for name in function.outputs if name not in state]
        # Without a reference back, the weights are freed as soon as they are replaced.
        self._planner = Planner(
            function, self.trace, [*self.input_names, *state.values()],
            [*self.output_names, *state], state, target, Mirroring(bool(target.precisions)),
        )  # fmt: skip
        self._planned = functools.lru_cache(MAX_PLANS)(self._planner.for_one)
        # These outlive their streams, since new ones keep coming.
        self._planned_for_many = functools.lru_cache(MAX_PLANS)(self._planner.for_many)
        # The plan that the next call is likeliest to fit.
        self.latest: Signature | None = None
        self._state_shapes: dict[Key, dict[str, Shape]] = {}

    def read(self, given: Mapping[str, Any]) -> Arrays:
        """The inputs that are not state, checked and converted."""
        return read_inputs(given, {name: self.function.inputs[name] for name in self.input_names})

    def signature(self, arrays: Arrays, state_shapes: Mapping[str, Shape]) -> Signature:
        """The plan for what `read` gave."""
        return self._planned(self._key(arrays, state_shapes))

    def together(self, arrays: Arrays, state_shapes: Mapping[str, Shape]) -> Callable[[], Together]:
        """What plans the same call for many streams, when that is first needed."""
        key = self._key(arrays, state_shapes)
        return functools.cache(functools.partial(self._planned_for_many, key))

    def graph(self, arrays: Arrays) -> dict[str, Tensor]:
        """The outputs for such inputs, as the function builds them."""
        key = self._key(arrays, self.state_shapes(arrays))
        return self._planner.traced(key, takes_tiles=False)[1]

    def _key(self, arrays: Arrays, state_shapes: Mapping[str, Shape] | None = None) -> Key:
        fixed = self.function.fixed
        key = [(x.shape, x.tobytes() if n in fixed else None) for n, x in arrays.items()]
        states = [(state_shapes[name], None) for name in self.state.values() if state_shapes]
        return *key, *states

    def state_shapes(self, arrays: Arrays) -> dict[str, Shape]:
        """Those of a zero state that goes with these inputs."""
        key = self._key(arrays)
        if (shapes := self._state_shapes.get(key)) is None:
            if len(self._state_shapes) >= MAX_PLANS:
                self._state_shapes.clear()
            shapes = self._state_shapes[key] = self._find_state_shapes(arrays)
        return shapes

    def _find_state_shapes(self, arrays: Arrays) -> dict[str, Shape]:
        """A free axis of a state is as long as an input's of the same name, or else as any."""
        if hasattr(self.trace, "state_shapes"):
            # A function that has made its own state knows them.
            return dict(self.trace.state_shapes(arrays))
        declared = self.function.inputs
        free = [
            (axis, size)
            for name, x in arrays.items()
            for axis, size in zip(declared[name].shape or [None] * x.ndim, x.shape, strict=True)
            if not isinstance(axis, int)
        ]
        named, errors = {axis: size for axis, size in free if axis}, []
        for size in dict.fromkeys([*[size for _, size in free], 1]):
            shapes = {name: declared[name].sized(size, named) for name in self.state.values()}
            try:
                self.signature(arrays, shapes)
            except ValueError as error:
                errors.append(error)
            else:
                return shapes
        raise errors[0]


class Planner(NamedTuple):
    """The names end with those of the state."""

    function: Function
    trace: Trace
    input_names: list[str]
    output_names: list[str]
    state: Mapping[str, str]
    target: Target
    mirroring: Mirroring

    def for_one(self, key: Key) -> Signature:
        signature = self._signature(key, takes_tiles=True)
        if any(isinstance(job, GuardJob) for job in signature.plan.jobs):
            signature.fallback = functools.cache(lambda: self._signature(key, takes_tiles=False))
        return signature

    def _signature(self, key: Key, takes_tiles: bool) -> Signature:
        try:
            inputs, outputs = self.traced(key, takes_tiles)
            return plan(inputs, self.mirroring.applied_to(outputs), self.target, len(self.state))
        except ValueError as error:
            pairs = zip(self.input_names, key, strict=True)
            shapes = ", ".join(f"{name!r} of shape {shape}" for name, (shape, _) in pairs)
            raise ValueError(f"the graph cannot take {shapes:.600}: {error}") from error

    def for_many(self, key: Key) -> Together:
        inputs, outputs = self.traced(key, takes_tiles=True)
        outputs, width = self.mirroring.applied_to(outputs), 0
        if fits_lanes(outputs) and gains_from_lanes(outputs):
            width = self.target.streams_in_lanes
            inputs, outputs = in_lanes(inputs, outputs, width)
        streams = Streams.IN_LANES if width else Streams.AS_ROWS
        return Together(plan(inputs, outputs, self.target, len(self.state), streams), width)

    def traced(self, key: Key, takes_tiles: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs: dict[str, Tensor] = {}
        for name, (shape, data) in zip(self.input_names, key, strict=True):
            dtype = self.function.inputs[name].dtype
            inputs[name] = (
                placeholder(name, shape, dtype)
                if data is None
                else np.frombuffer(data, dtype).reshape(shape)
            )
        with tiling(takes_tiles, self.target.precisions):
            outputs = dict(self.trace(inputs))
        for after, before in self.state.items():
            if outputs[after].shape != inputs[before].shape:
                raise ValueError(
                    f"the output {after!r} has shape {outputs[after].shape}, so it cannot feed "
                    f"{before!r}"
                )
            is_counted = outputs[after].dtype.kind in "iu" and not is_known(outputs[after])
            if is_counted and self.target.dtype == np.float32:
                outputs[after] = kept_exact(outputs[after])
        return inputs, {name: outputs[name] for name in self.output_names}
