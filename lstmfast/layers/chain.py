"""Running stages one after another: whole, or window by window where that saves memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ..checks import Array, Arrays
from .stage import Batch, Flow, Stage, StageState

# A stage with its position in the model, by which its state and its gradients are found.
Link: TypeAlias = tuple[int, Stage]
States: TypeAlias = Sequence[StageState] | dict[int, StageState]
# (dy, dstates, whether dx is wanted, the frozen positions, the gradients to add to) -> dx
ChainBackward: TypeAlias = Callable[
    [Array, States, bool, Collection[int], list[Arrays]], Array | None
]

# The same, and then optionally whether the initial states' gradients are wanted.
WholeBackward: TypeAlias = Callable[..., Array | None]

# What passes between two stages in inference is at most about this many numbers.
WINDOW_ELEMENTS = 1 << 18
# Fewer rows than this would not pay for a window's calls and for reading the weights.
MIN_WINDOW_ROWS = 512
MIN_WINDOW_STEPS = 16


def infer(links: Sequence[Link], x: Array, states: States, batch: Batch) -> Array:
    links = fused(links, x, batch)
    if len(links) == 1 or x.shape[1] <= MIN_WINDOW_STEPS:
        return _infer_whole(links, x, states, batch)
    widest = max(x.shape[-1] if x.ndim == 3 else 1, *(stage.width for _, stage in links))
    pixels = max(stage.pixels for _, stage in links)
    rows = max(WINDOW_ELEMENTS // widest, MIN_WINDOW_ROWS // pixels)
    size = max(rows // max(len(x), 1), MIN_WINDOW_STEPS)
    if x.shape[1] <= size:
        return _infer_whole(links, x, states, batch)
    for run, flow in _runs(links, not any(stage.sets_mask for _, stage in links)):
        if len(run) == 1 or x.shape[1] <= size:
            x = _infer_whole(run, x, states, batch)
        elif run[-1][1].merges_windows:
            x = _pool_in_windows(run, x, states, batch, _windows(x, size, flow))
        else:
            x = _infer_in_windows(run, x, states, batch, _windows(x, size, flow))
        if run[-1][1].pools:
            batch = batch.pooled()
    return x


def train(
    links: Sequence[Link], x: Array, states: States, batch: Batch, checkpoint: int | bool = False
) -> tuple[Array, WholeBackward]:
    """With `checkpoint`, backward recomputes windows of that many steps (about √time for True)."""
    parts: list[tuple[list[Link], ChainBackward]] = []
    links, given = links if checkpoint else fused(links, x, batch), x
    for run, flow in _runs(links) if checkpoint else [([link], Flow.SAME_STEP) for link in links]:
        if flow in (Flow.FORWARD, Flow.REVERSE, Flow.BOTH) and x.shape[1]:
            size = checkpoint
            if checkpoint is True:
                size = max(
                    math.isqrt(x.shape[1]), min(MIN_WINDOW_ROWS // max(len(x), 1), x.shape[1] // 16)
                )
            # The caller may overwrite its input before backward.
            x, backward = _train_checkpointed(
                run, x.copy() if np.may_share_memory(x, given) else x, states, batch, size, flow
            )
            parts.append((run, backward))
        else:
            for link in run:
                x, backward = _train_stage(link, x, states, batch)
                parts.append(([link], backward))
        if run[-1][1].pools:
            batch = batch.pooled()

    def backward_through_all(
        dy: Array,
        dstates: States,
        input_grad: bool,
        frozen: Collection[int],
        grads: list[Arrays],
        state_grad: bool = True,
    ) -> Array | None:
        # A part's dx is of use to the caller, or to an earlier part with weights or a state.
        wanted = [input_grad]
        for run, _ in parts:
            wanted.append(
                wanted[-1] or any(_needs_gradient(link, frozen, state_grad) for link in run)
            )
        dx: Array | None = dy
        for index in reversed(range(len(parts))):
            if dx is None:
                break
            dx = parts[index][1](dx, dstates, wanted[index], frozen, grads)
        return dx

    return x, backward_through_all


def frozen_positions(
    links: Sequence[Link], prefixes: list[str], frozen: Collection[str]
) -> set[int]:
    """The stages whose parameters, with their position's prefix, are all named in `frozen`."""
    return {
        position
        for position, stage in (links if frozen else [])
        if all(prefixes[position] + name in frozen for name in stage.parameter_names)
    }


def named_gradients(
    links: Sequence[Link], prefixes: list[str], found: list[Arrays], frozen: Collection[str]
) -> Arrays:
    """Each position's gradients under the model's names."""
    grads: Arrays = {}
    for position, stage in links:
        for name in stage.parameter_names:
            if (key := prefixes[position] + name) not in frozen:
                # A tied weight has a gradient from each of its uses.
                gradient = found[position][name]
                grads[key] = grads[key] + gradient if key in grads else gradient
    return grads


def fused(links: Sequence[Link], x: Array, batch: Batch) -> Sequence[Link]:
    if len(links) == 1 or batch.mask is not None:
        return links
    first, second = links[0][1].fuse(links[1][1], x.shape[0] * x.shape[1])
    return [(links[0][0], first), (links[1][0], second), *links[2:]]


def _needs_gradient(link: Link, frozen: Collection[int], state_grad: bool) -> bool:
    position, stage = link
    wants_state = state_grad and stage.flow in (Flow.FORWARD, Flow.REVERSE, Flow.BOTH)
    return wants_state or (bool(stage.parameter_names) and position not in frozen)


