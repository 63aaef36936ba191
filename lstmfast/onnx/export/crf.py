"""A CRF's best path, by Viterbi's algorithm in two Scans."""

from __future__ import annotations

import numpy as np

from .axes import TimeAxis
from .values import reduced
from .writer import Writer


def best_path(axis: TimeAxis, scores: str, transitions: str, start: str, end: str) -> str:
    """From (time, batch, tags) to (time, batch), with zeros as padding."""
    op, lowest = axis.op, float(np.finfo(axis.op.dtype).min)
    is_first = op("Equal", axis.time, 0)

    def forward(op: Writer, best: str, scores: str, is_first: str, is_live: str) -> list[str]:
        sums = op("Add", op.unsqueezed(best, 2), transitions)
        after = op("Add", op("Where", is_first, start, reduced(op, "max", sums, [1])), scores)
        # Only differences matter, and these keep their digits however long the sequence is.
        after = op("Sub", after, op("Max", reduced(op, "max", after, [1], keepdims=True), lowest))
        return [op("Where", is_live, after, best), op("ArgMax", sums, axis=1, keepdims=0)]

    def backward(op: Writer, tag: str, sources: str, is_live: str) -> list[str]:
        return [op("Where", is_live, op("GatherElements", sources, tag, axis=1), tag), tag]

    live = op.unsqueezed(axis.live, 2)
    zeros = op("Expand", 0.0, op("Shape", scores, start=1))
    best, sources = op.scan(forward, [zeros], [scores, is_first, live])
    last = op("ArgMax", op("Add", best, end), axis=1)
    tags = op.scan(backward, [last], [sources, live], reverse=True)[1]
    return axis.cleared(op("Squeeze", tags, [2]), 0, fill=0)
