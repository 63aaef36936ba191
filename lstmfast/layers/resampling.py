"""Layers without weights that pool, repeat, pad or cut steps, and their base class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._program import MAX_WIDTH
from ..checks import check_choice, check_count
from ..graph import steps
from ..graph.resampling import Taps, slide
from ..graph.scopes import Scope
from ..graph.values import Rows, Shape, Value
from ..graph.weights import Packing
from .base import Layer

# "valid", "same", "causal", the steps on each side, or those before and those after.
Padding: TypeAlias = str | int | Sequence[int]


def read_padding(padding: Padding, taps: Taps) -> tuple[Padding, Taps]:
    """The argument in plain Python values, and the taps with that padding."""
    if taps.span > MAX_WIDTH:
        raise ValueError(f"a window must span at most {MAX_WIDTH} steps, got {taps.span}")
    if isinstance(padding, str):
        name = check_choice("padding", padding, ("valid", "same", "causal"))
        before = taps.span - 1 if name == "causal" else 0
        return name, taps._replace(before=before, is_centred=name == "same")
    sides: Any = padding if np.iterable(padding) else (padding, padding)
    if len(sides) != 2:
        raise ValueError(f"padding must be a name, a number or a pair, got {padding!r:.60}")
    before, after = (check_count("padding", side, 0, MAX_WIDTH) for side in sides)
    return (before, after), taps._replace(before=before, after=after)


class AlongTime(Layer):
    """Makes each step of its output from a window of its input's steps."""

    uses_time = True
    _taps: Taps

    def _take_layout(self, batch_first: bool | None) -> None:
        """With None, it follows the other layers of a Sequential."""
        self._config["batch_first"] = check_choice("batch_first", batch_first, (None, True, False))
        self.batch_first = self._config["batch_first"] is not False

    def _build(self, x: Value, scope: Scope) -> Value:
        return self._slide(x, scope, x.shape)

    def _slide(
        self,
        x: Value,
        scope: Scope,
        shape: Shape,
        kind: str = "windows",
        weights: Packing | None = None,
        then: Callable[[Value], Value] = lambda y: y,
        taps: Taps | None = None,
        parts: int = 1,
    ) -> Value:
        """The windows, with `then` applied to them while any masked steps are still left out.

        Each step of x counts as so many `parts`.
        """
        name, taps = type(self).__name__, taps or self._taps
        if x.rows < Rows.STEP:
            raise ValueError(f"{name} needs a time axis, and gets a value without one")
        rows, mask = taps.rows_after(x.rows.repeated(parts)), scope.live(always=False)
        if mask is None:
            scope.mask = None
        elif rows != x.rows:
            raise ValueError(f"{name} changes the count of steps, so it takes lengths, not Masking")
        history = None if isinstance(self._declare_state(), str) else scope.states.popleft()[0]
        flags = scope.flags if history or "resets" in scope.inputs else None
        if flags and not flags.rows == rows == x.rows:
            raise ValueError(steps.NO_FLAGS)
        directions = (False,) if history else ()
        node = slide(
            steps.compact(x, mask, directions), taps, rows, shape, kind,
            weights=weights, mask=mask, flags=flags, history=history,
        )  # fmt: skip
        scope.final += filter(None, node.results[1:])
        y = then(node.output)
        return steps.spread(y, mask, directions, []) if mask else y


class WindowPool(AlongTime):
    """A pool over windows of `size` steps. They start `stride` apart, by default side by side.

    padding: as in `Conv1D`. It is left out of a window, and never counts as zeros.
    """

    _kind: str

    def __init__(
        self,
        size: int = 2,
        *,
        stride: int | None = None,
        padding: Padding = "valid",
        batch_first: bool | None = None,
    ) -> None:
        size = check_count("size", size, maximum=MAX_WIDTH)
        stride = size if stride is None else check_count("stride", stride, maximum=MAX_WIDTH)
        padding, self._taps = read_padding(padding, Taps(size, stride))
        if max(self._taps.before, self._taps.after) >= size:
            raise ValueError(f"padding must be less than the size, {size}, got {padding}")
        super().__init__(size=size, stride=stride, padding=padding)
        self._take_layout(batch_first)

    def _build(self, x: Value, scope: Scope) -> Value:
        return self._slide(x, scope, x.shape, self._kind)


class MaxPool1D(WindowPool):
    """Each feature's maximum over windows of steps; see `WindowPool` for the options.

    >>> MaxPool1D(2)([[1.0], [3.0], [2.0], [0.0], [9.0]])[0].ravel()
    array([3., 2.])
    """

    _kind = "max"


class AveragePool1D(WindowPool):
    """Each feature's mean over windows of steps; see `WindowPool` for the options.

    >>> AveragePool1D(2, padding="same")([[1.0], [3.0], [2.0], [0.0], [9.0]])[0].ravel()
    array([2., 1., 9.])
    """

    _kind = "mean"


class Upsample1D(AlongTime):
    """Gives each step `size` times in a row.

    >>> Upsample1D(2)([[1.0], [3.0]])[0].ravel()
    array([1., 1., 3., 3.])
    """

    def __init__(self, size: int = 2, *, batch_first: bool | None = None) -> None:
        self._taps = Taps(repeats=check_count("size", size, maximum=MAX_WIDTH))
        super().__init__(size=self._taps.repeats)
        self._take_layout(batch_first)


class EndChange(AlongTime):
    # 1 adds steps, and -1 takes them away.
    _sign: int

    def __init__(self, before: int, after: int = 0, *, batch_first: bool | None = None) -> None:
        before = check_count("before", before, 0, MAX_WIDTH)
        after = check_count("after", after, 0, MAX_WIDTH)
        self._taps = Taps(before=self._sign * before, after=self._sign * after)
        super().__init__(before=before, after=after)
        self._take_layout(batch_first)


class Pad1D(EndChange):
    """Adds steps of zeros before and after each sequence's own steps.

    >>> Pad1D(2, 1)([[1.0], [3.0]])[0].ravel()
    array([0., 0., 1., 3., 0.])
    """

    _sign = 1


class Crop1D(EndChange):
    """Cuts steps off the start and the end of each sequence's own steps.

    >>> Crop1D(2, 1)([[1.0], [2.0], [3.0], [4.0]])[0].ravel()
    array([3.])
    """

    _sign = -1
