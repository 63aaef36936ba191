"""From the forms in which callers give a batch to the one that plans take, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._calls import Layout as Layout
from ..cells.frames import Frame, flattened, framed
from ..checks import (
    Array,
    Arrays,
    as_flags,
    as_floats,
    as_generator,
    as_integers,
    as_lengths,
    as_numbers,
    check_choice,
    check_count,
    check_shape,
    is_ragged,
    pad,
)
from .axes import Extent
from .steps import held_as
from .values import Rows, Value

# The flags of include/cells/masks.h.
STOP_GRADIENT, NEW_EPISODE = 1, 2


class Interface:
    """What a model takes and gives."""

    dtype: np.dtype[Any] | None = None
    # None where any width will do, and where the output is as wide as the input.
    input_size: int | None = None
    output_size: int | None = None
    # (height, width, channels) where a step is a frame, and the size above is its product.
    input_shape: Frame = None
    output_shape: Frame = None
    batch_first = True
    takes_tokens = gives_tokens = False
    # Whether a call also needs the targets, as a decoder's inputs.
    takes_targets = False
    # Whether the layer looks along time, and so has a layout.
    uses_time = False
    # Whether the output has no time axis.
    pools = False


class Batch(NamedTuple):
    """What a plan knows of a call besides its arrays, which are seen as (batch, time, ...)."""

    size: int
    steps: int
    lengths: Array | None = None
    # Whether time is the outer axis in memory.
    time_major: bool = False
    # The call's other time axes, such as a decoder's, and any that is cut to a window.
    others: Mapping[Rows, Extent] = MappingProxyType({})
    # The seed of dropout.
    key: int = 0
    # What sets the size of windows in training and in inference, and where this one begins.
    checkpoint: bool | int = False
    window_rows: int = 0
    first_step: int = 0
    # Whether products may be taken in int16.
    is_mixed: bool = False

    def steps_on(self, axis: Rows) -> int:
        return self.extent(axis).steps

    def lengths_on(self, axis: Rows) -> Array | None:
        return self.extent(axis).lengths

    def extent(self, axis: Rows) -> Extent:
        if axis == Rows.STEP:
            return Extent(self.steps, self.lengths)
        if axis in self.others or axis.rule is None:
            return self.others.get(axis, Extent(int(axis == Rows.SEQUENCE)))
        steps, lengths = self.extent(axis.root)
        return Extent(axis.count(steps), None if lengths is None else axis.count(lengths))

    def part(self, rows: slice) -> Batch:
        """That of these sequences alone."""

        def cut(lengths: Array | None) -> Array | None:
            return None if lengths is None else lengths[rows]

        others = {axis: Extent(own.steps, cut(own.lengths)) for axis, own in self.others.items()}
        return self._replace(size=rows.stop - rows.start, lengths=cut(self.lengths), others=others)

    def empty(
        self, value: Value, dtype: np.dtype[Any], make: Callable[..., Array] = np.empty
    ) -> Array:
        """An array for a value, in the caller's order of memory."""
        if value.rows == Rows.SEQUENCE:
            return make((self.size, *value.shape), dtype)
        steps, dtype = self.steps_on(value.rows), held_as(value, dtype)
        if self.time_major:
            return make((steps, self.size, *value.shape), dtype).swapaxes(0, 1)
        return make((self.size, steps, *value.shape), dtype)

    def without_gaps(self, array: Array) -> Array:
        if self.time_major:
            return np.ascontiguousarray(array.swapaxes(0, 1)).swapaxes(0, 1)
        return np.ascontiguousarray(array)

    def window(self, axis: Rows, window: slice) -> Batch:
        start, stop = window.start, window.stop
        lengths = self.lengths_on(axis)
        lengths = None if lengths is None else lengths.clip(start, stop) - start
        if axis == Rows.STEP:
            return self._replace(steps=stop - start, lengths=lengths, first_step=start)
        others = {**self.others, axis: Extent(stop - start, lengths)}
        return self._replace(others=others, first_step=start)


def read_batch(
    model: Interface, x: Any, lengths: Any, resets: Any, truncate: int | None = None
) -> tuple[Arrays, Batch, Layout]:
    """The arrays are "x" and any flags: "resets", or "cuts" if they only stop gradients."""
    time_major = not model.batch_first
    if type(x) is not np.ndarray and is_ragged(x):
        if lengths is not None:
            raise ValueError(
                "lengths must be None when x is a list of sequences of their own lengths"
            )
        x, lengths = pad("x", x)
        x = x.swapaxes(0, 1) if time_major else x
        resets = pad_resets(resets, lengths, time_major)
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

    x = layout.to_plan(with_dense_steps(x, model.input_shape))
    size, steps = x.shape[:2]
    lengths = None if lengths is None else as_lengths(lengths, size, steps)
    given, batch = {"x": x}, Batch(size, steps, lengths, time_major and len(layout.leading) == 2)
    if resets is not None or truncate is not None:
        given |= read_flags(batch, layout, resets, truncate, model.dtype or x.dtype)
    return given, batch, layout


