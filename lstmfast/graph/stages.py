"""Training a graph of fixed shapes, such as an imported one, with plans that hold no weights.

The weights become inputs. A first stage makes from them all that depends on nothing else, once for
each update. The rest is cut at its cells, since each of those has a batch and steps of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..cells.wiring import compile_cell
from ..checks import Array, Arrays
from . import steps
from .batches import Batch
from .gradients import Source, is_float
from .lowering.schedule import Target
from .sections import Section, Values
from .values import Rows, Shape, Tensor, Value, in_order, is_known, placeholder
from .weights import Matrices, Owner

# The gradients so far: an array for a value, and a dict of them for a cell's packing.
Gradients: TypeAlias = dict[Any, Any]
# Takes the gradients of a stage's outputs, and adds those of its inputs that are active.
Pullback: TypeAlias = Callable[[Gradients, Collection[Value]], None]


def _accumulate(gradients: Gradients, key: Any, gradient: Array) -> None:
    gradients[key] = gradients[key] + gradient if key in gradients else gradient


def _array_of(x: Tensor, values: Values, streams: int, dtype: np.dtype[Any]) -> Array:
    """With a first axis for the streams, which share what comes from constants and weights."""
    array: Array = values[x] if isinstance(x, Value) else np.array(x, dtype, order="C")[None]
    return array if len(array) == streams else np.broadcast_to(array, (streams, *x.shape))


class Stage:
    """Maps, moves, products and reductions."""

    def __init__(self, inputs: list[Value], outputs: list[Value], target: Target) -> None:
        self.inputs, self.outputs, self.dtype = inputs, outputs, target.dtype
        self.section = Section(inputs, outputs, target)

    def forward(self, values: Values, streams: int) -> Pullback:
        batch = Batch(streams, 1)
        own: Values = {x: _array_of(x, values, streams, self.dtype) for x in self.inputs}
        backward = self.section.forward(own, batch)
        values.update({y: own[y] for y in self.outputs})
        shared = {x for x in self.inputs if len(values[x]) != streams}

        def pull_back(gradients: Gradients, active: Collection[Value]) -> None:
            seeds = {y: gradients.pop(y) for y in self.outputs if y in gradients}
            wanted: frozenset[Source] = frozenset([x for x in self.inputs if x in active])
            if seeds and wanted:
                for x, dx in backward(seeds, wanted, {}).items():
                    _accumulate(gradients, x, dx.sum(0, keepdims=True) if x in shared else dx)

        return pull_back


class Recurrence:
    """A node of `primitives.recur`, on other `inputs`. The streams join its batch."""

    def __init__(self, node: Value, inputs: Sequence[Tensor], target: Target) -> None:
        (cell, reverse, tokens), (self.x, *rest) = node.settings, inputs
        self.dtype, self.ways = target.dtype, len(reverse)
        shape: Shape = self.x.shape
        self.size, self.steps, features = shape
        roles, suffixes = list(cell.shapes(features)), ("", "_reverse")[: self.ways]
        program, _ = compile_cell(cell, features, self.dtype, target.isa, (), False, False, tokens)
        self.packing = Matrices(Owner(0, ""), program, target.backend, roles, suffixes)
        self.weights = dict(zip(self.packing.names, rest, strict=False))
        # With a table of tokens, the bias is already in its sums.
        is_summed = tokens and cell.biases_input
        self.unread = [f"bias{suffix}" for suffix in suffixes if is_summed]
        rest, count = rest[len(self.weights) :], len(cell.state_sizes)
        self.initial, self.lengths = rest[:count], rest[count:]
        self.inputs = [x for x in inputs if isinstance(x, Value)]
        self.outputs = [placeholder("cell", y.shape, node.dtype) for y in (node, *self.initial)]

        x = placeholder("x", (features,), self.dtype, Rows.STEP)
        states = [placeholder("state", (n,), self.dtype) for n in cell.state_sizes * self.ways]
        loop = steps.recur(node.kind, x, program, self.packing, reverse, states, node.shape[2:])
        self.loop = Section([x, *states], [*filter(None, loop.results)], target)

    def packed(self, values: Values) -> Any:
        arrays = {k: _array_of(x, values, 1, self.dtype)[0] for k, x in self.weights.items()}
        return self.packing.pack(arrays, None)

    def forward(self, values: Values, streams: int) -> Pullback:
        given = [_array_of(x, values, streams, self.dtype) for x in (self.x, *self.initial)]
        batch = Batch(streams * self.size, self.steps, self._read_lengths(values, streams))
        own: Values = dict(zip(self.loop.inputs, self._to_loop(given), strict=True))
        own[self.packing] = values[self.packing]
        backward = self.loop.forward(own, batch)
        results = self._from_loop([own[y] for y in self.loop.outputs], streams)
        values.update(zip(self.outputs, results, strict=True))
        rows = {x: len(values[x]) for x in self.inputs}

        def pull_back(gradients: Gradients, active: Collection[Value]) -> None:
            if not any(y in gradients for y in self.outputs):
                return
            seeds = self._to_loop([
                gradients.pop(y) if y in gradients else np.zeros((streams, *y.shape), self.dtype)
                for y in self.outputs
            ])  # fmt: skip
            x, *states = self.loop.inputs
            wanted: set[Source] = {*states, *[x] * _is_among(self.x, active)}
            if any(_is_among(weight, active) for weight in self.weights.values()):
                wanted.add(self.packing)
            found = backward(
                dict(zip(self.loop.outputs, seeds, strict=True)), frozenset(wanted),
                gradients.setdefault(self.packing, {}),
            )  # fmt: skip
            results = self._from_loop([found.get(x) for x in self.loop.inputs], streams)
            for given, dx in zip((self.x, *self.initial), results, strict=True):
                if isinstance(given, Value) and given in active:
                    total = dx if rows[given] == streams else dx.sum(0, keepdims=True)
                    _accumulate(gradients, given, total)

        return pull_back

    def unpack_gradient(self, gradients: Gradients) -> None:
        for name, gradient in gradients.pop(self.packing, {}).items():
            if isinstance(weight := self.weights[name], Value) and name not in self.unread:
                _accumulate(gradients, weight, gradient[None])

    def _read_lengths(self, values: Values, streams: int) -> Array | None:
        if not self.lengths:
            return None
        lengths = _array_of(self.lengths[0], values, streams, self.dtype).ravel()
        if len(wrong := lengths[~((lengths >= 0) & (lengths <= self.steps))]):
            raise ValueError(
                f"a sequence's length must be from 0 to {self.steps}, got {wrong[0]:.0f}"
            )
        return lengths.astype(np.intp)

    def _to_loop(self, arrays: list[Array]) -> list[Array]:
        """From a sequence and (streams, directions, batch, units) to each direction's states."""
        levels = [h[:, way] for way in range(self.ways) for h in arrays[1:]]
        return [np.ascontiguousarray(x).reshape(-1, *x.shape[2:]) for x in (arrays[0], *levels)]

    def _from_loop(self, arrays: list[Any], streams: int) -> list[Any]:
        parts: list[Any] = [
            x if x is None else x.reshape(streams, self.size, *x.shape[1:]) for x in arrays
        ]
        (x, *levels), count = parts, len(self.initial)
        return [x, *[np.stack(levels[first::count], 1) for first in range(count)]]


