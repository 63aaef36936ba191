"""A model's graph in one mode, and the sections and signatures that run it."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping

from .._calls import Signature
from .._snapshots import Snapshot
from ..checks import Arrays, Shapes, check_tokens
from . import steps, windows
from .batches import Batch
from .gradients import Source, is_float
from .scopes import Scope
from .sections import Section, Values, distinct
from .values import Rows, Value


class Traced:
    """It holds neither the model nor its weights.

    `inputs` and `outputs` go by the names that callers use. `x` and `y` are the first of each.
    """

    def __init__(self, scope: Scope, outputs: Mapping[str, Value], shapes: Shapes) -> None:
        self.scope, self.shapes, self.final = scope, shapes, scope.final[: len(scope.initial)]
        self.inputs = {x.kind: x for x in scope.data.values()}
        self.outputs: dict[str, Value] = {}
        for name, y in outputs.items():
            y = steps.unpadded(y)
            is_taken = y.primitive == "input" or y in (*self.final, *self.outputs.values())
            self.outputs[name] = distinct(y) if is_taken else y
        self.x, self.y = scope.inputs["x"], next(iter(self.outputs.values()))
        inputs = [*scope.inputs.values(), *scope.drawn, *scope.initial]
        results = [*self.outputs.values(), *self.final]
        self.whole = Section(inputs, results, scope.target, len(self.final))
        self.flows = {node.kernel.flow for node in self.whole.nodes}
        along = [value for value in self.whole.order if value.rows >= Rows.STEP]
        self._axes = {Rows.STEP, *[value.rows for value in along]}
        self._widest = max(value.size // value.rows.spacing for value in (self.x, *along))
        self._pixels = max([1, *[node.kernel.pixels for node in self.whole.nodes]])
        self._gains_from_windows = sum(value.primitive != "result" for value in along) > 1
        floats = [*filter(is_float, self.inputs.values())]
        self._wanted: list[list[frozenset[Source]]] = [
            [frozenset([*self.whole.packings, *x, *states]) for states in ([], scope.initial)]
            for x in ([], floats)
        ]
        self._sections = {("", False): self.whole}

    @property
    def window_rows(self) -> int:
        if not self._gains_from_windows:
            return sys.maxsize
        return windows.window_rows(self._widest, self._pixels)

    @property
    def unfolded_rows(self) -> int:
        """With more steps in all, an embedding that this graph looks up is better folded."""
        return min([sys.maxsize, *[least - 1 for least in self.scope.steps_to_fold.values()]])

    def is_small(self, batch: Batch) -> bool:
        """Whether its tape takes so little memory that recomputing it would only cost time."""
        rows = batch.size * max(map(batch.steps_on, self._axes))
        return rows * self._widest <= windows.MIN_CHECKPOINTED_ELEMENTS

    def check_tokens(self, given: Arrays, batch: Batch) -> None:
        for key, x in self.scope.data.items():
            if x in self.scope.tokens and x.rows >= Rows.STEP:
                check_tokens(x.kind, given[key], self.scope.tokens[x], batch.lengths_on(x.rows))
            elif x in self.scope.tokens:
                check_tokens(x.kind, given[key].reshape(-1, 1), self.scope.tokens[x], None)

    def section(self, outputs: str = "", is_cut: bool = False) -> Section:
        """From the inputs to the values of this name, or else to the output and the state."""
        if (section := self._sections.get((outputs, is_cut))) is None:
            inputs, scope = self.whole.inputs, self.scope
            own = scope.named[outputs] if outputs else self.whole.outputs
            section = self._sections[outputs, is_cut] = (
                windows.Chain(inputs, own, scope.target, scope.mode.checkpoints)
                if is_cut
                else Section(inputs, own, scope.target)
            )
        return section

    def step(self, inputs: str, outputs: str) -> Section:
        """Between the values of these names: one output, and then the state."""
        if (section := self._sections.get((outputs, False))) is None:
            before, after = self.scope.named[inputs], self.scope.named[outputs]
            section = Section(before, after, self.scope.target, len(after) - 1)
            self._sections[outputs, False] = section
        return section

    def infer(self, values: Values, batch: Batch, outputs: str = "") -> bool:
        """Returns whether the call was so long that it ran in windows."""
        longest, rows = max(map(batch.steps_on, self._axes)), self.window_rows
        is_cut = longest > windows.MIN_WINDOW_STEPS and longest * batch.size > rows
        if is_cut and len(self.whole.nodes) > windows.MANY_NODES and longest <= 16 * rows:
            windows.infer_by_sequences(self.section(outputs), values, batch, rows // longest or 1)
        else:
            self.section(outputs, is_cut).infer(
                values, batch._replace(window_rows=rows) if is_cut else batch
            )
        return is_cut

    def wanted(self, of_x: bool, of_state: bool, frozen: Collection[str]) -> frozenset[Source]:
        """What backward is to find the gradients of."""
        wanted = self._wanted[bool(of_x)][bool(of_state)]
        if frozen:
            return wanted - {p for p in self.whole.packings if all(n in frozen for n in p.names)}
        return wanted

    def bound(self, snapshot: Snapshot) -> Signature:
        """For compiled calls, which leave to Python those that need windows or a folded graph."""
        most_rows = self.window_rows
        if not self.scope.mode.streams:
            most_rows = min(most_rows, self.unfolded_rows)
        tokens = [self.scope.tokens.get(x, 0) for x in self.inputs.values()]
        named = self.whole.signature.named([*self.inputs], tokens, [*self.outputs])
        return named.bound(snapshot, self.weights(snapshot), most_rows)

    def weights(self, snapshot: Snapshot) -> Values:
        if (prepared := snapshot.prepared.get(self)) is None:
            prepared = {
                packing: packing.prepare(snapshot.weights) for packing in self.whole.packings
            }
            if prepared:
                snapshot.prepared[self] = prepared
        return prepared
