"""Feeding a model one step at a time, with a state for each client."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._stream import Stepper, Steppers, StreamCore, step_together
from ..cells.frames import Frame, flattened, framed
from ..checks import Array, as_floats, as_integers
from . import chain
from .stage import Batch, StageState, StepPlan
from .weights import swap_lock

if TYPE_CHECKING:
    from .base import Layer, State


class Bound(NamedTuple):
    """A model's stages for one set of weights: as it runs them, and as streams do."""

    own: list[chain.Link]
    links: list[chain.Link]
    # Where each stage's state arrays lie in a stream's flat state.
    spans: list[list[slice]]
    # Those of the streams that are pinned to these weights.
    pinned: Steppers

    def states(self, flat: Array) -> list[StageState]:
        """The stages' views of (streams, state) rows."""
        return [tuple([flat[None, :, span] for span in spans]) for spans in self.spans]


class Stream(StreamCore):
    """One client's way through a model, which itself holds no state. Made by `model.stream()`.

    It uses the model's weights as they are at each call. A second thread that enters while one is
    inside gets a RuntimeError. A model that gives only its last step gives here, at each step, what
    it would give if the sequence ended there.

    >>> from lstmfast import LSTM
    >>> stream = LSTM(3, 8).stream()
    >>> stream.step([0.5, 0.0, 1.0]).shape, stream.run(np.ones((10, 3))).shape
    ((8,), (10, 8))
    """

    __slots__ = ("__weakref__", "model")

    def __init__(self, model: Layer, state: State = None) -> None:
        if model.dtype is None:
            raise ValueError("a stream needs a model with weights, to fix its width and dtype")
        self.model = model
        super().__init__(model._steppers, self._flatten(state))
        self._current()

    @property
    def state(self) -> State:
        """A copy of the state, shaped as the model's for one sequence. Assign to restore one."""
        state, parts = self.model._own_state("state", None, 1, True)
        with self:
            for own, stored in zip(
                parts, self._current().states(self._flat_state[None]), strict=True
            ):
                for part, values in zip(own, stored, strict=True):
                    part[...] = values
        return state

    @state.setter
    def state(self, state: State) -> None:
        flat = self._flatten(state)
        with self:
            self._flat_state[...] = flat

    def reset(self) -> None:
        """Go back to a zero state."""
        with self:
            self._flat_state.fill(0)

    def run(self, chunk: Any) -> Array:
        """Advance by (time, features) inputs or (time,) token ids, and return (time, outputs)."""
        x = self._clean("chunk", chunk, ("time",))
        with self:
            y: Array = self._advance([self], x[None])[0]
        return y

    def copy(self) -> Stream:
        """A stream that goes on from the same state, on the same model."""
        return type(self)(self.model, self.state)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.state)

    def _flatten(self, state: State) -> Array:
        try:
            parts = self.model._own_state("state", state, 1, True)[1]
        except ValueError as error:
            # The state of a batch of one says the same.
            try:
                parts = self.model._own_state("state", state, 1, False)[1]
            except ValueError:
                raise error from None
        rows = [part[0, 0] for own in parts for part in own]
        return np.concatenate(rows) if rows else np.empty(0, self.model.dtype)

    def _clean(
        self, name: str, value: Any, axes: tuple[int | str, ...], frame: Frame = None
    ) -> Array:
        """`axes` are those before the features; a name stands for any length."""
        if self.model.takes_tokens:
            array = as_integers(name, value)
        else:
            array, axes = (
                as_floats(name, value, self.model.dtype),
                (*axes, *(frame or [self.model.input_size or 0])),
            )
        if array.ndim != len(axes) or any(
            isinstance(wanted, int) and wanted != found
            for wanted, found in zip(axes, array.shape, strict=True)
        ):
            expected = str(axes).replace("'", "")
            raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
        return flattened(array, frame)

    def _clean_step(self, x: Any, streams: int | None) -> Any:
        clean = self._clean("x", x, ()) if streams is None else self._clean("X", x, (streams,))
        if self.model.takes_tokens:
            # The embedding words the error for an id that it lacks.
            chain.infer(self._current().links[:1], clean.reshape(-1, 1), [()], Batch())
        return np.array(clean, order="C")[()]

    def _check_out(self, out: Any, frame: Frame = None) -> None:
        shape, dtype = frame or (self.model.output_size,), self.model.dtype
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
        if (out.shape, out.dtype, out.flags.writeable) != (shape, dtype, True):
            came = f"{'' if out.flags.writeable else 'read-only '}{out.dtype} of shape {out.shape}"
            raise ValueError(f"out must be writable {dtype} of shape {shape}, got {came}")

    def _step_in_general(self, x: Any, out: Array | None) -> Array:
        if out is None:
            out = np.empty(self.model.output_size or 0, self.model.dtype)
        self._check_out(out)
        out[...] = self._advance([self], self._clean("x", x, ())[None, None])[0, 0]
        return out

    def _advance(self, streams: Sequence[Stream], x: Array) -> Array:
        """Any count of steps, through the stages' own `run`, for streams that are claimed."""
        bound, flat = self._current(), np.array([stream._flat_state for stream in streams])
        y = chain.infer(bound.links, x, bound.states(flat), Batch())
        for stream, row in zip(streams, flat, strict=True):
            stream._flat_state[...] = row
        return y

    def _refresh(self) -> None:
        with swap_lock:
            own, bound = self.model._links(), self._steppers.bound
            if bound is not None and bound.own == own:
                return
            links = [(position, stage.for_streams()) for position, stage in own]
            spans: list[list[slice]] = []
            end = 0
            for parts in self.model._own_state("state", None, 1, True)[1]:
                spans.append([slice(end, end := end + part.shape[2]) for part in parts])
            self._steppers.bound = Bound(own, links, spans, Steppers())
            self._steppers.discard()

    def _new_stepper(self, streams: int) -> Stepper | None:
        bound, capacity = self._current(), 1 << (streams - 1).bit_length()
        state = np.zeros((capacity, len(self._flat_state)), self.model.dtype)
        x = np.zeros((capacity, 1, self.model.input_size or 0), self.model.dtype)
        plan = StepPlan(x, x)
        for (_, stage), own in zip(bound.links, bound.states(state), strict=True):
            if not stage.plan_step(plan, own):
                return None
        return Stepper(plan.table, plan.x[:, 0], state, plan.y[:, 0], plan.passes)


