"""What a layer is while it runs: stages, each bound to one unchanging set of weights.

Between stages every array is seen as (batch, time, features), whatever its order in memory, and
one step stands for the whole sequence after pooling.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._engine import Pass
from .._program import Program
from .._weights import PackedWeights
from ..checks import Array, Arrays, live_steps

if TYPE_CHECKING:
    from .masking import Mask

# A stage's (directions, batch, units) arrays, which it updates in place.
StageState: TypeAlias = tuple[Array, ...]
# (dy, dstate, whether dx is wanted, whether weight gradients are) -> dx, weight gradients
StageBackward: TypeAlias = Callable[[Array, StageState, bool, bool], tuple[Array | None, Arrays]]
# A program, the weights and `reverse` of each direction, and whether the output is the final h.
Recipe: TypeAlias = tuple[Program, tuple[PackedWeights, ...], tuple[bool, ...], bool]


class Flow(enum.Enum):
    """Which steps a stage's output at one step depends on."""

    SAME_STEP = enum.auto()
    FORWARD = enum.auto()
    REVERSE = enum.auto()
    BOTH = enum.auto()
    ALL_STEPS = enum.auto()


@dataclasses.dataclass(slots=True)
class Batch:
    """What stages know of a call besides their input."""

    lengths: Array | None = None
    time_major: bool = False
    # (2, batch, time, 1): the flags of include/cells/masks.h for each direction.
    boundaries: Array | None = None
    # The seed of dropout; None in inference.
    key: int | None = None
    first_step: int = 0
    # Recurrent stages that keep their steps append their gates here.
    traces: list[Arrays] | None = None
    # Set by a Masking stage, for the stages after it.
    mask: Mask | None = None

    def empty(self, like: Array, width: int, dtype: np.dtype[Any]) -> Array:
        """An array for a stage's output, in the caller's order of memory."""
        if self.time_major:
            return np.empty((like.shape[1], like.shape[0], width), dtype).swapaxes(0, 1)
        return np.empty((like.shape[0], like.shape[1], width), dtype)

    def live_lengths(self, like: Array) -> Array:
        return np.full(len(like), like.shape[1]) if self.lengths is None else self.lengths

    def live(self, like: Array) -> Array:
        """(batch, time): the steps that are not padding."""
        if self.lengths is None:
            return np.ones(like.shape[:2], bool)
        return live_steps(self.lengths, like.shape[1])

    def select(self, array: Array, steps: Array) -> Array:
        """A copy with zeros in all but these steps."""
        out = self.empty(array, array.shape[2], array.dtype)
        out.fill(0)
        np.copyto(out, array, where=steps[..., None])
        return out

    def unpadded(self, array: Array) -> Array:
        return array if self.lengths is None else self.select(array, self.live(array))

    def window(self, start: int, stop: int) -> Batch:
        return dataclasses.replace(
            self,
            lengths=None if self.lengths is None else self.lengths.clip(start, stop) - start,
            boundaries=None if self.boundaries is None else self.boundaries[:, :, start:stop],
            first_step=self.first_step + start,
            mask=self.mask and self.mask.window(start, stop),
        )

    def pooled(self) -> Batch:
        return Batch(key=self.key)

    def key_for(self, position: int) -> int:
        """A seed of its own for the stage at this position in the model."""
        assert self.key is not None
        return (self.key + position * 0x9E3779B97F4A7C15) % 2**64


@dataclasses.dataclass(slots=True)
class StepPlan:
    """A stream's step so far: passes that lead from the (streams, 1, features) `x` to `y`."""

    x: Array
    y: Array
    passes: list[Pass] = dataclasses.field(default_factory=list)
    # The embedding whose rows are copied to `x`.
    table: Array | None = None


class Stage:
    flow = Flow.SAME_STEP
    # Whether the output has one step for the whole sequence.
    pools = False
    # Whether it pools, and has `pool_windows`.
    merges_windows = False
    is_random = False
    # Whether `run` sets `batch.mask`, which must then be the whole call's batch and not a window's.
    sets_mask = False
    # The output's width, or 0 for that of the input.
    width = 0
    # The rows that the engine makes of one step.
    pixels = 1
    parameter_names: tuple[str, ...] = ()

    def run(
        self, x: Array, state: StageState, batch: Batch, position: int, keep: bool
    ) -> tuple[Array, StageBackward | None]:
        """The output and, with `keep`, its backward, which relies on neither `x` nor the output."""
        raise NotImplementedError

    def fuse(self, following: Stage, rows: int) -> tuple[Stage, Stage]:
        """A first stage and the next, or two that do their work faster on this many rows."""
        return self, following

    def pool_windows(self, windows: Iterable[tuple[Array, Batch]]) -> Array:
        """Exactly what `run` gives for a whole input, from its windows in order."""
        raise NotImplementedError

    def directions(self) -> list[Stage]:
        """A stage for each direction, where the flow is both ways."""
        raise NotImplementedError

    def for_streams(self) -> Stage:
        """The stage that a stream runs in place of this one."""
        if self.flow in (Flow.REVERSE, Flow.BOTH):
            kind = "bidirectional" if self.flow == Flow.BOTH else "reverse"
            raise ValueError(f"a {kind} model cannot stream: its outputs depend on future steps")
        if self.flow == Flow.ALL_STEPS:
            raise ValueError("this model cannot stream: it pools or reorders a whole sequence")
        return self

    def as_pass(self, x: Array) -> Recipe | None:
        """The pass that is all of `run` in inference without lengths, if there is one."""
        return None

    def plan_step(self, plan: StepPlan, state: StageState) -> bool:
        """Add this stage to a stream's compiled step, or return False if it has no such form."""
        x = plan.y
        if (recipe := self.as_pass(x)) is None:
            return False
        plan.y = np.zeros((len(x), 1, self.width or x.shape[2]), x.dtype)
        plan.passes.append(Pass(*recipe[:3], x, plan.y, state))
        return True
