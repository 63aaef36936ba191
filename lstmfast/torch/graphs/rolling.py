"""A trace has nodes for each trip of a Python loop. This rolls them up into a Loop again.

The body is one trip from the middle. Comparing it with the next shows what is carried from trip to
trip, what stays the same, and which numbers count the trips. The first trip, whose nodes stay,
gives the initial values. Nothing here is proved: the result is checked against the module.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...conversion import Unsupported
from ...onnx.function import needed
from ...onnx.nodes import Body, Node
from ...onnx.reading import OnnxFile
from .editing import Editor
from .trips import MARK

# The trip that becomes the body. It may read the two before it, and one more must follow the next.
MODEL_TRIP = 3
MIN_TRIPS = MODEL_TRIP + 3


class Count(NamedTuple):
    """The trips of a traced loop. With an input's axis, they are its size and `extra` more."""

    trips: int
    axis: tuple[str, int] | None = None
    extra: int = 0


class Place(NamedTuple):
    """Where a value was made, and the name that it has in the body."""

    loop: Loop
    trip: int
    role: str


def rolled(file: OnnxFile, counts: Sequence[Count]) -> tuple[Node, ...]:
    """`counts` has one for each run of a marked loop."""
    file.nodes = tuple([plain for node in file.nodes for plain in _plain(file, node)])
    trace = Trace(file)
    trips: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    runs = []
    for node in file.nodes:
        mark = MARK.search(node.name)
        runs.append(int(mark[1]) if mark else None)
        if mark:
            trips[int(mark[1])][int(mark[2])].append(node)
    loops = {run: Loop(trace, own, counts[run]) for run, own in trips.items()}
    # Backwards, so that each loop knows which of its values are read before it is written.
    read, parts = set(file.outputs), []
    for node, run in zip(file.nodes[::-1], runs[::-1], strict=True):
        op = Editor(file)
        if run in loops:
            loops.pop(run).write(op, read)
        elif run is None and not read.isdisjoint(node.outputs):
            trace.write(op, node)
        parts.append(needed(op.nodes, read))
    return tuple([node for part in parts[::-1] for node in part])


def _plain(file: OnnxFile, node: Node) -> list[Node]:
    """The node without what would tie it to one count of trips, or make the trips unlike."""
    op, kinds = Editor(file), [[inner.operator for inner in own.nodes] for own in node.branches]
    if node.operator == "Split" and len(node.outputs) >= MIN_TRIPS:
        # From `unbind` and `split(1)`.
        if len(node.inputs) > 1 and np.all(file.tensors.get(node.inputs[1]) == 1):
            axis = node.attributes.get("axis", 0)
            for index, name in zip([*range(len(node.outputs) - 1), -1], node.outputs, strict=True):
                op("Gather", node.inputs[0], [index], axis=axis, into=name)
    elif kinds == [["Squeeze"], ["Identity"]]:
        # From `squeeze`, which leaves an axis that is longer than 1.
        x, axis = node.branches[0].nodes[0].inputs
        axis = op("Mod", axis, op("Size", shape := op("Shape", x)))
        kept = op("Add", axis, op("CastLike", op("Not", node.inputs[0]), axis))
        after = op("Slice", shape, op("Add", axis, 1), [sys.maxsize])
        shape = op("Concat", op("Slice", shape, [0], kept), after, axis=0)
        op("Reshape", x, shape, into=node.outputs[0])
    return [own._replace(name=node.name) for own in op.nodes] or [node]


def _irregular(node: Node) -> Unsupported:
    return Unsupported(f"the trips of a loop differ, at {node.title}")


def _are_alike(a: Node, b: Node) -> bool:
    forms = [(own.operator, repr(own.attributes), len(own.inputs)) for own in (a, b)]
    return forms[0] == forms[1] and not a.branches


