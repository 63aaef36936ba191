"""Reading label sequences off the logits of a model that was trained with `losses.ctc`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from . import _ctc
from .checks import Array, check_count, live_steps
from .layers import Softmax
from .losses import read_frames, refuse_probabilities

__all__ = ["Reading", "beam_search", "greedy"]

MAX_BEAM_WIDTH = 1 << 20


class Reading(NamedTuple):
    """A label sequence that `beam_search` found, and the log of its probability."""

    labels: Array
    # Of the alignments that stayed in the beam: all of them, if it was wide enough.
    log_probability: float


def greedy(
    logits: Any, lengths: Any = None, *, blank: int = 0, batch_first: bool = True
) -> list[Array]:
    """Each sequence's likeliest class at each frame, with repeats merged and blanks dropped.

    `logits` is (batch, time, classes), and the other arguments are those of `losses.ctc`.

    >>> greedy([np.eye(3)[[1, 1, 0, 1, 2, 2]]])
    [array([1, 1, 2])]
    """
    frames, lengths, blank = read_frames(logits, lengths, blank, batch_first)
    best, kept = _likeliest(frames, lengths)
    kept &= best != blank
    kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    return [labels[chosen] for labels, chosen in zip(best, kept, strict=True)]


def beam_search(
    logits: Any,
    lengths: Any = None,
    *,
    beam_width: int = 16,
    top: int = 1,
    blank: int = 0,
    batch_first: bool = True,
) -> list[list[Reading]]:
    """Prefix beam search: at most `top` readings of each sequence, the likeliest first.

    Unlike `greedy`, it adds up the alignments that spell the same labels. It refuses probabilities:
    pass `np.log` of them.

    >>> logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
    >>> [(r.labels, round(r.log_probability, 2)) for r in beam_search(logits, top=2)[0]]
    [(array([1]), -0.45), (array([], dtype=int64), -1.02)]
    """
    frames, lengths, blank = read_frames(logits, lengths, blank, batch_first)
    beam_width = check_count("beam_width", beam_width, maximum=MAX_BEAM_WIDTH)
    top = check_count("top", top, maximum=beam_width)
    _likeliest(frames, lengths)
    refuse_probabilities(frames, lengths)
    scores = Softmax(log=True)(frames, None, lengths)[0]
    labels, counts, totals = _ctc.beam_search(scores, lengths, blank, beam_width, top)
    return [
        [
            Reading(labels[row, rank, : counts[row, rank]].copy(), float(totals[row, rank]))
            for rank in np.flatnonzero(counts[row] >= 0)
        ]
        for row in range(len(frames))
    ]


def _likeliest(frames: Array, lengths: Array) -> tuple[Array, Array]:
    """Each frame's best class, and whether it is live. Refuses one without a distribution."""
    best, live = frames.argmax(axis=2), live_steps(lengths, frames.shape[1])
    largest = np.take_along_axis(frames, best[..., None], axis=2)[..., 0]
    if (wrong := live & ~np.isfinite(largest)).any():
        row, step = np.argwhere(wrong)[0]
        raise ValueError(
            f"logits must be finite, got {largest[row, step]} in sequence {row} at step {step}"
        )
    return best, live
