"""Steps that the input itself marks as absent, anywhere in a sequence, as Keras has them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array, Arrays, check_choice, check_flag, check_number, live_steps
from .base import Layer, Place
from .stage import Batch, Flow, Stage, StageBackward, StageState


@dataclasses.dataclass(frozen=True)
class Mask:
    """Runs a stage on the live steps alone, moved to the front of each sequence."""

    live: Array
    repeats: bool
    everywhere: bool
    # Where only the first stage to ask may have the mask: its position, shared by all windows.
    owner: list[int] | None

    def window(self, start: int, stop: int) -> Mask:
        return dataclasses.replace(self, live=self.live[:, start:stop])

    def flipped(self, flip: Callable[[Array], Array]) -> Mask:
        """The mask of the steps after `flip` has reordered them."""
        if not self.everywhere:
            return self
        return dataclasses.replace(self, live=flip(self.live[..., None])[..., 0])

    def run(
        self, stage: Stage, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if self.owner == []:
            self.owner.append(position)
        if self.live.all() or (self.owner and self.owner[0] != position):
            return stage.run(x, state, dataclasses.replace(batch, mask=None), position, keep)
        live, counts = self.live, self.live.sum(1)
        front = live_steps(counts, live.shape[1])
        only_trails = np.array_equal(live, front)

        def moved(array: Array, source: Array, target: Array) -> Array:
            if only_trails:
                return array
            out = batch.empty(array, array.shape[2], array.dtype)
            out.fill(0)
            out[target] = array[source]
            return out

        initial = state[0].copy() if state else None
        compact = dataclasses.replace(batch, lengths=counts, mask=None)
        y, inner = stage.run(moved(x, live, front), state, compact, position, keep)
        fills = []
        if not stage.pools:
            y = moved(y, front, live)
            if self.repeats and initial is not None:
                fills = self._fills(stage.flow, batch.live(live))
                for (rows, steps, sources), part, h in zip(
                    fills, np.split(y, len(fills), 2), initial, strict=True
                ):
                    part[rows, steps] = np.where(sources[:, None] < 0, h[rows], part[rows, sources])
        if inner is None:
            return y, None

        def backward(
            dy: Array, dstate: StageState, input_grad: bool, weight_grad: bool
        ) -> tuple[Array | None, Arrays]:
            if fills:
                # The extra step, at index -1, gathers what belongs to the initial state.
                gathered = np.pad(dy, ((0, 0), (0, 1), (0, 0)))
                parts = np.split(gathered, len(fills), 2)
                for (rows, steps, sources), part in zip(fills, parts, strict=True):
                    np.add.at(part, (rows, sources), part[rows, steps])
                dy = gathered[:, :-1]
            dx, grads = inner(
                dy if stage.pools else moved(dy, live, front), dstate, input_grad, weight_grad
            )
            if fills:
                dstate[0][...] += np.stack([part[:, -1] for part in parts])
            return None if dx is None else moved(dx, front, live), grads

        return y, backward

    def _fills(self, flow: Flow, unpadded: Array) -> list[tuple[Array, Array, Array]]:
        """For each direction: the masked rows and steps, and the live step before each, or -1."""
        rows, steps = np.nonzero(unpadded & ~self.live)
        time = np.arange(end := self.live.shape[1])
        earlier = np.maximum.accumulate(np.where(self.live, time, -1), 1)
        later = np.minimum.accumulate(np.where(self.live, time, end)[:, ::-1], 1)[:, ::-1]
        later[later == end] = -1
        ways = {Flow.FORWARD: [earlier], Flow.REVERSE: [later], Flow.BOTH: [earlier, later]}[flow]
        return [(rows, steps, sources[rows, steps]) for sources in ways]


class MaskingStage(Stage):
    sets_mask = True

    def __init__(self, value: float, repeats: bool, first_only: bool, everywhere: bool) -> None:
        self.value, self.repeats = value, repeats
        self.first_only, self.everywhere = first_only, everywhere

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        if batch.boundaries is not None:
            raise ValueError("resets and truncate must be None in a model with Masking")
        tokens = x.ndim == 2
        live = batch.live(x) & (x != self.value if tokens else (x != self.value).any(2))
        batch.mask = Mask(live, self.repeats, self.everywhere, [] if self.first_only else None)
        if tokens:
            return x, lambda *_: (None, {})
        return batch.select(x, live), lambda dy, *_: (batch.select(dy, live), {})


class Masking(Layer):
    """Makes the recurrent layers and pools after it skip the steps that equal `value`.

    A masked step is one whose features all equal `value`; they become zero. With `tokens`, the
    layer stands before an `Embedding` and looks at the ids. Prefer `lengths` for trailing padding.

    fill: what a recurrent layer gives at a masked step: its "previous" output (the initial h before
        the first), or "zeros". A stream gives that there even if a `LastPool` follows.
    first_only: the mask ends after the first level of recurrence, as in Keras 3.16.0.
    everywhere: False has only recurrent layers and means skip steps, and leaves the mask as it is
        at a `Flip`, as Keras does.

    >>> from lstmfast import GRU, Sequential
    >>> y, _ = Sequential(Masking(0.0), GRU(1, 4))([[1.0], [0.0], [2.0]])
    >>> bool((y[1] == y[0]).all())
    True
    """

    def __init__(
        self,
        value: float = 0.0,
        *,
        tokens: bool = False,
        fill: str = "previous",
        first_only: bool = False,
        everywhere: bool = True,
    ) -> None:
        self.takes_tokens = self.gives_tokens = check_flag("tokens", tokens)
        super().__init__(
            value=check_number("value", value),
            tokens=self.takes_tokens,
            fill=check_choice("fill", fill, ("previous", "zeros")),
            first_only=check_flag("first_only", first_only),
            everywhere=check_flag("everywhere", everywhere),
        )

    def _placed(self, place: Place) -> Layer:
        if place.follows_time:
            raise ValueError("must come before every layer that looks along time")
        return self

    def _build_stages(self, arrays: Arrays) -> list[Stage]:
        config: dict[str, Any] = self._config
        repeats = config["fill"] == "previous"
        return [MaskingStage(config["value"], repeats, config["first_only"], config["everywhere"])]
