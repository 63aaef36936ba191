"""Wiring terms into a program: the phase that each runs in, and the fields that hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..._program import PHASE_ROOM, Program
from ...cells.wiring import Wiring
from ..gradients import gradients
from ..primitives import BOOL, COMPARISONS
from ..values import Rows, Tensor, Value, in_order
from .maps import Code, Plane
from .terms import FIRST_STATE, INPUT, Group, Term

# This many maps, and their backward, fit the planes that include/maps.h has room for.
MAX_MAPS = 40
# Backward reads these from the tape. The others are quicker to compute again.
SLOW = {"divide", "power", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"}
SLOW |= {"softplus", "sin", "cos", "atan"}
FLOAT = np.dtype(np.float64)


class Phase(NamedTuple):
    """Products and routes read whole rows from earlier phases. The maps follow them."""

    width: int
    groups: list[int]
    routes: list[int]
    maps: list[int]


def hoisted_counts(groups: Sequence[Group]) -> list[int]:
    """How many of each group's products are taken for a whole chunk of steps. They come first."""
    counts: list[int] = []
    for group in groups:
        counts.append(min(group.sources.count(INPUT), PHASE_ROOM - sum(counts)))
    return counts


def add_products(p: Program, group: Group, sums: int, sources: Sequence[int], first: int) -> None:
    """The group's products from the `first` on, with the fields of their operands."""
    for position, source in enumerate(sources, first):
        start = sums if position else 0
        if group.bias and not position:
            start = p.vector(group.bias, group.width, group.gates)
        p.product(source, group.matrices[position], sums, start)


def schedule(terms: Sequence[Term], groups: Sequence[Group]) -> list[Phase]:
    """Each phase has the width of the first term that is left, and all that can run with it."""
    waiting = [g.sources[n:] for g, n in zip(groups, hoisted_counts(groups), strict=True)]
    left = {
        index: term
        for index, term in enumerate(terms)
        if term.operands and (term.kind != "gate" or waiting[term.setting[0]])
    }
    phases = []
    while left:
        earlier, products = set(left), 0
        phases.append(phase := Phase(next(iter(left.values())).width, [], [], []))
        for index, term in list(left.items()):
            awaited = left if term.is_map else earlier
            if term.width != phase.width or any(k in awaited for k in term.operands):
                continue
            if term.kind != "gate":
                own, room = (phase.maps, MAX_MAPS) if term.is_map else (phase.routes, PHASE_ROOM)
                if len(own) == room:
                    continue
                own.append(index)
            elif (group := term.setting[0]) not in phase.groups:
                if products + len(waiting[group]) > PHASE_ROOM:
                    continue
                phase.groups.append(group)
                products += len(waiting[group])
            del left[index]
    return phases


