"""Running a graph window by window of time, where that saves memory.

The graph is cut into sections whose nodes can all go through time the same way. Inference then
holds only a window of what passes within a section, and checkpointing recomputes each for backward.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..checks import Arrays
from .batches import Batch
from .gradients import Source, is_float
from .lowering.schedule import Target
from .sections import Backward, Section, Values
from .steps import Flow, Node
from .values import Rows, Value

# What passes between two nodes in inference is at most about this many numbers.
WINDOW_ELEMENTS = 1 << 18
# Fewer rows than this would not pay for a window's call and for reading the weights.
MIN_WINDOW_ROWS = 512
MIN_WINDOW_STEPS = 16
# With `checkpoint=True`, a call keeps its tape if no value in it has more numbers than this.
MIN_CHECKPOINTED_ELEMENTS = 1 << 15
# A graph of more nodes would have so many sections that it is better cut between its sequences.
MANY_NODES = 40


def window_rows(widest: int, pixels: int) -> int:
    """The steps of all sequences together that one window of inference may have."""
    return max(WINDOW_ELEMENTS // max(widest, 1), MIN_WINDOW_ROWS // pixels, 1)


def window_steps(batch: Batch, axis: Rows) -> int:
    size = max(batch.size, 1)
    if batch.checkpoint is True:
        steps = batch.steps_on(axis)
        return max(math.isqrt(steps), min(MIN_WINDOW_ROWS // size, steps // 16), 1)
    return batch.checkpoint or max(batch.window_rows // (size * axis.spacing), MIN_WINDOW_STEPS)


def infer_by_sequences(section: Section, values: Values, batch: Batch, size: int) -> None:
    """The whole section on `size` sequences at a time, which needs no plan but its own."""
    for y in section.outputs:
        if y not in values:
            values[y] = batch.empty(y, section.target.dtype)
    cut = [value for value in (*section.inputs, *section.outputs) if values.get(value) is not None]
    for start in range(0, batch.size, size):
        rows = slice(start, min(start + size, batch.size))
        section.infer(values | {value: values[value][rows] for value in cut}, batch.part(rows))


class Windowed(Section):
    """All its nodes run along one `axis`, in reverse or not. Its other inputs have no time."""

    def __init__(
        self, inputs: list[Value], outputs: list[Value], target: Target, axis: Rows, reverse: bool
    ) -> None:
        super().__init__(inputs, outputs, target)
        self.axis, self.reverse = axis, reverse
        self.along = [value for value in (*inputs, *outputs) if value.rows == axis]
        self.carried = [
            (node.operands[before], node.results[after])
            for node in self.nodes
            for before, after in node.kernel.carries
        ]

    def _windows(self, batch: Batch) -> list[slice]:
        steps, size = batch.steps_on(self.axis), window_steps(batch, self.axis)
        windows = [slice(start, min(start + size, steps)) for start in range(0, steps or 1, size)]
        return windows[::-1] if self.reverse else windows

    def _walk(self, values: Values, batch: Batch) -> Iterator[tuple[slice, Values]]:
        """Runs each window, after yielding it with the states that enter it."""
        for y in self.outputs:
            if y not in values:
                values[y] = batch.empty(y, self.target.dtype)
        own, states = values.copy(), {before: values[before].copy() for before, _ in self.carried}
        for window in self._windows(batch):
            yield window, states
            own |= states | {value: values[value][:, window] for value in self.along}
            super().infer(own, batch.window(self.axis, window))
            states = {before: own[after].copy() for before, after in self.carried}

    def infer(self, values: Values, batch: Batch) -> None:
        for _ in self._walk(values, batch):
            pass

    def forward(self, values: Values, batch: Batch) -> Backward:
        checkpoints = list(self._walk(values, batch))[::-1]
        weights = {packing: values[packing] for packing in self.packings}
        # The caller may overwrite its input before backward.
        inputs = {
            x: values[x].copy() if x.primitive == "input" else values[x]
            for x in self.inputs
            if x.rows == self.axis
        }
        # Values of a whole sequence that every window reads.
        states = [before for before, _ in self.carried]
        whole = {x: values[x].copy() for x in self.inputs if x not in (*inputs, *states)}

        def backward(seeds: Values, wanted: frozenset[Source], grads: Arrays) -> Values:
            found = {x: batch.empty(x, self.target.dtype) for x in inputs if x in wanted}
            carry = {after: seeds.get(after) for _, after in self.carried}
            totals: Values = {}
            wanted |= {before for before, _ in self.carried if before}
            for window, states in checkpoints:
                pieces = {x: array[:, window] for x, array in inputs.items()}
                own = {y: seeds[y][:, window] for y in self.along if y in seeds}
                results = Section.forward(
                    self, weights | whole | states | pieces, batch.window(self.axis, window)
                )(own | carry, wanted, grads)
                for x in found:
                    found[x][:, window] = results.pop(x, 0)
                totals |= {x: results.pop(x) + totals.get(x, 0) for x in whole if x in results}
                carry = {after: results[before] for before, after in self.carried}
            return found | totals | results

        return backward


class Chain(Section):
    """The sections of a graph, in order. With `checkpoints`, they are cut for training."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], target: Target, checkpoints: bool
    ) -> None:
        super().__init__(inputs, outputs, target)
        self.sections: list[Section] = []
        # For each section, the values that none after it needs.
        self.finished: list[list[Value]] = []
        needed = set(outputs)
        for members, flow in reversed(_groups(self.order, not checkpoints)):
            read = [x for value in members for x in _values_of(value)]
            own = [x for x in dict.fromkeys(read) if x not in members]
            made = [y for y in members if y in needed]
            nodes = [value for value in members if isinstance(value, Node)]
            axis = next(iter(members)).rows
            if axis >= Rows.STEP and (
                flow in (Flow.FORWARD, Flow.REVERSE)
                if checkpoints
                else sum(value.primitive != "result" for value in members) > 1
            ):
                made += [y for node in nodes for y in node.results[1:] if y and y not in made]
                section: Section = Windowed(own, made, target, axis, flow == Flow.REVERSE)
            else:
                section = Section(own, made, target)
            self.sections.insert(0, section)
            self.finished.insert(0, [x for x in (*own, *made) if x not in needed])
            needed.update(own)

    def _each(self, values: Values) -> Iterator[Section]:
        for section, finished in zip(self.sections, self.finished, strict=True):
            yield section
            for value in finished:
                del values[value]

    def infer(self, values: Values, batch: Batch) -> None:
        for section in self._each(values):
            section.infer(values, batch)

    def forward(self, values: Values, batch: Batch) -> Backward:
        backwards = [section.forward(values, batch) for section in self._each(values)]

        def backward(seeds: Values, wanted: frozenset[Source], grads: Arrays) -> Values:
            # A section's gradients are of use if it reads anything that is wanted or leads there.
            active, needs = set(wanted), []
            for section in self.sections:
                needs.append(frozenset(active.intersection([*section.inputs, *section.packings])))
                active.update([y for y in section.outputs if needs[-1] and is_float(y)])
            sums = seeds.copy()
            for index in reversed(range(len(needs))):
                own = {y: sums.pop(y) for y in self.sections[index].outputs if y in sums}
                if needs[index]:
                    for x, gradient in backwards[index](own, needs[index], grads).items():
                        sums[x] = gradient + sums[x] if x in sums else gradient
            return sums

        return backward