def _is_among(x: Tensor, values: Collection[Value]) -> bool:
    return isinstance(x, Value) and x in values


class Prepared(NamedTuple):
    """What the first stage has made of one set of weights."""

    values: Values
    pull_back: Pullback


class Stages:
    """The graph between these inputs and outputs, and its `weights`, each by name."""

    def __init__(
        self, inputs: Mapping[str, Value], outputs: Mapping[str, Tensor], target: Target
    ) -> None:
        self.inputs, self.dtype = inputs, target.dtype
        self.weights: dict[str, Value] = {}
        made: dict[Value, Value] = {x: x for x in inputs.values()}
        cells: dict[Value, Recurrence] = {}
        # The most cells on a way from the inputs to a value.
        depths: dict[Value, int] = {}
        for old in in_order(outputs.values(), given=made):
            operands = tuple([made[x] if isinstance(x, Value) else x for x in old.inputs])
            depths[old] = max([depths.get(x, 0) for x in _values(old.inputs)], default=0)
            if old.primitive == "weight":
                made[old] = self.weights[old.kind] = placeholder(old.kind, old.shape, old.dtype)
            elif old.primitive != "recur":
                outline = old.shape, old.dtype, old.settings
                made[old] = Value(old.primitive, old.kind, operands, *outline, Rows.SEQUENCE)
            elif old.kind == "state":
                made[old] = cells[steps.computed(old.inputs[0])].outputs[1 + old.settings[0]]
            else:
                cells[old] = Recurrence(old, operands, target)
                made[old], depths[old] = cells[old].outputs[0], depths[old] + 1
        self.outputs = {k: made[y] if isinstance(y, Value) else y for k, y in outputs.items()}
        self.cells = list(cells.values())

        groups = [
            [cells[node] for node in nodes]
            for _, nodes in itertools.groupby(sorted(cells, key=depths.__getitem__), depths.get)
        ]
        ends = [[new for old, new in made.items() if is_known(old)]]
        ends += [[x for cell in group for x in cell.inputs] for group in groups]
        self.first, *between = _cut([*ends, _values(self.outputs.values())], target)
        self.rest: list[Stage | Recurrence] = []
        for stage, group in zip(between, [*groups, []], strict=True):
            self.rest += [stage, *group] if stage.outputs else group
        self._active: dict[frozenset[Value], set[Value]] = {}

    def prepare(self, weights: Arrays) -> Prepared:
        values: Values = {x: weights[name][None] for name, x in self.weights.items()}
        pull_back = self.first.forward(values, 1)
        values.update({cell.packing: cell.packed(values) for cell in self.cells})
        return Prepared(values, pull_back)

    def forward(self, prepared: Prepared, given: Arrays, streams: int) -> tuple[Arrays, Pullback]:
        """Each array has a first axis of independent streams. Backward may read all of them."""
        values = prepared.values | {x: given[name] for name, x in self.inputs.items()}
        pullbacks = [stage.forward(values, streams) for stage in self.rest]

        def pull_back(gradients: Gradients, active: Collection[Value]) -> None:
            for own in reversed(pullbacks):
                own(gradients, active)

        outputs = {k: _array_of(y, values, streams, self.dtype) for k, y in self.outputs.items()}
        return outputs, pull_back

    def active(self, inputs: Collection[str], weights: Collection[str]) -> set[Value]:
        """The values between stages that lie on a way from these to the outputs."""
        sources = frozenset([
            *[x for name, x in self.inputs.items() if name in inputs and is_float(x)],
            *[x for name, x in self.weights.items() if name in weights],
        ])  # fmt: skip
        if (active := self._active.get(sources)) is None:
            active = set(sources)
            for stage in (self.first, *self.rest):
                if isinstance(stage, Stage):
                    for value in filter(is_float, stage.section.order):
                        if not active.isdisjoint(_values(value.inputs)):
                            active.add(value)
                elif not active.isdisjoint(stage.inputs):
                    active.update(stage.outputs)
            self._active[sources] = active
        return active

    def seed(self, prepared: Prepared, gradients: Gradients, name: str, dy: Array) -> None:
        """Add the gradient of an output."""
        if isinstance(y := self.outputs[name], Value) and is_float(y):
            _accumulate(gradients, y, dy.sum(0, keepdims=True) if y in prepared.values else dy)

    def weight_gradients(
        self, prepared: Prepared, gradients: Gradients, active: Collection[Value]
    ) -> Arrays:
        """After the pullbacks of any number of calls. Those that nothing reaches are left out."""
        for cell in self.cells:
            cell.unpack_gradient(gradients)
        prepared.pull_back(gradients, active)
        return {name: gradients[x][0] for name, x in self.weights.items() if x in gradients}


def _values(tensors: Any) -> list[Value]:
    return [x for x in tensors if isinstance(x, Value)]


def _cut(ends: list[list[Value]], target: Target) -> list[Stage]:
    """A stage for each list of values. It computes what they need and no earlier stage has."""
    done: dict[Value, None] = {}
    orders = []
    for own in ends:
        orders.append([x for x in in_order(own, given=done) if x.primitive != "input"])
        done |= dict.fromkeys(orders[-1])
    stages, read_later = [], {x for own in ends[1:] for x in own}
    for order in reversed(orders):
        outputs, inside = [y for y in order if y in read_later], set(order)
        read = dict.fromkeys([x for y in order for x in _values(y.inputs) if x not in inside])
        stages.append(Stage(list(read), outputs, target))
        read_later.update(read)
    return stages[::-1]
