"""A linear-chain conditional random field over the scores of a tagger."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._crf import Chain
from ..checks import (
    FLOAT32,
    FLOAT64,
    Array,
    Arrays,
    Shapes,
    as_floats,
    as_integers,
    as_lengths,
    as_numbers,
    check_count,
    check_dtype,
    check_shape,
    live_steps,
)
from ..graph.scopes import Scope
from ..graph.values import Value
from ..losses import cross_entropy, target_weights
from .base import Layer, LossFunction

# A tag and the next. None stands before a sequence's first tag and after its last.
Transition: TypeAlias = tuple[int | None, int | None]

# A place in a span, and the span's kind. L and U are BILOU's letters for E and S.
SPAN_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE)


class CRF(Layer):
    """Scores a whole path of tags: each step's score, `transitions[i, j]` for tag j after tag i,
    and `start` and `end` for the first tag and the last. All three start at zero.

    `banned` lists the pairs (i, j) that no path may have, with (None, j) for a first tag and
    (i, None) for a last one. `bio_bans` gives those of BIO tags. A weight of -inf bans too, and
    training keeps it so.

    Its methods take scores of shape (batch, time, tags). As the last layer of a Sequential it
    passes the scores on unchanged, so that one model holds and saves all the weights. The
    gradients that train it come from `loss`, which `fit` then uses for "cross_entropy".

    >>> crf = CRF(2, parameters={"transitions": [[0, -9], [-9, 0]], "start": [0, 0], "end": [0, 0]})
    >>> crf.decode([[[3.0, 0.0], [0.0, 1.0], [3.0, 0.0]]])
    array([[0, 0, 0]])
    """

    _is_read_by_loss = True
    # For an object that an earlier version pickled.
    banned: tuple[Transition, ...] = ()

    def __init__(
        self,
        num_tags: int,
        *,
        banned: Iterable[Sequence[int | None]] = (),
        dtype: DTypeLike = "float32",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self.dtype, self.num_tags = check_dtype(dtype), check_count("num_tags", num_tags)
        self.banned = _check_banned(banned, self.num_tags)
        super().__init__(num_tags=self.num_tags, banned=self.banned, dtype=self.dtype.name)
        each = (self.num_tags,)
        shapes: Shapes = {"transitions": each * 2, "start": each, "end": each}
        self._start(shapes, parameters, lambda: {k: np.zeros(shape) for k, shape in shapes.items()})
        # The last row and the last column stand for None.
        is_banned = np.zeros((self.num_tags + 1,) * 2, bool)
        for pair in self.banned:
            is_banned[tuple([-1 if tag is None else tag for tag in pair])] = True
        self._bans = {
            "transitions": is_banned[:-1, :-1],
            "start": is_banned[-1, :-1],
            "end": is_banned[:-1, -1],
        }

    @staticmethod
    def bio_bans(tags: Iterable[str]) -> list[Transition]:
        """The `banned` of BIO tags, from their names in order: "I-X" only follows "B-X" or "I-X".

        Where a tag ends spans ("E-X" or "L-X"), each span must end in one. A tag of any other
        form, such as "O" or "<pad>", is outside all spans.

        >>> CRF.bio_bans(["O", "B-PER", "I-PER"])
        [(None, 2), (0, 2)]
        """
        names = [] if isinstance(tags, str | Mapping | set) else list(tags)
        found = [SPAN_TAG.fullmatch(name) if isinstance(name, str) else None for name in names]
        spans = {k: (own[1].upper(), own[2]) for k, own in enumerate(found) if own}
        places = {place for place, _ in spans.values()}
        if places.isdisjoint("BSU"):
            raise ValueError(
                'tags must list the names in order, such as "O", "B-PER" and "I-PER", with a "B" '
                f"tag to begin spans, got {tags!r:.200}"
            )
        is_closed = not places.isdisjoint("EL")

        def is_allowed(before: Any, after: Any) -> bool:
            (left, kind), (right, other) = (spans.get(tag, ("O", None)) for tag in (before, after))
            if right in "IEL":
                return left in "BI" and kind == other
            return not (is_closed and left in "BI")

        every = [None, *range(len(names))]
        return [(i, j) for i in every for j in every if not is_allowed(i, j)]

    def loss(
        self, scores: Any, tags: Any, lengths: Any = None, *, sample_weight: Any = None
    ) -> tuple[float, Array, Arrays]:
        """The negative log-likelihood of `tags`, (batch, time), in nats for each live step.

        Returns it with the gradients of `scores` and of this layer's parameters. `sample_weight`
        is (batch,).
        """
        scores, lengths, chain = self._read(scores, lengths)
        tags = check_shape("tags", as_numbers("tags", tags), scores.shape[:2])
        if tags.dtype.kind != "i":
            tags = np.where(_live(scores, lengths), tags, 0)
        tags = as_integers("tags", tags)
        if sample_weight is not None and np.ndim(sample_weight) > 1:
            raise ValueError(
                "a CRF scores whole paths, so sample_weight must have one weight for each sample, "
                f"not for each step; got shape {np.shape(sample_weight)}"
            )
        weights = target_weights((len(scores),), None, sample_weight, True)
        if (found := chain.loss(scores, lengths, tags, weights)) is None:
            wrong = _live(scores, lengths) & ((tags < 0) | (tags >= self.num_tags))
            raise ValueError(f"tags must be from 0 to {self.num_tags - 1}, got {tags[wrong][0]}")
        loss, dscores, grads = found
        if not loss < math.inf:
            live = _live(scores, lengths)
            counts = np.ones(len(scores), bool) if weights is None else weights > 0
            self._refuse_banned(tags, live & counts[:, None])
            totals = np.where(counts, chain.best_paths(scores, lengths)[1], 0)
            _refuse_without_path(totals, scores, lengths)
        if dscores.dtype != self.dtype:
            grads = {name: own.astype(self.dtype) for name, own in grads.items()}
        return loss, dscores.astype(self.dtype, copy=False), grads

    def decode(self, scores: Any, lengths: Any = None) -> Array:
        """The most likely path by Viterbi's algorithm: (batch, time), with zeros as padding."""
        scores, lengths, chain = self._read(scores, lengths)
        paths, totals = chain.best_paths(scores, lengths)
        if not np.isfinite(totals).all():
            _refuse_unordered(scores, lengths)
            _refuse_without_path(totals, scores, lengths)
            if np.isnan(totals).any():
                raise ValueError(
                    f"sequence {np.isnan(totals).argmax()} has a path whose score is NaN: a weight "
                    "is NaN, or one of inf meets a ban"
                )
        return paths

    def marginals(self, scores: Any, lengths: Any = None) -> Array:
        """Each tag's probability at each step: (batch, time, tags), with zeros as padding."""
        scores, lengths, chain = self._read(scores, lengths)
        marginals, log_z = chain.marginals(scores, lengths)
        if not log_z > -math.inf:
            _refuse_without_path(chain.best_paths(scores, lengths)[1], scores, lengths)
        return marginals.astype(self.dtype, copy=False)

    def _refuse_banned(self, tags: Array, live: Array) -> None:
        tags, lengths = np.where(live, tags, 0), live.sum(1)
        banned = {
            name: array == -np.inf for name, array in self._with_bans(self.parameters()).items()
        }
        wrong = np.zeros(tags.shape, bool)
        wrong[:, 1:] = banned["transitions"][tags[:, :-1], tags[:, 1:]]
        for place, name in zip(_ends(lengths), ("start", "end"), strict=True):
            wrong[place] |= banned[name][tags[place]]
        cause = "it" if self.banned else "a weight of -inf"
        for sequence, step in np.argwhere(wrong & live):
            raise ValueError(
                f"tags must follow a path that the CRF allows, but {cause} bans tag "
                f"{tags[sequence, step]} at step {step} of sequence {sequence}: correct the tags, "
                "or allow that transition"
            )

    def _with_bans(self, weights: Arrays) -> Arrays:
        """Bans are settings and no weights, so that neither training nor a reload can lift one."""
        if not self.banned:
            return weights
        return {name: np.where(self._bans[name], -np.inf, own) for name, own in weights.items()}

    def _read(self, scores: Any, lengths: Any) -> tuple[Array, Array | None, Chain]:
        scores = as_floats("scores", scores, None)
        if scores.shape[2:] != (self.num_tags,):
            raise ValueError(
                f"scores must have shape (batch, time, {self.num_tags}), got {scores.shape}"
            )
        if lengths is not None:
            lengths = as_lengths(lengths, *scores.shape[:2])
        # The wider of the two dtypes.
        weights, dtype = self._weights, scores.dtype if self.dtype == FLOAT32 else FLOAT64
        if (chain := weights.made.get(dtype)) is None:
            arrays = self._with_bans(weights.arrays).items()
            chain = Chain(**{name: np.ascontiguousarray(own, dtype) for name, own in arrays})
            weights.made[dtype] = chain
        return scores.astype(dtype, copy=False), lengths, chain

    def _build(self, x: Value, scope: Scope) -> Value:
        return x

    def _scorer(self, loss: LossFunction) -> LossFunction:
        return self._path_loss if loss in (cross_entropy, self.loss) else loss

    def _path_loss(
        self, scores: Array, tags: Array, batch_first: bool = True, **options: Any
    ) -> tuple[float, Array, Arrays]:
        """The cross-entropy of whole paths, which is that of steps while all weights are 0."""
        if batch_first:
            return self.loss(scores, tags, **options)
        loss, dscores, grads = self.loss(scores.swapaxes(0, 1), tags.swapaxes(0, 1), **options)
        return loss, dscores.swapaxes(0, 1), grads