class Wirer:
    """Declares a step's phases. `sums` has the field of each group."""

    def __init__(
        self,
        w: Wiring,
        terms: Sequence[Term],
        groups: Sequence[Group],
        updates: Sequence[int],
        sums: Sequence[int],
    ) -> None:
        self.w, self.p, self.terms, self.groups, self.sums = w, w.program, terms, groups, sums
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.planes = {INPUT: Plane(self.p.input)}
        self.planes |= {FIRST_STATE + k: Plane(field) for k, field in enumerate(w.before)}
        self.planes |= {term: Plane(field) for term, field in zip(updates, w.after, strict=True)}
        for index, term in enumerate(terms):
            for operand in term.operands:
                self.readers[operand].add(index)
            if term.kind == "gate":
                self.planes[index] = Plane(sums[term.setting[0]], term.setting[1])
            elif term.kind == "vector":
                self.planes[index] = Plane(self.p.vector(term.setting, term.width))

    def wire(self) -> None:
        p, hoisted = self.p, hoisted_counts(self.groups)
        phases = schedule(self.terms, self.groups)
        later = {index for phase in phases for index in phase.maps}
        for phase in phases:
            p.phase(phase.width)
            for number in phase.groups:
                group, first = self.groups[number], hoisted[number]
                sources = [
                    self.w.h_seen if source == FIRST_STATE else self.planes[source].field
                    for source in group.sources[first:]
                ]
                add_products(p, group, self.sums[number], sources, first)
            for index in phase.routes:
                kind, width, (source,), runs = self.terms[index]
                self.planes[index] = Plane(p.value(width))
                p.route(self.planes[source].field, self.planes[index].field, runs, kind != "route")
            later.difference_update(phase.maps)
            if phase.maps:
                self._add_maps(phase, later)

    def _add_maps(self, phase: Phase, later: Collection[int]) -> None:
        p, code, values = self.p, Code(), self._as_values(phase.maps)
        for index in phase.maps:
            if index not in self.planes and not self.readers[index].issubset(phase.maps):
                self.planes[index] = Plane(p.value(phase.width))
        outputs = {self.planes[k]: values[k] for k in phase.maps if k in self.planes}
        writes = {plane: code.of(value) for plane, value in outputs.items()}
        slow = {code.of(values[k]): k for k in phase.maps if self.terms[k].kind in SLOW}
        leaves = {k: x for k, x in values.items() if isinstance(x, Value) and not x.inputs}
        backward = self._backward(code, outputs, leaves, later)

        stored = {expression: plane for plane, expression in writes.items()}
        read = code.needed(backward.values(), stored.keys() | slow.keys())
        taped = dict(writes)
        for expression in read:
            if expression in slow and expression not in stored:
                # An activation takes the place of its sum, if nothing else needs that.
                source = self.terms[slow[expression]].operands[0]
                is_spare = self.terms[source].kind == "gate" and len(self.readers[source]) == 1
                is_spare = is_spare and code.of(values[source]) not in read
                stored[expression] = self.planes[source] if is_spare else Plane(p.note(phase.width))
                taped[stored[expression]] = expression
            plane = stored.get(expression, code.expressions[expression])
            if isinstance(plane, Plane) and not plane.is_gradient:
                p.keep(plane.field)
        p.map(
            code.instructions(writes, {}),
            code.instructions(taped, {}),
            code.instructions(backward, stored),
        )

    def _as_values(self, maps: Sequence[int]) -> dict[int, Tensor]:
        """The maps and their operands as a graph of single numbers, which can be differentiated."""
        values: dict[int, Tensor] = {}
        for index in maps:
            function, _, operands, _ = self.terms[index]
            for k in operands:
                if self.terms[k].kind == "number":
                    values[k] = np.asarray(self.terms[k].setting)
                elif k not in values:
                    values[k] = _leaf(self.planes[k])
            inputs = tuple([values[k] for k in operands])
            dtype = BOOL if function in COMPARISONS else FLOAT
            values[index] = Value("map", function, inputs, (), dtype, (), Rows.STEP)
        return values

    def _backward(
        self,
        code: Code,
        outputs: dict[Plane, Tensor],
        leaves: dict[int, Value],
        later: Collection[int],
    ) -> dict[Plane, int]:
        """What each operand's gradient becomes."""
        seeds = {y: _leaf(plane.gradient) for plane, y in outputs.items() if isinstance(y, Value)}
        found = gradients(in_order(seeds), seeds, leaves.values())
        writes = {}
        for index, leaf in leaves.items():
            plane = self.planes[index].gradient
            # Nothing clears the gradient of a gate, so its last reader sets it.
            if self.terms[index].kind == "gate" and self.readers[index].isdisjoint(later):
                writes[plane] = code.of(found.get(leaf, np.zeros(())))
            elif leaf in found:
                writes[plane] = code.add(("add", code.of(found[leaf]), code.add(plane)))
        return writes


def _leaf(plane: Plane) -> Value:
    return Value("input", "plane", (), (), FLOAT, plane, Rows.STEP)
