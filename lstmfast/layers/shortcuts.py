"""Telling the compiled shortcut for small calls about a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..checks import Array
from . import chain
from .stage import Batch
from .weights import swap_lock

if TYPE_CHECKING:
    from .base import Layer


def bind_shortcut(model: Layer) -> None:
    with swap_lock:
        # Weights first: if a signal handler swaps them after this, the next call binds again.
        weights = [own for _, _, own in model._snapshot()]
        links, shortcut = model._links(), model._shortcut
        stages = [stage for _, stage in links]
        if not shortcut.is_usable and _suits(model, links):
            shortcut.describe(model, *_state_layout(model), Batch, chain.fused)
        # Larger calls go window by window.
        widest = max(model.input_size or 1, *(stage.width for stage in stages))
        shortcut.bind(weights, links, chain.WINDOW_ELEMENTS // widest)


def _suits(model: Layer, links: list[chain.Link]) -> bool:
    if any(stage.sets_mask for _, stage in links):
        return False
    return not any(layer.input_shape or layer.output_shape for _, layer in model._leaves())


def _state_layout(
    model: Layer,
) -> tuple[Any, list[tuple[int, int]], list[list[tuple[int, int, int]]]]:
    """Found from a zero state, so that only the layers themselves know how theirs are arranged."""
    public, by_stage = model._own_state("state", None, 1, False)
    arrays: list[Array] = []

    def numbered(state: Any) -> Any:
        if isinstance(state, list | tuple):
            return type(state)(map(numbered, state))
        if state is None:
            return None
        state[:, 0, 0] = range(len(state))
        arrays.append(state)
        return len(arrays) - 1

    form = numbered(public)
    indices = {id(array): index for index, array in enumerate(arrays)}
    shares = [
        [(indices[id(p if p.base is None else p.base)], int(p[0, 0, 0]), len(p)) for p in parts]
        for parts in by_stage
    ]
    return form, [(len(array), array.shape[2]) for array in arrays], shares