def _runs(links: Sequence[Link], merging: bool = False) -> Iterator[tuple[list[Link], Flow]]:
    """The longest runs of stages that can all go through time the same way.

    With `merging`, a pooling that can merge its windows' results counts as going forward.
    """
    run: list[Link] = []
    flow = Flow.SAME_STEP
    for link in links:
        stage = link[1]
        own = Flow.FORWARD if merging and stage.merges_windows else stage.flow
        alone = stage.sets_mask or own in (Flow.BOTH, Flow.ALL_STEPS)
        if run and (alone or (Flow.SAME_STEP not in (flow, own) and flow != own)):
            yield run, flow
            run, flow = [], Flow.SAME_STEP
        run.append(link)
        if own != Flow.SAME_STEP:
            flow = own
        if alone or stage.pools:
            yield run, flow
            run, flow = [], Flow.SAME_STEP
    if run:
        yield run, flow


def _windows(x: Array, size: int, flow: Flow) -> list[slice]:
    windows = [slice(start, min(start + size, x.shape[1])) for start in range(0, x.shape[1], size)]
    return windows[::-1] if flow == Flow.REVERSE else windows


def _infer_whole(links: Sequence[Link], x: Array, states: States, batch: Batch) -> Array:
    for position, stage in links:
        x = stage.run(x, states[position], batch, position, False)[0]
        if stage.pools:
            batch = batch.pooled()
    return x


def _infer_in_windows(
    links: Sequence[Link],
    x: Array,
    states: States,
    batch: Batch,
    windows: list[slice],
    y: Array | None = None,
    entering: list[States] | None = None,
) -> Array:
    """Writes to `y` if given, and appends the states at each window's start to `entering`."""
    last = links[-1][1]
    for window in windows:
        if entering is not None:
            entering.append(_copy_states(links, states))
        piece = _infer_whole(links, x[:, window], states, batch.window(window.start, window.stop))
        if y is None:
            y = batch.empty(piece if last.pools else x, piece.shape[2], piece.dtype)
        y[:, slice(None) if last.pools else window] = piece
    assert y is not None
    return y


def _pool_in_windows(
    links: Sequence[Link], x: Array, states: States, batch: Batch, windows: list[slice]
) -> Array:
    def pool_input(window: slice) -> tuple[Array, Batch]:
        own = batch.window(window.start, window.stop)
        return _infer_whole(links[:-1], x[:, window], states, own), own

    return links[-1][1].pool_windows(map(pool_input, windows))


def _copy_states(links: Sequence[Link], states: States) -> States:
    return {position: tuple(part.copy() for part in states[position]) for position, _ in links}


def _train_stage(link: Link, x: Array, states: States, batch: Batch) -> tuple[Array, ChainBackward]:
    position, stage = link
    y, stage_backward = stage.run(x, states[position], batch, position, True)
    assert stage_backward is not None

    def backward(
        dy: Array, dstates: States, input_grad: bool, frozen: Collection[int], grads: list[Arrays]
    ) -> Array | None:
        dx, found = stage_backward(dy, dstates[position], input_grad, position not in frozen)
        for name, gradient in found.items():
            if (total := grads[position].setdefault(name, gradient)) is not gradient:
                total += gradient
                grads[position][name] = total
        return dx

    return y, backward


def _train_checkpointed(
    links: list[Link], x: Array, states: States, batch: Batch, size: int, flow: Flow
) -> tuple[Array, ChainBackward]:
    # A later stage may replace the batch's mask before backward recomputes these.
    (position, last), batch = links[-1], copy.copy(batch)
    both = flow == Flow.BOTH
    ways = [[(position, stage)] for stage in last.directions()] if both else [links]
    y = batch.empty(x[:, :1] if last.pools else x, last.width, x.dtype) if both else None

    def own_states(way: int, states: States) -> States:
        return {position: tuple(p[way : way + 1] for p in states[position])} if both else states

    def own_features(way: int, array: Array) -> Array:
        return np.split(array, len(ways), axis=2)[way]

    plans = []
    for way, run in enumerate(ways):
        windows = _windows(x, size, run[0][1].flow if both else flow)
        entering: list[States] = []
        target = None if y is None else own_features(way, y)
        result = _infer_in_windows(
            run, x, own_states(way, states), batch, windows, target, entering
        )
        plans.append(list(zip(windows, entering, strict=True))[::-1])

    def backward(
        dy: Array, dstates: States, input_grad: bool, frozen: Collection[int], grads: list[Arrays]
    ) -> Array | None:
        dx = np.zeros_like(x) if input_grad and x.ndim == 3 else None
        for way, run in enumerate(ways):
            own_dy = own_features(way, dy)
            for window, start in plans[way]:
                piece = batch.window(window.start, window.stop)
                recomputed = train(run, x[:, window], _copy_states(run, start), piece)[1]
                dpiece = recomputed(
                    own_dy if last.pools else own_dy[:, window],
                    own_states(way, dstates), dx is not None, frozen, grads,
                )  # fmt: skip
                del recomputed
                if dx is not None:
                    dx[:, window] += dpiece
                if last.pools:
                    # Only the last window's output was the result.
                    own_dy = np.zeros_like(own_dy)
        return dx

    return (result if y is None else y), backward
