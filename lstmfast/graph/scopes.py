"""What layers share while they add their nodes to a model's graph."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from . import steps
from .lowering.schedule import Target
from .norms import Statistics
from .primitives import BOOL
from .states import StateLayout
from .values import Rows, Shape, Value, placeholder
from .weights import Owner, Row, Table

# The shape, dtype and free axes of the inputs besides the data. Flags have one for each direction.
INPUTS = {
    "resets": ((2,), BOOL, Rows.STEP),
    "cuts": ((2,), BOOL, Rows.STEP),
    "visible": ((), BOOL, Rows.STEP),
    "tokens": ((), steps.TOKENS, Rows.TARGET),
}


class Mode(NamedTuple):
    """All that a model's graph depends on. The counts of sequences and steps are not among it."""

    dtype: np.dtype[Any]
    isa: str
    # That of one step of "x", and the names of all the inputs.
    shape: Shape
    inputs: tuple[str, ...] = ("x",)
    trains: bool = False
    checkpoints: bool = False
    streams: bool = False
    # The time axes along which an embedding is folded into its cell.
    folded: tuple[Rows, ...] = ()


@dataclasses.dataclass
class Mask:
    """The steps that a `Masking` layer found live, and its settings."""

    live: Value
    repeats: bool
    first_only: bool
    everywhere: bool
    # The position of the first layer that asked for it.
    first_user: int | None = None


class Scope:
    """`places` has the owner and the position for each prefix of a layer in the model.

    Positions count the layers, and within a stack each level and dropout. Each has its own seed.
    """

    def __init__(
        self,
        mode: Mode,
        data: Mapping[str, Value],
        layout: StateLayout,
        places: Mapping[str, tuple[Owner, int]],
    ) -> None:
        self.mode, self.target = mode, Target(mode.dtype, mode.isa, "packed")
        self._places, self.owner, self.position = places, Owner(0, ""), 0
        others = {name: placeholder(name, *INPUTS[name]) for name in mode.inputs if name in INPUTS}
        self.data, self.inputs = data, {**data, **others}
        self.initial = [placeholder("state", shape, mode.dtype) for shape in layout.shapes]
        # Each cell in turn takes the levels of its arrays from here, and adds them to `final`.
        self.states = deque(self.initial[levels] for levels in layout.arrays)
        self.final: list[Value] = []
        self.mask: Mask | None = None
        # The tables of the embeddings that the present layer's input comes from.
        self.tables: tuple[Table, ...] = ()
        # For each input of token ids, how many there are.
        self.tokens: dict[Value, int] = {}
        # The token ids of each look-up that could be folded, and the steps that make that pay.
        self.foldable: dict[Value, Value] = {}
        self.steps_to_fold: dict[Rows, int] = {}
        # Inputs that come from another and the seed, before the plan runs.
        self.drawn: dict[Value, tuple[Value, Callable[[Array, int], Array]]] = {}
        self.is_random = False
        # Each batch norm that trains, and the tape that has its batch's statistics.
        self.statistics: list[tuple[Statistics, Value]] = []
        # Lists of values that a model's other methods ask for.
        self.named: dict[str, list[Value]] = {}
        # What each layer gave, by its prefix.
        self.outputs: dict[str, Value] = {}
        self._unpadded: dict[Value, Value] = {}

    def enter(self, prefix: str) -> None:
        self.owner, self.position = self._places[prefix]

    @property
    def flags(self) -> Value | None:
        return self.inputs.get("resets") or self.inputs.get("cuts")

    @property
    def table(self) -> Table | None:
        return self.tables[-1] if self.tables else None

    def expect_tokens(self, x: Value, count: int) -> None:
        x = self.drawn[x][0] if x in self.drawn else x
        self.tokens[x] = min(count, self.tokens.get(x, count))

    def unpadded(self, x: Value) -> Value:
        """As `steps.unpadded`, with one copy for all that read it."""
        return self._unpadded.setdefault(x, steps.unpadded(x))

    def parameter(self, name: str, shape: Shape) -> Value:
        """One of the present layer's parameters, for any map or move to read."""
        return steps.parameter(Row(self.owner, name, shape), self.mode.dtype)

    def salt(self) -> int:
        """What is added to the call's seed at this position."""
        self.is_random = True
        return self.position * 0x9E3779B97F4A7C15 % 2**64

    def dropped(self, x: Value, rate: float, variational: bool) -> Value:
        return steps.drop(x, rate, variational, self.salt()) if rate and self.mode.trains else x

    def live(self, always: bool = True) -> Value | None:
        """The mask for the layer at this position. Without `always`, only one for everywhere."""
        mask = self.mask
        if mask is None or not (always or mask.everywhere):
            return None
        if mask.first_user is None:
            mask.first_user = self.position
        return None if mask.first_only and mask.first_user != self.position else mask.live