class PinnedStream(Stream):
    """A copy of a stream for many steps within one call, which stays on the present weights."""

    __slots__ = ()

    def __init__(self, stream: Stream) -> None:
        self.model, bound = stream.model, stream._current()
        StreamCore.__init__(self, bound.pinned, stream._flat_state.copy())
        if self._steppers.bound is None:
            links = bound.links
            if len(links) > 1:
                # A small embedding's products are taken once.
                links = [*enumerate(links[0][1].fuse(links[1][1], sys.maxsize)), *links[2:]]
            # Without a way back to itself, all of this is freed as soon as the weights change.
            self._steppers.bound = bound._replace(links=links, pinned=Steppers())

    def _refresh(self) -> None:
        """New weights are for the next call."""


class FrameStream(Stream):
    """The stream of a model whose steps are (height, width, channels) frames."""

    __slots__ = ()

    def step(self, x: Any, out: Array | None = None) -> Array:
        """Advance by one frame, and return the result, which is written to `out` if given."""
        if out is not None:
            self._check_out(out, self.model.output_shape)
        y = super().step(self._clean("x", x, (), self.model.input_shape))
        y = framed(y, self.model.output_shape)
        if out is None:
            return y
        out[...] = y
        return out

    def run(self, chunk: Any) -> Array:
        """Advance by (time, height, width, channels) frames, and return each step's result."""
        y = super().run(self._clean("chunk", chunk, ("time",), self.model.input_shape))
        return framed(y, self.model.output_shape)


def step_many(streams: Iterable[Stream], X: Any) -> Array:
    """Advance streams of one model by a step each, in one batched call.

    `X` is (streams, features), or (streams,) token ids, and the result is (streams, outputs). On an
    error, no stream has moved.

    >>> from lstmfast import GRU
    >>> model = GRU(3, 8)
    >>> step_many([model.stream(), model.stream()], np.ones((2, 3))).shape
    (2, 8)
    """
    if streams := tuple(streams):
        if type(first := streams[0]) is not FrameStream:
            return step_together(streams, X)
        X = first._clean("X", X, (len(streams),), first.model.input_shape)
        return framed(step_together(streams, X), first.model.output_shape)
    if len(X):
        raise ValueError(f"X must have a row for each of the 0 streams, got {len(X)}")
    return np.empty((0, 0), np.float32)
