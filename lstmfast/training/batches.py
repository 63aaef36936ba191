"""A batch as callers give it, and as the loop has it: with its inputs and targets by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..checks import Array, Arrays


class Minibatch(NamedTuple):
    """Samples with all that goes with them, in the forms and the layout that `fit` takes."""

    x: Any
    y: Any
    lengths: Any = None
    sample_weight: Any = None
    resets: Any = None
    target_lengths: Any = None


class Targets(NamedTuple):
    """One output's. `lengths` are those of the output, and `own_lengths` those of unaligned `y`."""

    y: Array
    lengths: Array | None
    weights: Array | None
    own_lengths: Array | None


class Window(NamedTuple):
    """Some samples over some of their steps, as arrays in the model's layout."""

    size: int
    x: Arrays
    # Of the inputs that are padded.
    lengths: Arrays
    resets: Array | None
    targets: dict[str, Targets]


def as_minibatch(name: str, value: object) -> Minibatch:
    if isinstance(value, Minibatch):
        return value
    if isinstance(value, Mapping) and {"x", "y"} <= value.keys() <= set(Minibatch._fields):
        return Minibatch(**value)
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        return Minibatch(*value)
    came = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
    raise TypeError(
        f"{name} must be (x, y), (x, y, lengths), a Minibatch or a dict of its fields "
        f"{Minibatch._fields}, got {came}"
    )


def for_each(argument: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """From a dict by some of these names, or from one value for them all. None is left out."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(names, given)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{argument} must have names among {list(names)}, got {unknown[0]!r:.100}")
    return {name: given[name] for name in names if given.get(name) is not None}


def by_name(argument: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """As `for_each`, but several must come apart: in a dict, or in a list in this order."""
    if len(names) > 1 and not isinstance(given, Mapping):
        if not isinstance(given, list | tuple) or len(given) != len(names):
            came = (
                f"{len(given)} entries" if isinstance(given, list | tuple) else type(given).__name__
            )
            raise ValueError(f"{argument} must be a dict of {list(names)}, got {came}")
        given = dict(zip(names, given, strict=True))
    return for_each(argument, given, names)
