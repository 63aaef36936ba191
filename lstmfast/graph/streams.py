"""Feeding a model one step at a time, with a state for each client."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._calls import Port, Signature
from .._stream import Claim, StreamCore
from ..checks import Array, Shapes
from .causal.pieces import Pieces
from .many import advance
from .models import Runnable, Stepping
from .states import State


class Stream(StreamCore):
    """One client's way through a model, which itself holds no state. Made by `model.stream()`.

    It uses the model's weights as they are at each call. A second thread that enters while one is
    inside gets a RuntimeError. A model that gives only its last step gives here, at each step, what
    it would give if the sequence ended there. A step of a `Graph` is one call of it, with a dict
    for several inputs or outputs. If it was imported with `time=`, `run` takes any number of steps
    on those axes.

    >>> from lstmfast import LSTM
    >>> stream = LSTM(3, 8).stream()
    >>> stream.step([0.5, 0.0, 1.0]).shape, stream.run(np.ones((10, 3))).shape
    ((8,), (10, 8))
    """

    __slots__ = ("__weakref__", "_shapes", "model")

    def __init__(self, model: Runnable, state: State = None) -> None:
        self.model = model
        self._flat_state, self._latest, self._shapes = model._start_stream(state)

    @property
    def state(self) -> State:
        """A copy of the state, shaped as the model's for one sequence. Assign to restore one."""
        with self:
            return self.model._stream_state(self._flat_state, self._shapes)

    @state.setter
    def state(self, state: State) -> None:
        started = self.model._start_stream(state)
        with self:
            self._flat_state, self._latest, self._shapes = started

    def reset(self) -> None:
        """Go back to a zero state of the same shape. For another shape, set `state` to None."""
        with self:
            self._flat_state.fill(0)

    def copy(self) -> Stream:
        """A stream that goes on from the same state, on the same model."""
        return type(self)(*self.__reduce__()[1])

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph's state has no shape yet, and no size, until the first step gives it one.
        return Stream, (self.model, self.state if self._flat_state.size else None)

    def _state_for(self, stepping: Stepping) -> Array:
        if self._shapes is None and stepping.shapes is not None:
            return np.zeros(stepping.signature.state_size, stepping.signature.plan.dtype)
        state: Array = self._flat_state
        return state

    def _follow(self, stepping: Stepping, state: Array) -> None:
        """Only after the step, since one that fails must not give the state its shape."""
        self._flat_state, self._latest, self._shapes = state, stepping.latest, stepping.shapes

    def _step_in_general(self, x: Any, out: Any) -> Any:
        with self:
            if out is None and (cutter := self.model._cutter):
                pieces = cutter.pieces(self.model._read_call("x", x, None), 0)
                return _advance_by_pieces([self], pieces, (), self._shapes)
            stepping = self.model._stepping("x", x, (), self._shapes)
            if out is not None:
                _check_out(out, stepping.signature)
            state = self._state_for(stepping)
            y = stepping.signature.step(stepping.x, state)
            self._follow(stepping, state)
        if out is None:
            return y
        for name, array in y.items() if isinstance(y, dict) else [(None, y)]:
            (out if name is None else out[name])[...] = array
        return out

    def _run_in_general(self, chunk: Any) -> Any:
        if self.model._cutter is not None:
            # Its inputs have their own time axes, so a step is a chunk of any length.
            return self.step(chunk)
        with self:
            stepping = self.model._stepping("chunk", chunk, ("time",), self._shapes)
            state = self._state_for(stepping).copy()
            y = self.model._run_steps(stepping.signature, stepping.x, state)
            self._follow(stepping, state)
        return y

    def _step_many(self, streams: Sequence[Stream], X: Any) -> Any:
        return _step_many_in_general(streams, X)


def _advance_by_pieces(
    streams: Sequence[Stream], pieces: Pieces, leading: tuple[int, ...], shapes: Shapes | None
) -> Any:
    """On copies of the states, as a later piece may fail."""
    model, results, states = streams[0].model, [], list[Array]()
    # Every piece takes these weights, even if new ones are loaded meanwhile.
    snapshot = model._snapshot()
    for x in pieces.inputs:
        stepping = model._stepping("x", x, leading, shapes, snapshot)
        states = states or [stream._state_for(stepping).copy() for stream in streams]
        if leading:
            results.append(advance(stepping.signature, stepping.latest, stepping.x, states))
        else:
            results.append(stepping.signature.step(stepping.x, states[0]))
        shapes = stepping.shapes
    y = pieces.joined(results)
    for stream, state in () if pieces.is_empty else zip(streams, states, strict=True):
        stream._follow(stepping, state)
    return y


def _check_out(out: Any, signature: Signature) -> None:
    ports = signature.outputs[: len(signature.outputs) - signature.states]
    if len(ports) == 1:
        _check_array("out", out, ports[0])
        return
    names = [port.name for port in ports]
    if not isinstance(out, Mapping) or out.keys() != set(names):
        raise TypeError(f"out must be a dict of arrays for {names}, got {out!r:.80}")
    for port in ports:
        _check_array(f"out[{port.name!r}]", out[port.name], port)


def _check_array(name: str, out: Any, port: Port) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    if (out.shape, out.dtype, out.flags.writeable) != (port.shape, port.dtype, True):
        came = f"{'' if out.flags.writeable else 'read-only '}{out.dtype} of shape {out.shape}"
        raise ValueError(f"{name} must be writable {port.dtype} of shape {port.shape}, got {came}")


def step_many(streams: Iterable[Stream], X: Any) -> Any:
    """Advance streams of one model by a step each, in one batched call.

    `X` stacks their inputs on a new first axis, as the result does their outputs: (streams,
    features), or (streams,) token ids, gives (streams, outputs). On an error, no stream has moved.

    >>> from lstmfast import GRU
    >>> model = GRU(3, 8)
    >>> step_many([model.stream(), model.stream()], np.ones((2, 3))).shape
    (2, 8)
    """
    if streams := tuple(streams):
        with Claim(streams) as claim:
            y = None
            if shared := claim.shared():
                y = advance(shared[0], streams[0]._latest, X, shared[1])
            return streams[0]._step_many(streams, X) if y is None else y
    for rows in X.values() if isinstance(X, Mapping) else [X]:
        if len(rows):
            raise ValueError(f"X must have a row for each of the 0 streams, got {len(rows)}")
    return np.empty((0, 0), np.float32)


def check_one_model(streams: Sequence[Stream]) -> Runnable:
    for row, stream in enumerate(streams):
        if stream.model is not streams[0].model:
            raise ValueError(f"streams must all be of one model, and streams[{row}] is not")
    return streams[0].model


def _step_many_in_general(streams: Sequence[Stream], X: Any) -> Any:
    model, shapes = check_one_model(streams), None
    for row, stream in enumerate(streams):
        if shapes and stream._shapes not in (None, shapes):
            raise ValueError(
                f"streams must have states of one shape, {shapes}, got {stream._shapes} in "
                f"streams[{row}]"
            )
        shapes = shapes or stream._shapes
    if model._cutter is not None:
        pieces = model._cutter.pieces(model._read_call("X", X, len(streams)), 1)
        return _advance_by_pieces(streams, pieces, (len(streams),), shapes)
    stepping = model._stepping("X", X, (len(streams),), shapes)
    states = [stream._state_for(stepping) for stream in streams]
    y = advance(stepping.signature, stepping.latest, stepping.x, states)
    for stream, state in zip(streams, states, strict=True):
        stream._follow(stepping, state)
    return y
