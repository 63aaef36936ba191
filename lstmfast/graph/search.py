"""Beam search through the graph of an encoder and a decoder. Its loop is in _beam.pyx.

The graph's scope names what is "encoded" once, and the values "before a step" and "after a step".
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._beam import Search
from ..checks import Array, Arrays, check_count, check_number
from .axes import Extent, Rows
from .batches import Batch, Layout
from .models import Runnable

# A search takes this many sequences at a time, or as many as have this many hypotheses: enough
# rows for the products, and few enough to stay in cache.
SEARCH_SEQUENCES, SEARCH_ROWS = 256, 4096


class Decoded(NamedTuple):
    """What `Seq2Seq.decode` found for each sequence."""

    tokens: Any
    scores: Any


class Beam(NamedTuple):
    max_length: int
    width: int
    penalty: float
    n_best: int | None


def read_beam(max_length: int, width: int, penalty: float, n_best: int | None) -> Beam:
    return Beam(
        check_count("max_length", max_length, 0, 2**62),
        check_count("beam_width", width, maximum=1 << 20),
        check_number("length_penalty", penalty, minimum=0),
        None if n_best is None else check_count("n_best", n_best, maximum=width),
    )


def decode(model: Runnable, given: Arrays, batch: Batch, layout: Layout, beam: Beam) -> Decoded:
    found = _search(model, given, batch, beam)
    tokens: list[Any] = [[output for output, _ in own] for own in found]
    scores: Any = [[score for _, score in own] for own in found]
    if beam.n_best is None:
        tokens = [own[0] if own else np.empty(0, np.intp) for own in tokens]
        scores = np.array([own[0] if own else np.nan for own in scores])
    else:
        scores = [np.array(own) for own in scores]
    return Decoded(tokens[0], scores[0]) if layout.is_single else Decoded(tokens, scores)


def _search(
    model: Runnable, given: Arrays, batch: Batch, beam: Beam
) -> list[list[tuple[Array, float]]]:
    """For each sequence, its best outputs with their scores."""
    max_length, width, penalty, n_best = beam
    size = max(min(SEARCH_SEQUENCES, SEARCH_ROWS // width), 1)
    # The decoder's steps decide only whether its embedding is folded.
    expected = batch._replace(others={Rows.TARGET: Extent(width * max_length)})
    graph = model._graph_for(given | {"tokens": np.empty(0)}, expected)
    step, snapshot, found = graph.step("before a step", "after a step"), model._snapshot(), []
    for first in range(0, batch.size, size):
        rows = slice(first, first + size)
        own = {name: array[rows] for name, array in given.items()}
        count = len(own["x"])
        own["tokens"] = np.empty((count, 0), np.intp)
        part = Batch(count, batch.steps, None if batch.lengths is None else batch.lengths[rows])
        values = model._values(graph, snapshot, own, None, False)
        graph.infer(results := values.copy(), part, "encoded")
        state = np.concatenate([results[h] for h in step.inputs[-step.states :]], axis=1)
        search = Search(step.signature, values | results, part, state, width, n_best or 1)
        found += search.run(max_length, penalty)
    return found
