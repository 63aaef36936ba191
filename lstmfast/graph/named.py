"""Reading the inputs of a model that has several, each with time or without."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..checks import Array, Arrays, as_floats, as_integers, as_lengths, is_ragged, pad
from .axes import Extent
from .batches import Batch, Layout, pad_resets, read_flags
from .steps import TOKENS
from .values import Rows, Value


def by_name(argument: str, names: Collection[str], given: Any) -> Mapping[str, Any]:
    """From a dict, from a list of several in order, or from the only one."""
    if isinstance(given, Mapping):
        if given.keys() != set(names):
            raise ValueError(f"{argument} must have the names {[*names]}, got {[*given]!s:.300}")
        return given
    if len(names) == 1:
        return dict.fromkeys(names, given)
    if not isinstance(given, list | tuple) or len(given) != len(names):
        came = (
            f"a list of {len(given)}" if isinstance(given, list | tuple) else type(given).__name__
        )
        raise ValueError(f"{argument} must be a dict or a list of {[*names]}, got {came}")
    return dict(zip(names, given, strict=True))


def read_named(
    inputs: Mapping[str, Value],
    dtype: np.dtype[Any],
    x: Any,
    lengths: Any,
    resets: Any,
    truncate: int | None,
) -> tuple[Arrays, Batch, Layout]:
    """As `read_batch`. `inputs` has the placeholder for each key of the arrays."""
    named = by_name("x", [value.kind for value in inputs.values()], x)
    given_lengths = lengths_by_name({x.kind: x.rows for x in inputs.values()}, lengths)
    arrays: Arrays = {}
    extents: dict[Rows, Extent] = {}
    sizes: dict[str, int | None] = {}
    for key, value in inputs.items():
        name, own = value.kind, given_lengths.get(value.kind)
        array, has_time = named[name], value.rows >= Rows.STEP
        if has_time and is_ragged(array):
            if own is not None:
                raise ValueError(f"lengths must be None when {name} has sequences of their own")
            array, own = pad(name, array)
            resets = pad_resets(resets, own, False) if value.rows == Rows.STEP else resets
        array = _read_array(value, array)
        axes = array.ndim - value.ndim - has_time
        if axes not in (0, 1) or array.shape[array.ndim - value.ndim :] != value.shape:
            one = ("time",) * has_time + value.shape
            expected = f"{('batch', *one)} or {one}".replace("'", "")
            raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
        sizes[name], arrays[key] = (len(array), array) if axes else (None, array[None])
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{size or 'no batch'} in {own}" for own, size in sizes.items())
            raise ValueError(f"the inputs must have one count of sequences, got {listed}")
        if has_time:
            size, steps = arrays[key].shape[:2]
            extent = Extent(steps, None if own is None else as_lengths(own, size, steps))
            extents[value.rows] = _agreed(name, extents.get(value.rows, extent), extent)
    size, (steps, lengths) = len(arrays["x"]), extents.pop(Rows.STEP, Extent(1))
    layout = Layout((steps,) if None in sizes.values() else (size, steps), False)
    batch = Batch(size, steps, lengths, others=extents)
    return arrays | read_flags(batch, layout, resets, truncate, dtype), batch, layout


def _read_array(value: Value, given: Any) -> Array:
    if value.dtype == TOKENS:
        return as_integers(value.kind, given)
    return np.array(as_floats(value.kind, given, value.dtype), order="C", copy=None)


def lengths_by_name(inputs: Mapping[str, Rows], lengths: Any) -> Mapping[str, Any]:
    axes = {name: rows for name, rows in inputs.items() if rows >= Rows.STEP}
    if lengths is None:
        return {}
    if not axes:
        raise ValueError("lengths must be None, as no input has a time axis")
    if isinstance(lengths, Mapping):
        if unknown := [name for name in lengths if name not in axes]:
            raise ValueError(f"lengths must have names among {[*axes]}, got {unknown[0]!r:.100}")
        return lengths
    if len(set(axes.values())) > 1:
        raise ValueError(
            f"lengths must be a dict with names among {[*axes]}, as their steps are not the same"
        )
    return dict.fromkeys(axes, lengths)


def _agreed(name: str, first: Extent, own: Extent) -> Extent:
    """Of two inputs on one time axis, either may give the lengths."""
    if first.steps != own.steps:
        came = f"{first.steps} steps, got {own.steps}"
    elif first.lengths is None or own.lengths is None or np.array_equal(first.lengths, own.lengths):
        return own if first.lengths is None else first
    else:
        came = f"the lengths {first.lengths}, got {own.lengths}"
    raise ValueError(f"{name} is combined step by step with another input, so it must have {came}")


def read_steps(
    argument: str, inputs: Mapping[str, Value], static: Collection[str], x: Any, leading: Any
) -> Arrays:
    """A stream's inputs, with the axis of `leading` in front: none, a count, or "time" for any.

    The `static` ones have no axis of time, and are repeated along it.
    """
    named, arrays, is_chunk = by_name(argument, inputs, x), {}, leading == ("time",)
    for name, value in inputs.items():
        array, own = _read_array(value, named[name]), () if is_chunk and name in static else leading
        axes, free = (*own, *value.shape), own == ("time",)
        if array.ndim != len(axes) or array.shape[free:] != axes[free:]:
            expected = str(axes).replace("'", "")
            raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
        arrays[name] = array
    if is_chunk:
        counts = {name: len(array) for name, array in arrays.items() if name not in static}
        if len(steps := set(counts.values())) != 1:
            raise ValueError(f"{argument} must have one count of steps, got {counts}")
        count = steps.pop()
        arrays |= {name: arrays[name][None].repeat(count, 0) for name in static}
    return arrays
