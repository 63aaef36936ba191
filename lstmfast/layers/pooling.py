"""From a sequence to one row: (batch, time, features) to (batch, features)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _rowwise
from ..checks import Array, Arrays, check_choice
from .base import Layer, Place
from .dropout import IdentityStage
from .stage import Batch, Flow, Stage, StageBackward, StageState

# As in include/pooling.h.
POOL_RUN = 128


class PoolStage(Stage):
    flow = Flow.ALL_STEPS
    pools = True


class MeanStage(PoolStage):
    merges_windows = True

    def pool_windows(self, windows: Iterable[tuple[Array, Batch]]) -> Array:
        # The kernel's order: each run of steps is summed in x's type, and the runs in float64.
        done = 0
        for x, batch in windows:
            if not done:
                run = np.zeros((len(x), x.shape[2]), x.dtype)
                total, counts = np.zeros(run.shape), np.zeros(len(x), np.intp)
            lengths = batch.live_lengths(x)
            for start in range(-(done % POOL_RUN), x.shape[1], POOL_RUN):
                if start >= 0:
                    with np.errstate(all="ignore"):
                        total += run
                    run.fill(0)
                first, stop = max(start, 0), start + POOL_RUN
                own = np.maximum(np.minimum(lengths, stop) - first, 0)
                _rowwise.add_steps(x[:, first:stop], own, run)
            done += x.shape[1]
            counts += lengths
        with np.errstate(all="ignore"):
            mean = (total + run).astype(run.dtype) / np.maximum(counts, 1, dtype=run.dtype)[:, None]
        return np.expand_dims(mean, 1)

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.mask is not None:
            return batch.mask.run(self, x, state, batch, position, keep)
        y = np.empty((len(x), x.shape[2]), x.dtype)
        _rowwise.pool(x, batch.lengths, y, False)
        if not keep:
            return y[:, None], None
        outline, lengths = np.empty((*x.shape[:2], 0)), batch.live_lengths(x)

        def backward(dy: Array, *_: Any) -> tuple[Array, Arrays]:
            dx = batch.empty(outline, dy.shape[2], dy.dtype)
            _rowwise.repeat(
                dy[:, 0] / np.maximum(lengths, 1)[:, None].astype(dy.dtype), lengths, dx
            )
            return dx, {}

        return y[:, None], backward


class PickingStage(PoolStage):
    """Each feature of the output is that of one step."""

    def pick(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        """The output and the steps that it came from, both (batch, features)."""
        raise NotImplementedError

    def merge(self, earlier: Array, later: Array) -> Array:
        """The output of two windows together, from that of each."""
        raise NotImplementedError

    def pool_windows(self, windows: Iterable[tuple[Array, Batch]]) -> Array:
        y = None
        for x, batch in windows:
            picked, has_steps = self.pick_alone(x, batch), batch.live_lengths(x)[:, None] > 0
            y = picked if y is None else np.where(has_steps, self.merge(y, picked), y)
        assert y is not None
        return y[:, None]

    def pick_alone(self, x: Array, batch: Batch) -> Array:
        """The output, where no backward will need its steps."""
        return self.pick(x, batch.live_lengths(x))[0]

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.mask is not None and batch.mask.everywhere:
            return batch.mask.run(self, x, state, batch, position, keep)
        if not keep:
            return self.pick_alone(x, batch)[:, None], None
        outline, lengths = np.empty((*x.shape[:2], 0)), batch.live_lengths(x)
        y, steps = self.pick(x, lengths)

        def backward(dy: Array, *_: Any) -> tuple[Array, Arrays]:
            dx = batch.empty(outline, dy.shape[2], dy.dtype)
            dx.fill(0)
            if dx.size:
                np.put_along_axis(
                    dx, steps[:, None], np.where(lengths[:, None, None], dy, 0), axis=1
                )
            return dx, {}

        return y[:, None], backward


class MaxStage(PickingStage):
    merges_windows = True

    def merge(self, earlier: Array, later: Array) -> Array:
        largest: Array = np.maximum(earlier, later)
        return largest

    def pick(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        y = np.empty((len(x), x.shape[2]), x.dtype)
        _rowwise.pool(x, lengths, y, True, steps := np.zeros(y.shape, np.int64))
        return y, steps

    def pick_alone(self, x: Array, batch: Batch) -> Array:
        _rowwise.pool(x, batch.lengths, y := np.empty((len(x), x.shape[2]), x.dtype), True)
        return y


class LastStage(PickingStage):
    def __init__(self, direction: str) -> None:
        self.direction, self.merges_windows = direction, direction == "forward"

    def merge(self, earlier: Array, later: Array) -> Array:
        return later

    def for_streams(self) -> Stage:
        # Each step in turn is the last one.
        return IdentityStage() if self.direction == "forward" else super().for_streams()

    def pick(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        width = x.shape[2]
        if self.direction == "both" and width % 2:
            raise ValueError(f"x must have an even width to hold both directions, got {width}")
        forward = {"forward": width, "reverse": 0, "both": width // 2}[self.direction]
        y, steps = np.zeros((len(x), width), x.dtype), np.zeros((len(x), width), np.intp)
        if len(live := np.flatnonzero(lengths)):
            y[live, :forward] = x[live, lengths[live] - 1, :forward]
            y[live, forward:] = x[live, 0, forward:]
            steps[live, :forward] = lengths[live, None] - 1
        return y, steps


class Pool(Layer):
    """An empty sequence gives zeros. In a Sequential, `batch_first` follows the other layers."""

    uses_time = pools = True

    def __init__(self, *, batch_first: bool | None = None) -> None:
        super().__init__(batch_first=check_choice("batch_first", batch_first, (None, True, False)))
        self.batch_first = self._config["batch_first"] is not False


class MeanPool(Pool):
    """The mean over each sequence's own steps.

    >>> MeanPool()([[[1.0], [3.0], [9.0]]], lengths=[2])[0]
    array([[2.]])
    """

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [MeanStage()]


class MaxPool(Pool):
    """Each feature's maximum over each sequence's own steps.

    >>> MaxPool()([[[1.0], [3.0], [9.0]]], lengths=[2])[0]
    array([[3.]])
    """

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [MaxStage()]


class LastPool(Pool):
    """The step at which the features' `direction` ends: "forward", "reverse", or "both" for the
    two halves of a bidirectional output. In a Sequential it follows the recurrent layer before it.

    >>> LastPool("both")([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]], lengths=[2])[0]
    array([[3., 2.]])
    """

    def __init__(self, direction: str | None = None, *, batch_first: bool | None = None) -> None:
        super().__init__(batch_first=batch_first)
        self.direction = check_choice("direction", direction, (None, "forward", "reverse", "both"))
        self._config["direction"] = self.direction

    def _placed(self, place: Place) -> Layer:
        if self.direction is not None:
            return self
        if place.direction == "mixed":
            raise ValueError(
                "gets features that mix both directions: pool before the Dense layer, or give it "
                "a direction"
            )
        return LastPool(place.direction, batch_first=self._config["batch_first"])

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        return [LastStage(self.direction or "forward")]