class Trace:
    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.producers = {name: node for node in file.nodes for name in node.outputs}
        self.places: dict[str, Place] = {}
        # For each sequence and axis that a loop reads from the end, the index at which it starts.
        self.ends: dict[tuple[str, int], int] = {}

    def write(self, op: Editor, node: Node) -> None:
        """A node outside all loops. A Concat may join what each trip of one has made."""
        end = node.operator == "Gather" and self.ends.get(
            (node.inputs[0], node.attributes.get("axis", 0))
        )
        if end and self.numbers(node.inputs[1]) == [end]:
            node = node._replace(inputs=(node.inputs[0], op("Sub", node.inputs[1], end + 1)))
        if node.operator != "Concat":
            op.nodes.append(node)
            return
        axis, pieces, rest = node.attributes["axis"], [], [*node.inputs]
        while rest:
            piece, count = self._joined(op, rest, axis) or (rest[0], 1)
            pieces.append(piece)
            rest = rest[count:]
        op.nodes.append(node._replace(inputs=tuple(pieces)))

    def _joined(self, op: Editor, names: Sequence[str], axis: int) -> tuple[str, int] | None:
        """If the names start with a value of each trip of a loop: their Concat, and their count."""
        for is_new in (False, True):
            # `torch.stack` gives each its new axis first.
            entries = [self._unsqueezed(name, axis) for name in names] if is_new else names
            if len(entries) < MIN_TRIPS or not (second := self.places.get(entries[1])):
                continue
            loop, trips = second.loop, second.loop.count.trips
            is_reversed = second.trip != 1
            first, *others = entries[:trips][:: -1 if is_reversed else 1]
            if [*map(self.places.get, others)] == [
                Place(loop, k, second.role) for k in range(1, trips)
            ]:
                loop.first_values.append((second.role, first))
                stack = loop.stack(second.role)
                stack = op("Slice", stack, [-1], [-(1 << 62)], [0], [-1]) if is_reversed else stack
                return op.concatenated(stack, axis, is_new), trips
        return None

    def _unsqueezed(self, name: str, axis: int) -> str:
        node = self.producers.get(name)
        if node and node.operator == "Unsqueeze" and self.numbers(node.inputs[1]) == [axis]:
            return node.inputs[0]
        return ""

    def numbers(self, name: str) -> list[float] | None:
        """Those of a small constant, or of an Unsqueeze of one, as the exporter writes slices."""
        if (node := self.producers.get(name)) and node.operator == "Unsqueeze":
            return self.numbers(node.inputs[0])
        array = self.file.tensors.get(name)
        return array.ravel().tolist() if array is not None and array.size == 1 else None


