"""From the forms in which callers give a batch to the one that stages take, and back."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cells.frames import flattened
from ..checks import (
    Array,
    as_flags,
    as_floats,
    as_generator,
    as_integers,
    as_lengths,
    as_numbers,
    check_count,
    check_shape,
    is_ragged,
    pad,
)
from .stage import Batch

if TYPE_CHECKING:
    from .base import Layer

# The flags of include/cells/masks.h.
STOP_GRADIENT, NEW_EPISODE = 1, 2


@dataclasses.dataclass(slots=True)
class Layout:
    """The caller's axes before the features, and how they map to (batch, time)."""

    leading: tuple[int, ...]
    time_major: bool

    @property
    def is_single(self) -> bool:
        return len(self.leading) == 1

    def to_stages(self, array: Array, pooled: bool = False) -> Array:
        if pooled:
            return array[None, None] if self.is_single else array[:, None]
        if len(self.leading) == 2:
            return array.swapaxes(0, 1) if self.time_major else array
        return array.reshape(1, math.prod(self.leading), *array.shape[len(self.leading) :])

    def to_caller(self, array: Array, pooled: bool = False) -> Array:
        if pooled:
            return array[0, 0] if self.is_single else array[:, 0]
        if len(self.leading) == 2:
            return array.swapaxes(0, 1) if self.time_major else array
        return array.reshape(*self.leading, array.shape[2])


def read_batch(
    model: Layer, x: Any, lengths: Any, resets: Any, truncate: int | None = None
) -> tuple[Array, Batch, Layout]:
    time_major = not model.batch_first
    if type(x) is not np.ndarray and is_ragged(x):
        if lengths is not None:
            raise ValueError(
                "lengths must be None when x is a list of sequences of their own lengths"
            )
        x, lengths = pad("x", x)
        x = x.swapaxes(0, 1) if time_major else x
        resets = _pad_resets(resets, lengths, time_major)
    elif time_major and _lists_arrays(x, 1 + len(step_axes(model))):
        # Sequences that happen to be equally long are still sequences, not time steps.
        x = as_numbers("x", x).swapaxes(0, 1)
        resets = as_numbers("resets", resets).T if _lists_arrays(resets, 1) else resets
    if model.takes_tokens:
        x = as_integers("x", x)
        layout = Layout(x.shape, time_major)
    else:
        x = as_floats("x", x, model.dtype)
        layout = Layout(x.shape[: -3 if model.input_shape else -1], time_major)
    _check_axes(model, x, layout, needs_time=model.uses_time or lengths is not None)

    x = layout.to_stages(flattened(x, model.input_shape) if model.input_shape else x)
    batch = Batch(None, time_major)
    if lengths is not None:
        batch.lengths = as_lengths(lengths, len(x), x.shape[1])
    if resets is not None:
        resets = layout.to_stages(check_shape("resets", as_flags("resets", resets), layout.leading))
    if resets is not None or (truncate is not None and truncate < x.shape[1]):
        batch.boundaries = _boundaries(x, batch.lengths, resets, truncate, model.dtype)
    return x, batch, layout


def read_gradient(dy: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The gradient of an output of this shape, where None stands for zeros."""
    dy = np.zeros(shape, dtype) if dy is None else as_floats("dy", dy, dtype)
    return check_shape("dy", dy, shape)


def read_checkpoint(value: bool | int) -> bool | int:
    return value if isinstance(value, bool) else check_count("checkpoint", value)


def dropout_key(rng: Any) -> int:
    return int(as_generator("rng", rng).integers(2**63))


def step_axes(model: Layer) -> tuple[int | str, ...]:
    """The shape of one step of the input, with a name where any width will do."""
    return () if model.takes_tokens else model.input_shape or (model.input_size or "features",)


def _lists_arrays(value: Any, ndim: int) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return getattr(first, "ndim", None) == ndim


def _check_axes(model: Layer, x: Array, layout: Layout, needs_time: bool) -> None:
    has_axes = len(layout.leading) in (1, 2) if needs_time else model.takes_tokens or x.ndim > 0
    if model.input_shape:
        if has_axes and x.shape[-3:] == model.input_shape:
            return
    elif has_axes and (model.takes_tokens or x.shape[-1] == (model.input_size or x.shape[-1] or 1)):
        return
    axes = "time, batch" if layout.time_major else "batch, time"
    features = "".join(f", {size}" for size in step_axes(model))
    expected = (
        f"({axes}{features}) or (time{features or ','})" if needs_time else f"(...{features})"
    )
    raise ValueError(f"x must have shape {expected}, got {x.shape}")


def _pad_resets(resets: Any, lengths: Array, time_major: bool) -> Any:
    if not is_ragged(resets):
        return resets
    padded, own_lengths = pad("resets", resets)
    if not np.array_equal(own_lengths, lengths):
        raise ValueError(f"resets must have the lengths of x, {lengths}, got {own_lengths}")
    return padded.swapaxes(0, 1) if time_major else padded


def _boundaries(
    x: Array,
    lengths: Array | None,
    resets: Array | None,
    truncate: int | None,
    dtype: np.dtype[Any] | None,
) -> Array:
    """What happens to the state on its way into each step, forward and in reverse."""
    flags = np.zeros((2, *x.shape[:2]), dtype)
    forward, reverse = flags
    if truncate is not None:
        forward[:, truncate::truncate] = STOP_GRADIENT
    if resets is not None:
        forward[resets] = NEW_EPISODE
    reverse[:, :-1] = forward[:, 1:]
    if lengths is not None:
        # A reverse direction starts from the initial state, whatever the padding says.
        reverse[lengths > 0, lengths[lengths > 0] - 1] = 0
    return flags[..., None]
