"""Tracing a function to learn how it treats time, and not to run it.

Such a trace avoids the forms that suit only one length, and notes where each value came from.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol

from ..checks import Array
from .values import Tensor, Value


class Titled(Protocol):
    @property
    def title(self) -> str: ...


@dataclasses.dataclass
class Notes:
    # The title of the source's node that gave each value.
    origins: dict[Value, str] = dataclasses.field(default_factory=dict)
    # Evenly spaced numbers, which may turn out to count the steps: the first, and their distance.
    ranges: dict[Value, tuple[float, float]] = dataclasses.field(default_factory=dict)


_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def probing() -> Iterator[Notes]:
    token = _notes.set(notes := Notes())
    try:
        yield notes
    finally:
        _notes.reset(token)


def is_probing() -> bool:
    return _notes.get() is not None


def note_origin(node: Titled, results: Iterable[Tensor | None]) -> None:
    if (notes := _notes.get()) is not None:
        for value in results:
            if isinstance(value, Value):
                notes.origins.setdefault(value, node.title)


def noted_range(numbers: Array, first: float, step: float) -> Tensor:
    """In a probe it is a value, so that what is made from it keeps its formula."""
    if (notes := _notes.get()) is None:
        return numbers
    value = Value("move", "reshape", (numbers,), numbers.shape, numbers.dtype)
    notes.ranges[value] = first, step
    return value