class Loop:
    """One run of a Python loop. The values of its body keep their names in the model trip."""

    def __init__(self, trace: Trace, trips: Mapping[int, list[Node]], count: Count) -> None:
        self.trace, self.file, self.count = trace, trace.file, count
        self.model, self.following = trips[MODEL_TRIP], trips[MODEL_TRIP + 1]
        if len(self.model) != len(self.following):
            raise _irregular([*self.model, *self.following][0])
        self.own = {name: node for node in self.model for name in node.outputs}
        # The node of each trip that has the place of each of the body's, by its first output.
        self.twins: dict[tuple[int, str], Node] = {}
        for trip, nodes in trips.items():
            self._find_roles(trip, nodes)
        # Pairs of a value of the body, and the same in the first trip.
        self.first_values: list[tuple[str, str]] = []
        self.stacks: dict[str, str] = {}
        self.op, self.number = Editor(self.file), self.file.new_name("trip")
        self.trips = self.file.new_name("trips")
        # The body's input for each earlier trip's value that the model trip reads.
        self.carried: dict[str, str] = {}
        # A sequence that the body reads a step of: its name, its axis, a first index and a stride.
        self.walked: tuple[str, int, int, int] | None = None
        self._operands: dict[tuple[str, str], str] = {}

    def _find_roles(self, trip: int, nodes: Sequence[Node]) -> None:
        """The exporter drops what is never read, so the last trip may lack some nodes."""
        places, left = self.trace.places, zip(self.model, self.following, strict=True)

        def fits(x: str, own: str, next_own: str) -> bool:
            if own in self.own:
                return places.get(x) == Place(self, trip, own)
            return x == own or own != next_own

        for node in nodes:
            for own, following in left:
                if _are_alike(node, own) and all(
                    map(fits, node.inputs, own.inputs, following.inputs)
                ):
                    self.twins[trip, own.outputs[0]] = node
                    pairs = zip(node.outputs, own.outputs, strict=True)
                    places.update({name: Place(self, trip, role) for name, role in pairs})
                    break
            else:
                raise _irregular(node)

    def stack(self, role: str) -> str:
        """The name of a value of the body, stacked over all trips."""
        return self.stacks.setdefault(role, self.file.new_name(f"{role}/all"))

    def write(self, op: Editor, read: set[str]) -> None:
        for own, following in zip(self.model, self.following, strict=True):
            self._add(own, following, own.outputs)
        updates = {x: self._update(x) for x in [*self.carried]}
        finals = {update: self.file.new_name(f"{update}/last") for update in updates.values()}
        later = Editor(self.file)
        for name, (loop, trip, role) in self.trace.places.items():
            from_end = trip - self.count.trips
            if loop is self and name in read and from_end == -1 and role in finals:
                later("Identity", finals[role], into=name)
            elif loop is self and name in read:
                later("Gather", self.stack(role), min(trip, from_end, key=abs), into=name)
        self._write_count(op)
        initial = self._initial_values(op)
        # Both of two carried values may follow the same one.
        last = dict.fromkeys(updates, "") | {
            x: finals[y] for y, x in {y: x for x, y in updates.items()}.items()
        }
        goes_on = self.file.new_name("goes on")
        results = [self.op("Identity", x) for x in (goes_on, *updates.values(), *self.stacks)]
        # Names within the body must be its own, and a later node may read the model trip's.
        body = _renamed(
            Body(
                tuple(self.op.nodes), tuple(results), (self.number, goes_on, *self.carried.values())
            ),
            {name: self.file.new_name(f"{name}/body") for name in self.own},
        )
        op.loop(
            self.trips, [initial[x] for x in updates], body, [*last.values(), *self.stacks.values()]
        )
        op.nodes += later.nodes

    def _add(self, node: Node, following: Node, outputs: tuple[str, ...]) -> None:
        """Add to the body what is this node in the model trip, and the other in the next."""
        if not _are_alike(node, following):
            raise _irregular(node)
        numbers = [[*map(self.trace.numbers, own.inputs)] for own in (node, following)]
        if (
            node.operator == "Slice"
            and len(node.inputs) > 3
            and node.inputs[0] == following.inputs[0]
        ):
            # Where a slice starts must be known, but where a Gather reads need not.
            cuts = [[x[0] if x else np.nan for x in own[1:]] for own in numbers]
            (start, stop, axis, *step), (next_start, next_stop, *_) = cuts
            if (
                start != next_start
                and stop - start == next_stop - next_start == 1
                and step in ([], [1])
            ):
                self._step_of(node.inputs[0], int(axis), start, next_start, True, outputs[0])
                return
        if (
            node.operator == "Gather"
            and node.inputs[0] == following.inputs[0]
            and numbers[0][1]
            and numbers[1][1]
        ):
            self._walk(
                node.inputs[0], node.attributes.get("axis", 0), numbers[0][1][0], numbers[1][1][0]
            )
        inputs = tuple(map(self._operand, node.inputs, following.inputs))
        self.op.nodes.append(node._replace(inputs=inputs, outputs=outputs))

    def _operand(self, x: str, following: str) -> str:
        if (x, following) not in self._operands:
            self._operands[x, following] = self._new_operand(x, following)
        return self._operands[x, following]

    def _new_operand(self, x: str, following: str) -> str:
        tensors, places, producers = self.file.tensors, self.trace.places, self.trace.producers
        if x == following or x in self.own:
            return x
        if x in tensors and following in tensors:
            a, b = tensors[x], tensors[following]
            return x if np.array_equal(a, b) else self._counter(a, b)
        if x in places and following in places and places[x].role == places[following].role:
            (loop, trip, role), next_trip = places[x], places[following].trip
            if loop is self:
                return self.carried.setdefault(x, self.file.new_name(f"{role}/carried"))
            return self._step_of(loop.stack(role), 0, trip, next_trip, False)
        if x not in producers or following not in producers:
            raise _irregular(self.model[0])
        node, other = producers[x], producers[following]
        outputs = tuple([self.file.new_name(name) for name in node.outputs])
        self._add(node, other, outputs)
        return outputs[node.outputs.index(x)]

    def _step_of(
        self, x: str, axis: int, index: float, following: float, keeps_axis: bool, into: str = ""
    ) -> str:
        self._walk(x, axis, index, following)
        counter = self._counter(np.asarray(index, np.int64), np.asarray(following, np.int64))
        step = self.op("Gather", x, counter, axis=axis)
        return self.op("Unsqueeze", step, [axis], into=into) if keeps_axis else step

    def _walk(self, x: str, axis: int, index: float, following: float) -> None:
        if stride := int(following - index):
            first = int(index) - MODEL_TRIP * stride
            self.walked = self.walked or (x, axis, first, stride)
            if stride < 0 < first:
                self.trace.ends[x, axis] = first

    def _counter(self, value: np.ndarray, following: np.ndarray) -> str:
        """What goes in even steps. One that counts down to 0 starts higher with more trips."""
        op, step = self.op, following - value
        number, first = self.number, value - MODEL_TRIP * step
        if (step <= 0).all() and (last := first + (self.count.trips - 1) * step).min() >= 0:
            number, first, step = op("Sub", op("Sub", self.trips, 1), number), last, -step
        if value.dtype != np.int64:
            number = op("CastLike", number, value)
        return op("Add", op("Mul", number, step), first)

    def _update(self, x: str) -> str:
        """What a carried value is in the next trip."""
        _, trip, role = self.trace.places[x]
        if trip == MODEL_TRIP - 1:
            return role
        newer = Place(self, trip + 1, role)
        if (name := next((y for y in self.carried if self.trace.places[y] == newer), None)) is None:
            raise _irregular(self.own[role])
        return self.carried[name]

    def _write_count(self, op: Editor) -> None:
        if self.count.axis:
            op("Add", op.size(*self.count.axis), self.count.extra, into=self.trips)
        elif self.walked:
            x, axis, first, stride = self.walked
            skipped = first if stride > 0 else 0
            op(
                "Div",
                op("Add", op.size(x, axis), abs(stride) - 1 - skipped),
                abs(stride),
                into=self.trips,
            )
        else:
            raise Unsupported("a loop's count of trips follows no input's size, and no sequence's")

    def _sum_into(self, role: str) -> str | None:
        """The carried value that this one adds to, if it is a running sum."""
        inputs = self.own[role].inputs if self.own[role].operator == "Add" else ()
        return next((x for x in inputs if x in self.carried and self._update(x) == role), None)

    def _adds_number(self, node: Node) -> bool:
        return node.operator == "Add" and self.trace.numbers(node.inputs[1]) is not None

    def _initial_values(self, op: Editor) -> dict[str, str]:
        """What the first trip reads in the places of the carried values."""
        initial: dict[str, str] = {}
        pending, firsts = [*self.first_values], dict[str, str]()
        for node in self.model:
            second = self.twins.get((1, node.outputs[0]), node)
            for x, name in zip(node.inputs, second.inputs, strict=True):
                if x in self.carried and self.trace.places[x].trip == MODEL_TRIP - 1:
                    pending.append((self.trace.places[x].role, name))
        # A running sum comes last, when the first of its terms is known.
        pending.sort(key=lambda pair: self._sum_into(pair[0]) is None)
        while pending:
            role, name = pending.pop()
            if role in self.carried:
                initial[role] = name
            elif role in self.own and role not in firsts:
                firsts[role], first = name, self.trace.producers.get(name)
                inputs = self.own[role].inputs
                if (total := self._sum_into(role)) and name in map(firsts.get, inputs):
                    # It started as a plain 0, which the exporter may not add.
                    initial[total] = op("Expand", op("CastLike", 0, name), op("Shape", name))
                elif (
                    total
                    and first
                    and self._adds_number(first)
                    and not self._adds_number(self.own[role])
                ):
                    # It started as a plain number, which then stands on the right.
                    initial[total] = op("Expand", first.inputs[1], op("Shape", name))
                    pending += [(x, first.inputs[0]) for x in inputs if x != total]
                elif first and _are_alike(self.own[role], first):
                    pending += zip(inputs, first.inputs, strict=True)
        if self.carried.keys() - initial.keys():
            raise Unsupported("the first trip of a loop differs from the others")
        return initial


def _renamed(body: Body, names: Mapping[str, str]) -> Body:
    def renamed(given: Sequence[str]) -> tuple[str, ...]:
        return tuple([names.get(name, name) for name in given])

    nodes = [
        own._replace(inputs=renamed(own.inputs), outputs=renamed(own.outputs)) for own in body.nodes
    ]
    return body._replace(nodes=tuple(nodes))
