"""A part of a graph between some of its values, with its plans for inference and for training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._calls import Recorder, Signature
from .._recurrence import LoopJob
from ..checks import Arrays
from .batches import Batch
from .gradients import Source, gradients, is_float
from .lowering.schedule import Target
from .plans import plan
from .steps import Node
from .values import Value, in_order, is_known, placeholder

# All that a call has so far: an array or an object for each value, and the prepared weights.
Values: TypeAlias = dict[Any, Any]
# From the outputs' gradients to those of the wanted inputs. It adds the weights' to the last dict.
Backward: TypeAlias = Callable[[Values, frozenset[Source], Arrays], Values]
# Inputs or packings, each with the value of its gradient.
Found: TypeAlias = list[tuple[Source, Value]]


def distinct(value: Value) -> Value:
    """The same elements, for an output that must not be an input or another output."""
    return Value("move", "reshape", (value,), value.shape, value.dtype)


class Section:
    """Each plan is made on first use. The last `states` inputs and outputs are a flat state."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], target: Target, states: int = 0
    ) -> None:
        self.inputs, self.outputs, self.target, self.states = inputs, outputs, target, states
        self.order = in_order(outputs, given=inputs)
        self.nodes = [value for value in self.order if isinstance(value, Node)]
        self.packings = [node.kernel.weights for node in self.nodes if node.kernel.weights]
        self._signature: Signature | None = None
        self._recorder: Recorder | None = None

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            inputs, outputs = ({x: x for x in side} for side in (self.inputs, self.outputs))
            self._signature = plan(inputs, outputs, self.target, self.states)
        return self._signature

    def infer(self, values: Values, batch: Batch) -> None:
        """Adds the outputs to `values`, or writes them to the arrays that it has for them."""
        self.signature.run(values, batch)

    @property
    def recorder(self) -> Recorder:
        if self._recorder is None:
            self._recorder = Recorder(Training(self))
        return self._recorder

    def forward(self, values: Values, batch: Batch) -> Backward:
        """As `infer`. Backward relies on no array that a caller gave or gets."""
        return self.recorder.forward(values, batch)


class Training:
    """A forward that also gives what backward reads, and a backward for each set of gradients."""

    def __init__(self, section: Section) -> None:
        self.order, self.target = section.order, section.target
        self.seeds = {
            y: placeholder("gradient", y.shape, y.dtype, y.rows)
            for y in filter(is_float, section.outputs)
        }
        tapes = [node.tape for node in section.nodes if node.tape]
        made = [value for value in section.order if not is_known(value)]
        self.known = dict.fromkeys([*section.inputs, *made, *tapes])
        floats: list[Source] = [x for x in section.inputs if is_float(x)]
        self.sources = frozenset([*floats, *section.packings])
        self.backwards: dict[frozenset[Source], tuple[Signature, Found, Found]] = {}
        read = [x for x in self._backward(self.sources)[0].inputs if x in self.known]
        outer = {*section.inputs, *section.outputs}
        inner = [x for x in read if x not in outer]
        self.forward = Section(section.inputs, [*section.outputs, *inner], self.target)
        self.kept: list[Source] = [*read, *section.packings]
        self.copied = [x for x in read if x.primitive == "input" or x in section.outputs]
        # The time loop may take each step of such a node as a sequence, by one stride.
        self.needs_even_strides = any(
            node.kernel.job is LoopJob and not node.kernel.carries for node in section.nodes
        )

    def _backward(self, wanted: frozenset[Source]) -> tuple[Section, dict[Source, Value]]:
        found: dict[Source, Value] = {}
        taken = set(self.seeds.values())
        for source, gradient in gradients(self.order, self.seeds, wanted & self.sources).items():
            found[source] = distinct(gradient) if gradient in taken else gradient
            taken.add(gradient)
        given = [*self.known, *self.seeds.values()]
        order = in_order(found.values(), given=given)
        read = {x for value in order for x in value.inputs if isinstance(x, Value)}
        section = Section([x for x in given if x in read], [*found.values()], self.target)
        return section, found

    def plan_backward(self, wanted: frozenset[Source]) -> tuple[Signature, Found, Found]:
        """The plan, and the gradients that it gives of inputs and of packings."""
        section, found = self._backward(wanted)
        inputs: Found = [pair for pair in found.items() if isinstance(pair[0], Value)]
        packings = [pair for pair in found.items() if not isinstance(pair[0], Value)]
        return self.backwards.setdefault(wanted, (section.signature, inputs, packings))