def read_flags(
    batch: Batch, layout: Layout, resets: Any, truncate: int | None, dtype: np.dtype[Any]
) -> Arrays:
    if resets is not None:
        resets = layout.to_plan(check_shape("resets", as_flags("resets", resets), layout.leading))
    elif truncate is None or truncate >= batch.steps:
        return {}
    name = "resets" if resets is not None and resets.any() else "cuts"
    return {name: _flags(batch, resets, truncate, dtype)}


def with_dense_steps(array: Array, frame: Frame) -> Array:
    return framed(flattened(array, frame), frame) if frame else array


def read_gradient(dy: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str = "dy") -> Array:
    """The gradient of an output of this shape, where None stands for zeros."""
    dy = np.zeros(shape, dtype) if dy is None else as_floats(name, dy, dtype)
    return check_shape(name, dy, shape)


def read_gradients(
    dy: Any, outputs: Mapping[str, Value], shapes: Any, dtype: np.dtype[Any], layout: Layout
) -> dict[Value, Array]:
    """`dy` and `shapes` are as `Layout.results` gives the outputs. A name may be left out."""
    is_named = len(outputs) > 1
    if type(dy) is not np.ndarray and isinstance(dy, Mapping):
        if unknown := [name for name in dy if name not in outputs]:
            raise ValueError(f"dy must have names among {[*outputs]}, got {unknown[0]!r:.100}")
    elif is_named and dy is not None:
        raise TypeError(f"dy must be a dict with names among {[*outputs]}, got {type(dy).__name__}")
    else:
        dy = dict.fromkeys(outputs, dy)
    seeds = {}
    for name, y in outputs.items():
        shape, label = (shapes[name], f"dy[{name!r}]") if is_named else (shapes, "dy")
        own = read_gradient(dy.get(name), shape, dtype, label)
        own = with_dense_steps(own, y.shape if y.ndim > 1 else None)
        seeds[y] = layout.to_plan(own, y.rows < Rows.STEP)
    return seeds


def read_checkpoint(value: bool | int) -> bool | int:
    return value if isinstance(value, bool) else check_count("checkpoint", value)


def read_precision(value: str | None, dtype: np.dtype[Any] | None) -> bool:
    """Whether it is mixed."""
    if check_choice("precision", value, (None, "mixed")) and dtype == np.float64:
        raise ValueError('precision must be None for a float64 model: "mixed" is for float32')
    return value is not None


def dropout_key(rng: Any) -> int:
    return int(as_generator("rng", rng).integers(2**63))


def step_axes(model: Interface) -> tuple[int | str, ...]:
    """The shape of one step of the input, with a name where any width will do."""
    return () if model.takes_tokens else model.input_shape or (model.input_size or "features",)


def _lists_arrays(value: Any, ndim: int) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return getattr(first, "ndim", None) == ndim


def _check_axes(model: Interface, x: Array, layout: Layout, needs_time: bool) -> None:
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


def pad_resets(resets: Any, lengths: Array, time_major: bool) -> Any:
    if not is_ragged(resets):
        return resets
    padded, own_lengths = pad("resets", resets)
    if not np.array_equal(own_lengths, lengths):
        raise ValueError(f"resets must have the lengths of x, {lengths}, got {own_lengths}")
    return padded.swapaxes(0, 1) if time_major else padded


def _flags(batch: Batch, resets: Array | None, truncate: int | None, dtype: np.dtype[Any]) -> Array:
    """What happens to the state on its way into each step, forward and in reverse."""
    flags, lengths = np.zeros((batch.size, batch.steps, 2), dtype), batch.lengths
    forward, reverse = flags[..., 0], flags[..., 1]
    if truncate is not None:
        forward[:, truncate::truncate] = STOP_GRADIENT
    if resets is not None:
        forward[resets] = NEW_EPISODE
    reverse[:, :-1] = forward[:, 1:]
    if lengths is not None:
        # A reverse direction starts from the initial state, whatever the padding says.
        reverse[lengths > 0, lengths[lengths > 0] - 1] = 0
    return flags