def _check_banned(banned: Any, count: int) -> tuple[Transition, ...]:
    pairs: dict[Any, None] = {}
    for pair in banned if np.iterable(banned) else [banned]:
        if isinstance(pair, str) or not np.iterable(pair) or len(tags := tuple(pair)) != 2:
            raise ValueError(f"banned must list pairs of tags, (before, after), got {pair!r:.80}")
        own = [None if k is None else check_count("a banned tag", k, 0, count - 1) for k in tags]
        if own == [None, None]:
            raise ValueError("banned must have a tag in each pair, got (None, None)")
        pairs[tuple(own)] = None
    return tuple(pairs)


def _live(scores: Array, lengths: Array | None) -> Array:
    size, steps = scores.shape[:2]
    return live_steps(np.full(size, steps) if lengths is None else lengths, steps)


def _refuse_unordered(scores: Array, lengths: Array | None) -> None:
    """All paths through a score of inf tie, whatever their other steps."""
    highest = scores.max(2)
    for sequence, step in np.argwhere(~(highest < math.inf) & _live(scores, lengths)):
        place = f"in sequence {sequence}, step {step}"
        if np.isnan(highest[sequence, step]):
            raise ValueError(f"scores must be numbers, got NaN {place}")
        raise ValueError(
            f"scores must be below inf, got inf {place}: to force a tag, give the others -inf"
        )


def _refuse_without_path(best_scores: Array, scores: Array, lengths: Array | None) -> None:
    for sequence in np.flatnonzero(best_scores == -np.inf):
        steps = scores.shape[1] if lengths is None else lengths[sequence]
        raise ValueError(
            f"sequence {sequence} has no allowed path: every path of {steps} steps meets a ban, or "
            "a score or a weight of -inf. Allow some of those"
        )


def _ends(lengths: Array) -> tuple[tuple[Array, Array], ...]:
    """Indices of the first steps and of the last steps."""
    rows = np.flatnonzero(lengths)
    return (rows, np.zeros_like(rows)), (rows, lengths[rows] - 1)
