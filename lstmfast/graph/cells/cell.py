"""A cell that is given by the terms of its step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._program import Program
from ...cells.wiring import Cell, Traced, Wiring
from ...checks import Array, Shapes
from ..contractions import matmul
from ..moves import expand, pad, sliced, take, transpose
from ..primitives import apply, cast, reduce
from ..values import Tensor
from .phases import Wirer, add_products, hoisted_counts
from .terms import FIRST_STATE, INPUT, Group, Term, units_of


@dataclasses.dataclass(frozen=True)
class EquationCell(Cell):
    """`updates` has the term that each state becomes, and `names` what each is called."""

    terms: tuple[Term, ...] = dataclasses.field(repr=False)
    groups: tuple[Group, ...] = dataclasses.field(repr=False)
    updates: tuple[int, ...]
    names: tuple[str, ...]

    @property
    def kind(self) -> str:
        return "custom"

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple([self.terms[index].width for index in self.updates])

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def steps_read_input(self) -> bool:
        hoisted = sum(hoisted_counts(self.groups))
        return (
            not hoisted
            or hoisted < sum(group.sources.count(INPUT) for group in self.groups)
            or any(INPUT in term.operands for term in self.terms if term.kind != "gate")
        )

    @property
    def multiplies_first_state(self) -> bool:
        return any(FIRST_STATE in group.sources for group in self.groups)

    def folds(self, tokens: int, dtype: np.dtype[Any]) -> bool:
        return False

    def shapes(self, input_size: int) -> Shapes:
        shapes: Shapes = {}
        for width, gates, sources, matrices, bias in self.groups:
            for source, name in zip(sources, matrices, strict=True):
                shapes[name] = gates * width, self.terms[source].width
            shapes |= {bias: (gates * width,)} if bias else {}
        return shapes | {own.setting: (own.width,) for own in self.terms if own.kind == "vector"}

    def wire_input(self, p: Program) -> list[int]:
        fields = [p.sums(group.width, group.gates) for group in self.groups]
        for group, sums, count in zip(
            self.groups, fields, hoisted_counts(self.groups), strict=True
        ):
            add_products(p, group, sums, [p.input] * count, 0)
        return fields

    def wire_step(self, w: Wiring, inputs: list[int]) -> Traced:
        Wirer(w, self.terms, self.groups, self.updates, inputs).wire()
        return {}

    def step(
        self, x: Tensor, states: Sequence[Tensor], weights: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """The next states in plain primitives, before any zoneout. Units are on the last axis."""
        rows, last, dtype = x.shape[:-1], x.ndim - 1, x.dtype
        made: list[Tensor] = [x, *states]

        @functools.cache
        def sums_of(group: Group) -> Tensor:
            pairs = zip(group.sources, group.matrices, strict=True)
            parts = [matmul(made[k], transpose(weights[name], [1, 0])) for k, name in pairs]
            parts += [weights[group.bias]] if group.bias else []
            return functools.reduce(functools.partial(apply, "add"), parts)

        for term in self.terms[len(made) :]:
            operands = [made[index] for index in term.operands]
            if term.kind == "number":
                made.append(np.asarray(term.setting, dtype))
            elif term.kind == "vector":
                made.append(weights[term.setting])
            elif term.kind == "gate":
                group, gate = term.setting
                units = slice(gate * term.width, (gate + 1) * term.width)
                made.append(sliced(sums_of(self.groups[group]), {last: units}))
            elif term.is_map:
                made.append(expand(cast(apply(term.kind, *operands), dtype), (*rows, term.width)))
            else:
                made.append(_routed(operands[0], term))
        return [made[index] for index in self.updates]


def _routed(x: Tensor, term: Term) -> Tensor:
    """A route brings each of its units the same count of terms, or else one or none."""
    (sources, targets), last = units_of(term.setting), x.ndim - 1
    if len(sources) > term.width:
        terms = take(x, sources[np.argsort(targets, kind="stable")].reshape(term.width, -1), last)
        return reduce("sum" if term.kind == "route" else "max", terms, [-1])
    if len(sources) < term.width:
        x = pad(x, [(0, 0)] * last + [(0, 1)])
    indices = np.full(term.width, x.shape[-1] - 1)
    indices[targets] = sources
    return picked(x, indices, last)


def picked(tensor: Tensor, indices: Array, axis: int) -> Tensor:
    """`take`, as a slice where it can be."""
    if (np.diff(indices) == 1).all():
        return sliced(tensor, {axis: slice(int(indices[0]), int(indices[-1]) + 1)})
    return take(tensor, indices, axis)