def _flow_of(value: Value, merging: bool) -> Flow:
    if isinstance(value, Node):
        return Flow.FORWARD if merging and value.kernel.merges_windows else value.kernel.flow
    # A join stands alone, so that what it joins need not be kept for backward.
    return Flow.ALL_STEPS if value.kind == "join" and not merging else Flow.SAME_STEP


def _timeless_first(order: list[Value]) -> list[Value]:
    """What depends on no step, such as a parameter, then cuts no run of steps in two."""
    along_time: set[Value] = set()
    for value in order:
        own = [value, *_values_of(value)]
        if any(x.rows >= Rows.STEP or x in along_time for x in own):
            along_time.add(value)
    return sorted(order, key=along_time.__contains__)


def _groups(order: list[Value], merging: bool) -> list[tuple[dict[Value, None], Flow]]:
    """The longest runs of values that can all go through time the same way.

    With `merging`, a pooling that can go on from window to window counts as going forward.
    """
    groups: list[tuple[dict[Value, None], Flow]] = []
    for value in _timeless_first(order):
        if value.primitive == "result":
            next(group for group, _ in reversed(groups) if value.inputs[0] in group)[value] = None
            continue
        own = _flow_of(value, merging)
        members, flow = groups[-1] if groups else ({}, Flow.ALL_STEPS)
        flows = {own, flow} - {Flow.SAME_STEP}
        if (
            members
            and next(iter(members)).rows == value.rows
            and flows in ({Flow.FORWARD}, {Flow.REVERSE}, set())
            and all(x.rows == value.rows for x in _values_of(value) if x in members)
        ):
            members[value] = None
            groups[-1] = members, flows.pop() if flows else flow
        else:
            groups.append(({value: None}, own))
    return groups


def _values_of(value: Value) -> list[Value]:
    return [x for x in value.inputs if isinstance(x, Value)]
