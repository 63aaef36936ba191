"""From what stands in a symbol's square brackets to operations."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checks import as_integers
from ..graph.values import Shape

Operations = Iterator[tuple[str, dict[str, Any]]]


def operations_for(key: Any, step: Shape, leading: int) -> Operations:
    """`leading` counts the axes in front of a step's: the batch, and then time."""
    entries = _one_for_each_axis(key, leading + len(step))
    if leading and not _is_whole(entries[0]):
        raise IndexError(f"the first axis is the batch, so its index must be ':', got {entries[0]}")
    if leading == 2:
        yield from _along_time(entries[1])
    yield from _within_step(entries[leading:], step)


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry in (slice(None), slice(0, None))


def _one_for_each_axis(key: Any, ndim: int) -> list[Any]:
    entries = [*key] if isinstance(key, tuple) else [key]
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    missing = ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"{key!r:.100} is no index for {ndim} axes")
    place = ellipses[0] if ellipses else len(entries)
    entries[place : place + 1] = [slice(None)] * missing
    return entries


def _along_time(entry: Any) -> Operations:
    if _is_whole(entry):
        return
    if entry == slice(None, None, -1):
        yield "flip", {}
    elif isinstance(entry, int) and entry in (0, -1):
        yield "end", {"kind": "last" if entry else "first"}
    else:
        raise IndexError(f"the index of time must be ':', '::-1', 0 or -1, got {entry}")


def _within_step(entries: list[Any], step: Shape) -> Operations:
    cuts: list[list[int | None]] = []
    shape: list[int] = []
    listed: dict[str, Any] | None = None
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        size = step[len(cuts)]
        if isinstance(entry, slice):
            ends = entry.start, entry.stop, entry.step
            cuts.append([None if end is None else operator.index(end) for end in ends])
            shape.append(len(range(size)[entry]))
            continue
        indices = as_integers("an index", entry)
        is_flags = np.asarray(entry).dtype.kind == "b"
        if is_flags or indices.ndim > (listed is None):
            raise IndexError("an index must be a number or a slice, or one list of numbers")
        if ((indices < -size) | (indices >= size)).any():
            raise IndexError(f"index {entry} is out of range for an axis of size {size}")
        if indices.ndim:
            listed = {"indices": indices.tolist(), "axis": len(shape)}
            shape.append(size)
        cuts.append([None] if indices.ndim else [int(indices) % size, int(indices) % size + 1])
    if any(end is not None for cut in cuts for end in cut):
        yield "slice", {"cuts": cuts}
    if len(shape) != len(step) or len(entries) != len(step):
        yield "reshape", {"shape": shape}
    if listed:
        yield "take", listed
