"""From what stands in a symbol's square brackets to operations."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checks import as_integers
from ..graph.values import Shape

Operations = Iterator[tuple[str, dict[str, Any]]]


def operations_for(key: Any, step: Shape, leading: int, steps: int | None) -> Operations:
    """`leading` counts the axes in front of a step: the batch, and any time of so many `steps`."""
    entries = _one_for_each_axis(key, leading + len(step))
    if leading and not _is_whole(entries[0]):
        raise IndexError(f"the first axis is the batch, so its index must be ':', got {entries[0]}")
    if leading == 2:
        yield from _along_time(entries[1], steps)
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


def _along_time(entry: Any, steps: int | None) -> Operations:
    """Each sequence is cut by its own length."""
    if not isinstance(entry, slice):
        if isinstance(entry, bool) or not hasattr(entry, "__index__") or np.ndim(entry):
            raise IndexError(f"the index of time must be a number or a slice, got {entry!r:.60}")
        index = operator.index(entry)
        if steps is not None and not -steps <= index < steps:
            raise IndexError(f"index {index} is out of range for {steps} steps")
        yield from _cut(max(index, 0), max(-index - 1, 0))
        yield "end", {"kind": "last" if index < 0 else "first"}
        return
    start, stop, stride = (None if n is None else operator.index(n) for n in _ends(entry))
    if stride is not None and stride < 0:
        # From the end, the same steps have these indices.
        yield "flip", {}
        start, stop, stride = *[None if n is None else ~n for n in (start, stop)], -stride
    start, stride = start or 0, 1 if stride is None else stride
    if steps is not None:
        start, stop = max(start, -steps), stop and min(stop, steps)
    if start >= 0 and (stop is None or stop < 0):
        yield from _cut(start, -(stop or 0), stride)
    elif start >= 0:
        yield from _cut(start, 0, stride, len(range(start, stop or 0, stride or 1)))
    elif stop is None or stop < 0:
        yield "flip", {}
        yield from _cut(-(stop or 0), 0, 1, (stop or 0) - start)
        yield "flip", {}
        yield from _cut(0, 0, stride)
    else:
        raise IndexError("a slice of time that starts from the end must also stop from the end")


def _cut(before: int, after: int, stride: int = 1, count: int | None = None) -> Operations:
    if (before, after, stride, count) != (0, 0, 1, None):
        yield "cut", {"before": before, "after": after, "stride": stride, "count": count}


def _ends(entry: slice) -> tuple[Any, Any, Any]:
    return entry.start, entry.stop, entry.step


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
            cuts.append([None if end is None else operator.index(end) for end in _ends(entry)])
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
