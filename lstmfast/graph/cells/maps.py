"""The maps of one phase as instructions for include/maps.h: forward, and backward."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..values import Tensor, Value, in_order


class Plane(NamedTuple):
    """One gate of a field, or of its gradient."""

    field: int
    gate: int = 0
    is_gradient: bool = False

    @property
    def gradient(self) -> Plane:
        return self._replace(is_gradient=True)


# What `Program.map` takes: planes, numbers, the count of temporaries, and instructions.
Instructions: TypeAlias = tuple[list[Plane], list[float], int, list[tuple[Any, ...]]]
# A function and its operands, of which a letter stands for anything.
Pattern: TypeAlias = "str | float | tuple[Any, ...]"

_SIGMOID, _PRODUCT = ("sigmoid", "a"), ("multiply", "a", "b")
_COMPLEMENT, _TANH_SLOPE = ("subtract", 1.0, "c"), ("subtract", 1.0, ("multiply", "c", "c"))
_TIE = ("where", ("equal", "a", "b"), ("multiply", "c", 0.5), 0.0)
# Each function is a pass over a tile, so these save time. A "b" that a pattern lacks is 1.
FUSED: list[tuple[str, str, Pattern]] = [
    ("gated_tanh", "ab", ("multiply", _SIGMOID, ("tanh", "b"))),
    ("gated", "ab", ("multiply", _SIGMOID, "b")),
    ("gated_add", "abc", ("add", ("multiply", _SIGMOID, "b"), "c")),
    ("multiply_add", "abc", ("add", _PRODUCT, "c")),
    ("subtract_product", "abc", ("subtract", "c", _PRODUCT)),
    ("sigmoid_slope", "abc", ("multiply", ("multiply", _PRODUCT, "c"), _COMPLEMENT)),
    ("sigmoid_slope", "abc", ("multiply", ("multiply", "a", "c"), _COMPLEMENT)),
    ("tanh_slope", "abc", ("multiply", _PRODUCT, _TANH_SLOPE)),
    ("tanh_slope", "abc", ("multiply", "a", _TANH_SLOPE)),
    ("times_unless_zero", "ab", ("where", ("equal", "a", 0.0), 0.0, _PRODUCT)),
    ("unless_zero", "ab", ("where", ("equal", "a", 0.0), 0.0, "b")),
    ("share_if_less", "abc", ("where", ("less", "a", "b"), "c", _TIE)),
    ("if_less", "abc", ("where", ("less", "a", "b"), "c", 0.0)),
]


class Code:
    """Expressions, each once: a `Plane`, a number, or a function's name and earlier expressions."""

    def __init__(self) -> None:
        self.expressions: list[Any] = []
        self._places: dict[Any, int] = {}
        self._values: dict[Value, int] = {}

    def add(self, expression: Plane | float | tuple[Any, ...]) -> int:
        if expression not in self._places:
            self._places[expression] = len(self.expressions)
            self.expressions.append(expression)
        return self._places[expression]

    def of(self, tensor: Tensor) -> int:
        """The expression of a graph of maps. Each input has a `Plane` for its settings."""
        if not isinstance(tensor, Value):
            return self.add(float(tensor))
        for value in in_order([tensor], given=self._values):
            own = (value.kind, *map(self.of, value.inputs)) if value.inputs else value.settings
            self._values[value] = self.add(own)
        return self._values[tensor]

    def operands(self, index: int) -> tuple[int, ...]:
        own = self.expressions[index]
        return own[1:] if type(own) is tuple else ()

    def needed(self, results: Iterable[int], given: Collection[int]) -> list[int]:
        """In order, all that the results are made from, with nothing behind what is `given`."""
        found = set(results)
        for index in reversed(range(len(self.expressions))):
            if index in found and index not in given:
                found.update(self.operands(index))
        return sorted(found)

    def instructions(self, writes: Mapping[Plane, int], given: Mapping[int, Plane]) -> Instructions:
        """Compute these expressions into their planes. Those that are `given` have one."""
        one = self.add(1.0)
        steps = self._fused(set(writes.values()), given)
        homes: dict[int, Plane] = {}
        copies = []
        for plane, index in writes.items():
            if index not in steps or homes.setdefault(index, plane) != plane:
                copies.append((plane, ("multiply", index, one)))
        work: list[tuple[int | Plane, tuple[Any, ...]]] = [*sorted(steps.items()), *copies]

        read = dict.fromkeys(index for _, (_, *sources) in work for index in sources)
        leaves = {k: given.get(k, self.expressions[k]) for k in read if k not in steps}
        planes = [*dict.fromkeys([*writes, *[p for p in leaves.values() if isinstance(p, Plane)]])]
        numbers = [own for own in leaves.values() if not isinstance(own, Plane)]
        fixed = {own: place for place, own in enumerate([*planes, *numbers])}
        places = {index: fixed[own] for index, own in (leaves | homes).items()}

        last_reader = {index: result for result, (_, *sources) in work for index in sources}
        instructions, free, temporaries = [], [], 0
        for result, (function, *sources) in work:
            done = [k for k in dict.fromkeys(sources) if last_reader[k] == result]
            free += [places[k] for k in done if places[k] >= len(fixed)]
            if not isinstance(result, Plane) and result not in places:
                temporaries += not free
                places[result] = free.pop() if free else len(fixed) + temporaries - 1
            target = fixed[result] if isinstance(result, Plane) else places[result]
            instructions.append((function, target, *[places[k] for k in sources]))
        return planes, numbers, temporaries, instructions

    def _fused(self, results: set[int], given: Collection[int]) -> dict[int, tuple[Any, ...]]:
        """The function and the operands of each expression that gets an instruction."""
        computed = [k for k in self.needed(results, given) if self.operands(k) and k not in given]
        readers = Counter(operand for k in computed for operand in set(self.operands(k)))
        inner = {k for k in computed if readers[k] == 1 and k not in results}
        inner |= {k for k in computed if self._is_free(k)}
        steps: dict[int, tuple[Any, ...]] = {}
        wanted = set(results)
        for index in reversed(computed):
            if index in wanted:
                matches = (
                    (function, *[found.get(letter, self.add(1.0)) for letter in letters])
                    for function, letters, pattern in FUSED
                    for found in self._matches(pattern, index, {}, inner, is_root=True)
                )
                steps[index] = next(matches, self.expressions[index])
                wanted.update(steps[index][1:])
        return steps

    def _is_free(self, index: int) -> bool:
        """A comparison or a scaling costs nothing inside another function, however many read it."""
        function, *_, last = self.expressions[index]
        is_scaling = function == "multiply" and isinstance(self.expressions[last], float)
        return is_scaling or function in ("equal", "less")

    def _matches(
        self,
        pattern: Pattern,
        index: int,
        found: dict[str, int],
        inner: Collection[int],
        is_root: bool = False,
    ) -> Iterator[dict[str, int]]:
        """Each way in which the letters can stand for expressions."""
        own = self.expressions[index]
        if isinstance(pattern, str):
            if found.get(pattern, index) == index:
                yield found | {pattern: index}
        elif not isinstance(pattern, tuple):
            if own == pattern:
                yield found
        elif (is_root or index in inner) and own[0] == pattern[0]:
            commutes = own[0] in ("add", "multiply", "equal")
            for operands in itertools.permutations(own[1:]) if commutes else [own[1:]]:
                ways = [found]
                for part, k in zip(pattern[1:], operands, strict=True):
                    ways = [more for way in ways for more in self._matches(part, k, way, inner)]
                yield from ways
