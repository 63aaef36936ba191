"""Making a new graph from an old one, node by node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from .values import Tensor, Value, in_order

Name = TypeVar("Name")
# From an old node and what its inputs have become, to what it becomes.
Rule: TypeAlias = Callable[[Value, list[Tensor]], Tensor]


def rewritten(outputs: Mapping[Name, Tensor], rule: Rule) -> dict[Name, Tensor]:
    """The rule meets each node that depends on an input, and the inputs themselves."""
    made: dict[Value, Tensor] = {}

    def new(tensor: Tensor) -> Tensor:
        return made.get(tensor, tensor) if isinstance(tensor, Value) else tensor

    for value in in_order(outputs.values(), into_known=False):
        made[value] = rule(value, [*map(new, value.inputs)])
    return {name: new(y) for name, y in outputs.items()}


def with_inputs(value: Value, inputs: list[Tensor]) -> Value:
    """The same node on other inputs of the same shapes."""
    if all(new is old for new, old in zip(inputs, value.inputs, strict=True)):
        return value
    own = value.shape, value.dtype, value.settings, value.rows
    return Value(value.primitive, value.kind, tuple(inputs), *own)
