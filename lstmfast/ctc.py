"""Reading label sequences off the logits of a model that was trained with `losses.ctc`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from . import _ctc
from .checks import Array, check_count, check_flag
from .layers import Softmax
from .losses import read_frames, refuse_probabilities

__all__ = ["Reading", "TimedLabels", "TimedReading", "beam_search", "greedy"]

MAX_BEAM_WIDTH = 1 << 20


class Reading(NamedTuple):
    """A label sequence that `beam_search` found, and the log of its probability."""

    labels: Array
    # Of the alignments that stayed in the beam: all of them, if it was wide enough.
    log_probability: float


class TimedLabels(NamedTuple):
    """A label sequence that `greedy` found, and the frame at which each label begins."""

    labels: Array
    frames: Array


class TimedReading(NamedTuple):
    """A `Reading`, and the frame at which each label begins in its likeliest alignment."""

    labels: Array
    log_probability: float
    frames: Array


def greedy(
    logits: Any,
    lengths: Any = None,
    *,
    blank: int = 0,
    batch_first: bool = True,
    return_frames: bool = False,
) -> list[Any]:
    """Each sequence's likeliest class at each frame, with repeats merged and blanks dropped.

    `logits` is (batch, time, classes), and the other arguments are those of `losses.ctc`. With
    `return_frames`, a sequence gives `TimedLabels` in place of an array of labels.

    >>> greedy([np.eye(3)[[1, 1, 0, 1, 2, 2]]])
    [array([1, 1, 2])]
    >>> greedy([np.eye(3)[[1, 1, 0, 1, 2, 2]]], return_frames=True)[0].frames
    array([0, 3, 4])
    """
    frames, lengths, blank = read_frames(logits, lengths, blank, batch_first)
    labels, starts = _ctc.collapse(_likeliest(frames, lengths), lengths, blank)
    if check_flag("return_frames", return_frames):
        return [*map(TimedLabels, labels, starts)]
    return labels


def beam_search(
    logits: Any,
    lengths: Any = None,
    *,
    beam_width: int = 16,
    top: int = 1,
    blank: int = 0,
    batch_first: bool = True,
    return_frames: bool = False,
) -> list[list[Any]]:
    """Prefix beam search: at most `top` readings of each sequence, the likeliest first.

    Unlike `greedy`, it adds up the alignments that spell the same labels. It refuses probabilities:
    pass `np.log` of them. Each is a `Reading`, or with `return_frames` a `TimedReading`.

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
    labels, counts, totals, *starts = _ctc.beam_search(
        scores, lengths, blank, beam_width, top, check_flag("return_frames", return_frames)
    )

    def reading(row: int, rank: Any) -> Reading | TimedReading:
        own = row, rank, slice(counts[row, rank])
        found = labels[own].copy(), float(totals[row, rank])
        return TimedReading(*found, starts[0][own].copy()) if starts else Reading(*found)

    return [
        [reading(row, rank) for rank in np.flatnonzero(counts[row] >= 0)]
        for row in range(len(frames))
    ]


def _likeliest(frames: Array, lengths: Array) -> Array:
    """Each frame's best class. Refuses a live one without a distribution."""
    best: Array = frames.argmax(axis=2)
    if wrong := _ctc.first_not_finite(frames, best, lengths):
        row, step, largest = wrong
        raise ValueError(f"logits must be finite, got {largest} in sequence {row} at step {step}")
    return best
