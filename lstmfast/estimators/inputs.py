"""From series or token ids to what the network takes: scaled views, or an embedding."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._series import VIEWS, Views
from ..checks import Array, check_choices, check_flag, check_number
from ..layers import Dropout, Layer, WordDropoutEmbedding
from ..layers.word_dropout import UNKNOWN
from .reading import SequenceReader
from .scaling import LARGEST, tame_moments, view_of
from .sequences import Sequences
from .word_vectors import pretrained_table

EMBEDDING_DIM, EMBEDDING_STD = 64, 0.1
# Larger ids, and more than training has tokens, are codes or hashes rather than rows of a table.
LARGEST_LIKELY_ID = 1 << 20
# With more tokens than this, an update moves only the vectors of those in its batch.
LARGE_VOCABULARY = 30_000


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SequenceInputs(SequenceReader):
    """views: what the network sees of each channel: any of "values", "differences" (from step to
        step) and "shape" (standardised within each sample).
    scale: standardises each view of each channel by `input_mean_` and `input_scale_`, which come
        from the training data alone.
    word_dropout: the share of tokens that training replaces by the unknown one. It is at least
        `rare_word_dropout` divided by the token's count.
    tune_word_vectors: whether training changes the `word_vectors`.
    """

    views: str | Sequence[str] = ("values",)
    scale: bool = True
    word_dropout: float = 0.1
    rare_word_dropout: float = 0.5
    tune_word_vectors: bool = False

    @property
    def _per_row(self) -> bool:
        """Whether y had a value for each row of a long table, which makes the model causal."""
        return bool(vars(self).get("per_row_"))

    def _check_options(self) -> None:
        super()._check_options()
        check_choices("views", self.views, list(VIEWS))
        for name in ("scale", "tune_word_vectors"):
            check_flag(name, getattr(self, name))
        for name in ("word_dropout", "rare_word_dropout"):
            check_number(name, getattr(self, name), minimum=0, below=1)

    def _input_layers(self, data: Sequences, rng: np.random.Generator) -> tuple[list[Layer], int]:
        """Learn the scales or the embedding's size. Returns the first layers and a step's width."""
        if not len(data.values):
            raise ValueError("X must have a sample with at least one step, got only empty ones")
        if self.input_kind_ == "numbers":
            self.views_ = check_choices("views", self.views, list(VIEWS))
            if self._per_row:
                # A sample's shape depends on its later steps.
                self.views_ = tuple(view for view in self.views_ if view != "shape") or ("values",)
            starts = data.starts[data.lengths > 0]
            found = np.array([tame_moments(view_of(data, view), starts) for view in self.views_])
            if not self.scale:
                found[:, 0], found[:, 1] = 0, 1
            self.input_mean_, self.input_scale_ = found[:, 0].copy(), found[:, 1].copy()
            return [], self.input_mean_.size
        embedding = self._embedding(data, rng)
        return [embedding, Dropout(self.dropout)], embedding.output_size

    def _embedding(self, data: Sequences, rng: np.random.Generator) -> WordDropoutEmbedding:
        size, width = self.vocabulary_size, self.embedding_dim or EMBEDDING_DIM
        weights, pretrained = None, np.zeros((), bool)
        if self.word_vectors is not None:
            vocabulary = self.vocabulary_ if self.input_kind_ == "words" else None
            table, pretrained = pretrained_table(self.word_vectors, vocabulary, rng)
            weights, (size, width) = {"weight": table}, table.shape
            if self.embedding_dim not in (None, width):
                raise ValueError(
                    f"embedding_dim must be that of word_vectors, {width}, got {self.embedding_dim}"
                )
        self.pretrained_ = weights is not None
        if self.input_kind_ == "words":
            size = len(self.vocabulary_.ids_) + 1
        largest = int(data.values.max())
        if size and largest >= size:
            raise ValueError(f"X must hold ids below vocabulary_size={size}, got {largest}")
        if not size and largest > max(LARGEST_LIKELY_ID, len(data.values)):
            raise ValueError(
                f"X must hold token ids that count up from 0, got {largest}: pass such codes as "
                "strings, or set vocabulary_size to give each number up to it a vector"
            )
        counts = np.bincount(data.values, minlength=size or 0)
        if self.pretrained_ and not pretrained[counts > 0].any():
            warnings.warn(
                "word_vectors has no vector for any word of X; check their case and type",
                stacklevel=2,
            )
        self.seen_tokens_: Array = (counts > 0) | pretrained
        rare = np.where(pretrained, 0, self.rare_word_dropout / np.maximum(counts, 1))
        return WordDropoutEmbedding(
            len(counts), width, np.maximum(rare, self.word_dropout), std=EMBEDDING_STD,
            sparse=len(counts) > LARGE_VOCABULARY, dtype=self.dtype, seed=rng, parameters=weights,
        )  # fmt: skip

    def _prepare(self, data: Sequences, dtype: Any, training: bool = False) -> Sequences:
        """What the network takes, before patching. A token that it never trained on is unknown."""
        if self.input_kind_ != "numbers":
            if training:
                count = len(self.seen_tokens_)
                ids = np.where(data.values < count, data.values, UNKNOWN)
                self.seen_tokens_ = self.seen_tokens_ | (np.bincount(ids, minlength=count) > 0)
            return Sequences(
                known_ids(self.seen_tokens_).take(data.values, mode="clip"), data.lengths
            )
        if not len(data.values):
            return data.with_values(np.empty((0, self.input_mean_.size), dtype))
        views = Views(self.views_, self.input_mean_, self.input_scale_, np.dtype(dtype), LARGEST)
        return data.with_values(views.of_samples(data.values, data.starts, data.lengths, False))


def known_ids(seen: Array) -> Array:
    """What the network gets for each id. The last entry is for all that are beyond its table."""
    return np.append(np.where(seen, np.arange(len(seen)), UNKNOWN), UNKNOWN)
