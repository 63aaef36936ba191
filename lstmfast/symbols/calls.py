"""Calling a layer on symbols."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..checks import FLOAT32
from ..graph.models import Runnable
from ..graph.scopes import Mode
from ..graph.states import State
from ..graph.values import Rows
from .nodes import LAYER, Carried, add_layer
from .symbol import Symbol, check_name, check_symbol, new_call, timing_of


class Place(NamedTuple):
    """What a layer comes after."""

    follows_time: bool
    gets_frames: bool
    # Which way its features ran: "forward", "reverse", "both" as two halves, "mixed", or None.
    direction: str | None


class Composable(Runnable):
    """The part of a layer that lets it stand in a larger model."""

    # Whether a feature of the output draws on several of the input.
    mixes_features = False
    # Whether it can make a sequence of a vector.
    _starts_time = False
    # Whether `input_size` is that of a step's last axis, which others may stand before.
    _takes_last_axis = False

    def _placed(self, place: Place) -> Composable:
        """The layer to run at this place. A ValueError continues the sentence "layer 1 ..."."""
        return self

    def _direction_after(self, direction: str | None) -> str | None:
        """`Place.direction` for the next layer."""
        return "mixed" if self.mixes_features and direction == "both" else direction

    def _on_symbols(self, x: Any, state: State, name: str | None) -> tuple[Any, State]:
        """The output and the final state. A model of several layers calls each in turn."""
        form = self._layout.form
        y, *final = call_layer(self, check_symbol("x", x), [*levels_of(form, state)], name)
        return y, nested(form, final)


def call_layer(
    layer: Composable, x: Symbol, levels: Sequence[Symbol | None], name: str | None
) -> list[Symbol]:
    """The output, and each level of the final state. `levels` are those of the initial one."""
    try:
        _check_input(layer, x)
        layer = layer._placed(Place(False, len(x._step) > 1, x._timing.direction))
        _check_levels(layer, levels)
    except ValueError as error:
        raise ValueError(f"{type(layer).__name__} {error}") from None
    mode = Mode(layer.dtype or FLOAT32, layer._isa, x._step)
    example = x._example(mode.dtype)
    scope = layer._new_scope(mode, {"x": example.value})
    y, *final = add_layer(scope, layer, "", [example])
    if y.value.rows.root >= Rows.STEP and not x._timing.clocks:
        raise ValueError(f"{type(layer).__name__} must say how many steps it makes")
    operands = [x, *levels] if any(level is not None for level in levels) else [x]
    call = new_call(LAYER, operands, {"name": check_name(name)}, layer)
    direction = layer._direction_after(x._timing.direction)

    def symbol(result: int, own: Carried) -> Symbol:
        timing = timing_of(own.value, [x])._replace(direction=direction)
        return Symbol(call, result, own, timing, x._has_batch)

    return [symbol(result, own) for result, own in enumerate([y, *final])]


def _check_input(layer: Composable, x: Symbol) -> None:
    if not layer.batch_first:
        raise ValueError("must have batch_first=True, as symbols have the batch first")
    if layer.takes_tokens != x._is_tokens:
        if x._is_tokens:
            raise ValueError("gets token ids, which only an Embedding takes")
        raise ValueError(f'takes token ids, from an Input with dtype="int64", but gets {x}')
    if layer.uses_time and not (x._has_time or layer._starts_time):
        raise ValueError(f"needs a time axis, but gets shape {x.shape}")
    step = layer.input_shape or (layer.input_size and (layer.input_size,))
    if step and step != (x._step[-1:] if layer._takes_last_axis else x._step):
        takes = f"frames of shape {step}" if layer.input_shape else f"{step[0]} features"
        raise ValueError(f"takes {takes}, but gets shape {x.shape}")


def _check_levels(layer: Composable, levels: Sequence[Symbol | None]) -> None:
    for level, shape in zip(levels, layer._layout.shapes if levels else (), strict=True):
        if level is not None and (level._has_time or level._is_tokens or level._step != shape):
            raise ValueError(f"takes a state of shape {(None, *shape)}, but gets {level}")


def levels_of(form: Any, state: State) -> Iterator[Symbol | None]:
    """From a state of symbols in this `form` of a `StateLayout`. Any part may be None."""
    if isinstance(form, str):
        if state is not None:
            raise ValueError(f"state must be None, as {form} has no state")
    elif isinstance(form, slice):
        count = form.stop - form.start
        levels = [state] if count == 1 and isinstance(state, Symbol) else state
        for level in parts_of(levels, count, "levels (layers × directions)"):
            yield level if level is None else check_symbol("state", level)
    else:
        for own, part in zip(form, parts_of(state, len(form), "parts"), strict=True):
            yield from levels_of(own, part)


def parts_of(state: State, count: int, what: str) -> Sequence[Any]:
    if state is None:
        return [None] * count
    if not isinstance(state, list | tuple) or len(state) != count:
        raise ValueError(f"state must list a symbol for each of its {count} {what}, got {state}")
    return state


def nested(form: Any, levels: Sequence[Symbol]) -> State:
    """The way back from `levels_of`."""
    if isinstance(form, slice):
        own = [*levels[form]]
        return own[0] if len(own) == 1 else own
    return None if isinstance(form, str) else type(form)([nested(own, levels) for own in form])
