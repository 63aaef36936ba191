"""A Seq2Seq while it runs: along known targets, with a backward, or step by step in a search.

With m the encoder's outputs, h the decoder's and a the attention weights, the logits are
output(tanh(mix(h) + Σ a · value(m))). Projecting m before the sum costs one product for each source
step in place of one for each hypothesis, and h never depends on a, so the decoder runs on its own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from .._beam import Search
from .._cross_attention import Attention
from .._engine import Pass
from ..checks import Array, Arrays
from . import chain
from .pointwise import DenseStage
from .stage import Batch, StageState, StepPlan
from .weights import at_one_moment

if TYPE_CHECKING:
    from .seq2seq import Seq2Seq

# (dlogits, whether dx is wanted, the frozen names) -> dx, gradients
ForcedBackward: TypeAlias = Callable[[Array, bool, Collection[str]], tuple[Array | None, Arrays]]
Found: TypeAlias = list[list[tuple[Array, float]]]

# A search takes this many sequences at a time, or as many as have this many hypotheses: enough
# rows for the products, and few enough to stay in cache.
SEARCH_SEQUENCES, SEARCH_ROWS = 256, 4096
# The parts that run as one chain, under the name of the last.
CHAINS = {"memory": "encoder", "embedding": "decoder", "tanh": "output", "drop": "output"}


class Source(NamedTuple):
    x: Array
    batch: Batch
    # (batch, time): the steps that attention may see.
    visible: Array | None

    def rows(self, rows: slice) -> Source:
        lengths, visible = (a if a is None else a[rows] for a in (self.batch.lengths, self.visible))
        return Source(self.x[rows], Batch(lengths), visible)


class Encoded(NamedTuple):
    # (batch, state): the decoder's first states, side by side.
    state: Array
    attention: Attention | None
    # The sequences that are not empty, and the first and the last step of each.
    rows: Array
    ends: tuple[Array, Array]
    shape: tuple[int, ...]


class Decoder:
    """One call's run of a model, on the weights of one moment."""

    def __init__(self, model: Seq2Seq, keep: bool = False, checkpoint: bool | int = False) -> None:
        self.model, self.keep, self.checkpoint = model, keep, checkpoint
        self.chains: dict[str, list[chain.Link]] = defaultdict(list)
        self.backwards: dict[str, chain.ChainBackward] = {}
        self.prefixes: list[str] = []
        order = ("encoder", "embedding", "decoder", "tanh", "drop")
        parts = model._children()

        def read(part: str) -> tuple[str, list[chain.Link], list[str]]:
            own: list[str] = []
            return part, parts[part]._links(own), own

        names = dict.fromkeys([*(name for name in order if name in parts), *parts])
        for part, links, own in at_one_moment(lambda: list(map(read, names))):
            for position, stage in links:
                self.chains[CHAINS.get(part, part)].append((len(self.prefixes), stage))
                self.prefixes.append(part + ("_" if part in model._parts else ".") + own[position])
        self.chains = dict(self.chains)

    def force(
        self, source: Source, labels: Array, counts: Array
    ) -> tuple[Array, Array, ForcedBackward]:
        """The logits of (batch, time) labels, the attention weights and, if kept, the backward."""
        model, encoded = self.model, self._encode(source)
        batch, attention = Batch(counts, key=source.batch.key), encoded.attention
        # The last column always holds the end token, which also starts a sequence.
        h = self._run("decoder", np.roll(labels, 1, axis=1), batch, self._states(encoded.state))
        mixed = self._run("mix", h, batch)
        weights = np.zeros((*labels.shape, encoded.shape[1] if attention else 0), model.dtype)
        spans = np.arange(len(labels)) * labels.shape[1], counts
        if attention:
            queries = _rows(self._run("query", h, batch))
            attention.run(queries, _rows(weights), _rows(mixed), *spans)
        logits = self._run("output", mixed, batch)

        def backward(
            dy: Array, input_grad: bool, frozen: Collection[str]
        ) -> tuple[Array | None, Arrays]:
            links = sorted(link for own in self.chains.values() for link in own)
            skipped = chain.frozen_positions(links, self.prefixes, frozen)
            found: list[Arrays] = [{} for _ in self.prefixes]
            dstate = np.zeros_like(encoded.state)
            dstates = self._states(dstate) | self._encoder_states(len(labels))

            def back(name: str, dy: Array) -> Array:
                if name not in self.chains:
                    return dy
                dx = self.backwards[name](dy, dstates, True, skipped, found)
                assert dx is not None
                return dx

            d_mixed = back("output", dy)
            dh = back("mix", d_mixed)
            if attention:
                d_queries, d_keys, d_values, d_score = attention.backward(
                    queries, _rows(weights), _rows(d_mixed), *spans
                )
                dh += back("query", d_queries.reshape(*labels.shape, queries.shape[1]))
                d_memory = back("value", d_values)
                d_memory += back("key", d_keys)
                if d_score is not None:
                    found[self.chains["score"][0][0]]["weight"] = d_score
            else:
                d_memory = np.zeros(encoded.shape, model.dtype)
            self.backwards["decoder"](dh, dstates, False, skipped, found)
            d_ends = back("bridge", dstate[:, None])[encoded.rows, 0]
            for steps, part in zip(encoded.ends, np.split(d_ends, 2, axis=1), strict=True):
                d_memory[encoded.rows, steps] += part
            dx = None
            if input_grad or any(position not in skipped for position, _ in self.chains["encoder"]):
                dx = self.backwards["encoder"](d_memory, dstates, input_grad, skipped, found)
            return dx, chain.named_gradients(links, self.prefixes, found, frozen)

        return logits, weights, backward

    def search(
        self, source: Source, max_length: int, width: int, penalty: float, kept: int
    ) -> Found:
        size = max(min(SEARCH_SEQUENCES, SEARCH_ROWS // width), 1)
        found: Found = []
        for first in range(0, len(source.x), size):
            try:
                encoded = self._encode(source.rows(slice(first, first + size)))
            except ValueError as error:
                if first:
                    error.add_note(f"Sequences are counted from number {first} of x.")
                raise
            found += self._plan_search(encoded, width, kept, max_length).run(max_length, penalty)
        return found

    def _plan_search(self, encoded: Encoded, width: int, kept: int, max_length: int) -> Search:
        size, dtype = len(encoded.state), self.model.dtype
        state = np.empty((size * width, encoded.state.shape[1]), dtype)
        state[:size] = encoded.state
        states = self._states(state)
        steps: list[Pass | Callable[[Array, Array], None]] = []

        def add(links: list[chain.Link], x: Array) -> StepPlan:
            plan = StepPlan(x, x)
            for position, stage in links:
                stage.plan_step(plan, states[position])
            steps.extend(plan.passes)
            return plan

        (at, embedding), (after, cell), *rest = self.chains["decoder"]
        embedding, cell = embedding.fuse(cell, len(state) * max_length)
        decoder = add([(at, embedding), (after, cell), *rest], state[:, None, :0])
        mixed = add(self.chains["mix"], decoder.y).y
        if encoded.attention:
            queries = add(self.chains.get("query", []), decoder.y).y
            weights = np.empty((len(state), encoded.shape[1]), dtype)
            steps.append(
                functools.partial(encoded.attention.run, queries[:, 0], weights, mixed[:, 0])
            )
        y = add(self.chains["output"], mixed).y
        assert decoder.table is not None
        return Search(decoder.table, _rows(decoder.x), state, _rows(y), steps, size, kept)

    def _encode(self, source: Source) -> Encoded:
        batch, visible, size = source.batch, source.visible, len(source.x)
        memory = self._run("encoder", source.x, batch, self._encoder_states(size))
        live = batch.live(memory)
        if batch.mask is not None:
            live = batch.mask.live
            visible = live if visible is None else visible & live
        rows = np.flatnonzero(live.any(axis=1))
        ends = rows, rows
        if len(rows):
            ends = live[rows].argmax(axis=1), live.shape[1] - 1 - live[rows, ::-1].argmax(axis=1)
        summary = np.zeros((size, 1, 2 * memory.shape[2]), memory.dtype)
        summary[rows, 0] = np.concatenate([memory[rows, steps] for steps in ends], axis=1)
        state, attention = self._run("bridge", summary, Batch())[:, 0], None
        if self.model.attention:
            score = None
            for _, stage in self.chains.get("score", ()):
                assert isinstance(stage, DenseStage)
                score = stage.weights.arrays["weight"]
            keys, values = (
                self._run(name, memory, Batch(batch.lengths)) for name in ("key", "value")
            )
            attention = Attention(keys, values, score, batch.lengths, visible)
        return Encoded(state, attention, rows, ends, memory.shape)

    def _run(
        self, name: str, x: Array, batch: Batch, states: dict[int, StageState] | None = None
    ) -> Array:
        """A part that this model lacks hands its input on."""
        if name not in self.chains:
            return x
        states = defaultdict(tuple, states or {})
        if not self.keep:
            return chain.infer(self.chains[name], x, states, batch)
        y, self.backwards[name] = chain.train(self.chains[name], x, states, batch, self.checkpoint)
        return y

    def _encoder_states(self, size: int) -> dict[int, StageState]:
        return dict(enumerate(self.model.encoder._own_state("state", None, size, False)[1]))

    def _states(self, flat: Array) -> dict[int, StageState]:
        """The decoder's stages' views of (batch, state) rows. Other positions have no state."""
        states: dict[int, StageState] = defaultdict(tuple)
        own, end = self.model.decoder._own_state("state", None, 0, False)[1], 0
        for (position, _), parts in zip(self.chains["decoder"][1:], own, strict=True):
            states[position] = tuple(
                [flat[None, :, end : (end := end + p.shape[2])] for p in parts]
            )
        return states


def _rows(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])
