"""The equations of a user's cell as plain lists, which hold no code and can be saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .._program import MAX_WIDTH
from ..checks import Array, Shapes, as_numbers, check_count
from ..graph import contractions, reductions
from ..graph.cells.cell import EquationCell
from ..graph.cells.derived import Derivation
from ..graph.cells.equations import cell_of
from ..graph.lowering.schedule import Target
from ..graph.values import Allowance, Rows, Tensor, placeholder, spending
from .nodes import Node
from .operations import STEPWISE

# The operation that gives a parameter. Its settings are a "name" and a "shape".
PARAMETER = "parameter"
OPERATIONS: dict[str, Callable[..., Tensor]] = STEPWISE | {
    "matmul": contractions.matmul,
    "standardize": lambda x, eps: reductions.standardize(x, [-1], eps)[0],
}
# What a step may make: nodes, and elements of constants and of data. So a small file cannot ask for
# a huge cell. Each number in a parameter earns more.
MAX_NODES, MAX_ELEMENTS, ELEMENTS_PER_PARAMETER = 1 << 13, 1 << 23, 64


class Step(NamedTuple):
    """An operand is a constant, or counts the input, the states, and then the nodes."""

    nodes: list[Node]
    updates: list[int]

    @property
    def shapes(self) -> Shapes:
        own = [node.settings for node in self.nodes if node.operation == PARAMETER]
        return {
            str(settings["name"]): tuple([check_count("a size", n) for n in settings["shape"]])
            for settings in own
        }

    def is_like(self, other: Step) -> bool:
        def plain(step: Step) -> Any:
            return step.updates, [
                (name, [x if isinstance(x, int) else np.asarray(x).tobytes() for x in xs], settings)
                for name, xs, settings in step.nodes
            ]

        return bool(plain(self) == plain(other))


class Compiled(NamedTuple):
    cell: EquationCell
    derivation: Derivation


class Equations:
    """What a function of this `name` did, as a step for each size of input that it was given."""

    def __init__(self, name: str, states: Sequence[str], steps: dict[int, Step]) -> None:
        self.name, self.states, self.steps = name, tuple(states), steps
        self._compiled: dict[Any, Compiled] = {}

    def __repr__(self) -> str:
        return f"<{self.name}({', '.join(['x', *self.states])})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Equations, (self.name, self.states, self.steps)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def step_for(self, size: int) -> Step:
        if size not in self.steps:
            raise ValueError(f"{self} was recorded for {[*self.steps]} inputs, and gets {size}")
        return self.steps[size]

    def compiled(
        self, size: int, state_sizes: tuple[int, ...], dtype: np.dtype[Any], isa: str
    ) -> Compiled:
        if (found := self._compiled.get(key := (size, state_sizes, dtype, isa))) is None:
            stored = sum(map(math.prod, self.step_for(size).shapes.values()))
            elements = MAX_ELEMENTS + ELEMENTS_PER_PARAMETER * stored
            with spending(Allowance(MAX_NODES, elements, elements)):
                found = self._compiled.setdefault(key, self._compile(*key))
        return found

    def _compile(
        self, size: int, state_sizes: tuple[int, ...], dtype: np.dtype[Any], isa: str
    ) -> Compiled:
        step = self.step_for(size)
        parameters = {k: placeholder(k, s, dtype, Rows.SHARED) for k, s in step.shapes.items()}
        x, *states = [placeholder("given", (n,), dtype) for n in (size, *state_sizes)]
        made: list[Tensor] = [x, *states]
        for name, operands, settings in step.nodes:
            if name == PARAMETER:
                made.append(parameters[settings["name"]])
                continue
            if name not in OPERATIONS:
                raise ValueError(f"a cell's step cannot use the operation {name!r:.60}")
            tensors = [made[k] if isinstance(k, int) else np.asarray(k, dtype) for k in operands]
            made.append(OPERATIONS[name](*tensors, **settings))
        updates = [made[index] for index in step.updates]
        if [y.shape for y in updates] != [h.shape for h in states]:
            raise ValueError(f"{self} does not give states of the sizes {state_sizes}")
        cell, weights = cell_of([x], states, updates, self.states)
        return Compiled(cell, Derivation(parameters, weights, Target(dtype, isa, "packed")))

    def _saved_fields(self) -> dict[str, Any]:
        steps = [
            [size, [[name, [*operands], settings] for name, operands, settings in nodes], updates]
            for size, (nodes, updates) in self.steps.items()
        ]
        return {"name": self.name, "states": [*self.states], "steps": steps}

    @classmethod
    def _from_saved_fields(cls, fields: dict[str, Any]) -> Equations:
        def operand(x: Any) -> int | Array:
            return check_count("an operand", x, 0) if isinstance(x, int) else as_numbers("x", x)

        steps = {
            check_count("a size", size, maximum=MAX_WIDTH): Step(
                [Node(str(name), (*map(operand, xs),), dict(own)) for name, xs, own in nodes],
                [check_count("an update", index, 0) for index in updates],
            )
            for size, nodes, updates in fields["steps"]
        }
        return cls(str(fields["name"]), [*map(str, fields["states"])], steps)
