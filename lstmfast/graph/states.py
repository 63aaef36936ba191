"""A model's state: declared once, seen by callers as nested arrays, and by plans as flat levels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._calls import zero_state
from ..checks import Array, as_floats, check_shape
from .values import Shape

# None; h; a tuple such as (h, c); or a list of those, one for each layer of a Sequential.
State: TypeAlias = Any


class StateArray(NamedTuple):
    """To callers, (levels, batch, *shape), where levels count layers × directions."""

    levels: int
    shape: Shape
    name: str = "h"


# A layer without a state declares its name, for errors.
Declaration: TypeAlias = "str | StateArray | tuple[StateArray, ...] | list[Declaration]"


class StateLayout:
    """`shapes` has all the arrays' levels in order, and a flat state has them in that order.

    `form` is the declaration with a slice of `shapes` in the place of each array.
    """

    def __init__(self, declared: Declaration, dtype: np.dtype[Any] | None) -> None:
        self.dtype = dtype
        self.shapes: list[Shape] = []
        self.arrays: list[slice] = []
        # The name of each array, by its first level.
        self._names: dict[int, str] = {}
        self.form = self._numbered(declared)
        self.size = sum(map(math.prod, self.shapes))

    def _numbered(self, declared: Any) -> Any:
        if isinstance(declared, StateArray):
            self._names[len(self.shapes)] = declared.name
            self.arrays.append(slice(len(self.shapes), len(self.shapes) + declared.levels))
            self.shapes += [declared.shape] * declared.levels
            return self.arrays[-1]
        if isinstance(declared, str):
            return declared
        return type(declared)(map(self._numbered, declared))

    def read(self, name: str, state: State, size: int, single: bool) -> tuple[State, list[Array]]:
        """A checked copy of a state, or zeros: as callers see it, and as (batch, ...) levels."""
        levels: list[Array] = []
        public = zero_state(self.form, self.shapes, self.dtype, size, single, levels)
        if state is not None:
            self._fill(self.form, public, name, state)
        return public, levels

    def _fill(self, form: Any, public: State, name: str, state: State) -> None:
        if type(form) is str:
            raise ValueError(f"{name} must be None, as {form} has no state")
        if type(form) is slice:
            name = f"{name} {self._names[form.start]}"
            public[...] = check_shape(name, as_floats(name, state, self.dtype), public.shape)
            return
        if not isinstance(state, tuple | list) or len(state) != len(form):
            raise ValueError(self._mismatch(name, form, state))
        for index, part in enumerate(state):
            if part is not None:
                label = name if type(form) is tuple else f"{name}[{index}]"
                self._fill(form[index], public[index], label, part)

    def flat(self, state: State) -> Array:
        """From the state of one sequence, or of a batch of one."""
        if state is None or not self.shapes:
            self.read("state", state, 0, False)
            return np.zeros(self.size, self.dtype)
        try:
            levels = self.read("state", state, 1, True)[1]
        except ValueError as error:
            try:
                levels = self.read("state", state, 1, False)[1]
            except ValueError:
                raise error from None
        return np.concatenate(levels, axis=None)

    def public(self, flat: Array) -> State:
        """A copy, as the state of one sequence."""
        (state, levels), end = self.read("state", None, 1, True), 0
        for level in levels:
            level[...] = flat[end : (end := end + level.size)].reshape(level.shape)
        return state

    def _mismatch(self, name: str, form: Any, state: State) -> str:
        kind = type(state).__name__
        if type(form) is tuple:
            came = f"{kind} of {len(state)}" if hasattr(state, "__len__") else kind
            names = ", ".join([self._names[array.start] for array in form])
            return f"{name} must be a {'pair' if len(form) == 2 else 'tuple'} ({names}), got {came}"
        came = f"{len(state)} entries" if isinstance(state, list | tuple) else kind
        return f"{name} must list the states of all {len(form)} layers, got {came}"
