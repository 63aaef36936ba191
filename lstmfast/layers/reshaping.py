"""Layers that give a sample another shape, and so may make or remove its time axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._program import MAX_WIDTH
from ..cells.frames import check_frame, check_sizes
from ..checks import check_count
from ..graph import resampling, steps
from ..graph.moves import reshape
from ..graph.scopes import Scope
from ..graph.values import Rows, Value
from ..symbols.recipes import sequence_behind
from ..symbols.symbol import check_symbol, repeat
from .base import Layer, State
from .resampling import AlongTime


class Repeat(AlongTime):
    """From a vector to a sequence that has it at every step: (batch, n) to (batch, steps, n).

    Without `steps`, each sequence is as long as the model's input, which suits an autoencoder. In
    a `Graph`, a second argument may name another sequence to be as long as.

    >>> from lstmfast import MeanPool, Sequential
    >>> Sequential(MeanPool(), Repeat())([[[1.0], [3.0], [9.0]]], lengths=[2])[0].ravel()
    array([2., 2., 0.])
    """

    _starts_time = True

    def __init__(self, steps: int | None = None, *, batch_first: bool | None = None) -> None:
        self.steps = None if steps is None else check_count("steps", steps, maximum=MAX_WIDTH)
        super().__init__(steps=self.steps)
        self._take_layout(batch_first)

    def _direction_after(self, direction: str | None) -> None:
        return None

    def _on_symbols(self, x: Any, state: State, name: str | None) -> tuple[Any, State]:
        """A call's second argument is the sequence to be as long as."""
        if self.steps is None:
            like = sequence_behind(x) if state is None else check_symbol("like", state)
            return repeat(x, like), None
        if state is not None:
            raise ValueError("Repeat takes either steps, or a sequence to be as long as")
        return super()._on_symbols(x, None, name)

    def _build(self, x: Value, scope: Scope) -> Value:
        if scope.mode.streams:
            raise ValueError("this model cannot stream: Repeat needs the whole sequence first")
        if x.rows >= Rows.STEP:
            raise ValueError(
                "Repeat takes a vector, but gets a sequence: put a pool or a layer with "
                "return_sequences=False before it, or give it an Input without time in a Graph"
            )
        rows = Rows.fixed(self.steps) if self.steps else Rows.STEP
        if scope.mask and not (scope.mask.everywhere and scope.mask.live.rows == rows):
            scope.mask = None
        return resampling.repeat(x, rows)


class Reshape(AlongTime):
    """The numbers of each sample, in order, in another `shape`: (steps, ...), or (n,) for a vector.

    With a count of steps, or for a vector, a sample must have just that many numbers, except that
    one that `lengths` makes shorter is filled up with zeros. With -1 for the steps, their count
    follows each sequence's own, and the numbers that do not fill a last step are dropped.

    input_size: the features of an input step. A model that starts with this layer needs it to
        stream, to export and for `output_lengths`.

    >>> Reshape((-1, 2))([[1.0], [2.0], [3.0], [4.0]])[0]
    array([[1., 2.],
           [3., 4.]])
    """

    _starts_time = True

    def __init__(
        self,
        shape: Sequence[int],
        *,
        input_size: int | None = None,
        batch_first: bool | None = None,
    ) -> None:
        if input_size is not None:
            self.input_size = check_count("input_size", input_size, maximum=MAX_WIDTH)
        if not np.iterable(shape) or not 1 <= len(shape := tuple(shape)) <= 8:
            raise ValueError(f"shape must be (steps, ...) or (n,), got {shape!r:.60}")
        self.pools = len(shape) == 1
        counts = [] if self.pools else [check_count("shape's steps", shape[0], -1, MAX_WIDTH)]
        self._step = tuple([check_count("shape's size", n) for n in shape[len(counts) :]])
        self.output_size = math.prod(self._step)
        if counts == [0] or self.output_size > MAX_WIDTH:
            raise ValueError(f"shape must have steps of 1 to {MAX_WIDTH} numbers, got {shape}")
        self.output_shape = self._step if len(self._step) > 1 else None
        self._steps = counts[0] if counts else 1
        super().__init__(shape=(*counts, *self._step), input_size=self.input_size)
        self._take_layout(batch_first)

    def _direction_after(self, direction: str | None) -> str | None:
        return "mixed" if direction == "both" else direction

    def _build(self, x: Value, scope: Scope) -> Value:
        size, count = math.prod(self._step), self._steps
        if count < 0 and x.rows >= Rows.STEP:
            if size == x.size:
                return steps.computed(reshape(x, self._step))
            taps = resampling.regrouping(x, self._step)
            return self._slide(x, scope, self._step, taps=taps, parts=x.size * taps.size // size)
        count = count if count > 0 else max(x.size // size, 1)
        if count * size % x.size or (x.rows < Rows.STEP and count * size != x.size):
            came = f"steps of {x.size}" if x.rows >= Rows.STEP else f"a vector of {x.size}"
            raise ValueError(f"cannot reshape {came} numbers to {self._config['shape']}")
        scope.mask = None
        return resampling.regroup(x, Rows.SEQUENCE if self.pools else Rows.fixed(count), self._step)


class Flatten(Layer):
    """From frames to vectors, or from whole sequences to vectors, as `input_shape` says.

    (height, width, channels) flattens each step. (steps, features) flattens each sequence, as
    `Reshape` does.

    >>> Flatten((12, 16, 8))(np.zeros((4, 10, 12, 16, 8)))[0].shape
    (4, 10, 1536)
    >>> Flatten((10, 8))(np.zeros((4, 10, 8)))[0].shape
    (4, 80)
    """

    def __init__(self, input_shape: Sequence[int]) -> None:
        self.uses_time = self.pools = np.iterable(input_shape) and len(input_shape) == 2
        if self.pools:
            sizes = check_sizes("input_shape", input_shape, ("steps", "features"))
            self.input_size = sizes[1]
        else:
            self.input_shape = sizes = check_frame(input_shape)
            self.input_size = math.prod(sizes)
        self.output_size = math.prod(sizes)
        super().__init__(input_shape=sizes)

    def _build(self, x: Value, scope: Scope) -> Value:
        if self.pools:
            return Reshape([math.prod(self._config["input_shape"])])._build(x, scope)
        return steps.computed(reshape(x, (x.size,)))
