"""The options that say what X is, and what an estimator learns of it before training."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_array, validate_data

from ..checks import Array, as_numbers, check_choices, check_count, check_flag, check_number
from ..layers import Dropout, Layer, WordDropoutEmbedding
from ..layers.word_dropout import UNKNOWN
from .base import RecurrentEstimator
from .scaling import VIEWS, standardize, tame_moments
from .sequences import Sequences, as_list, channel_names, in_order, kind_of, read_ids, read_series
from .vocabulary import Vocabulary

EMBEDDING_DIM, EMBEDDING_STD = 64, 0.1
KINDS = {"numbers": "numbers", "words": "words", "ids": "token ids"}
FORMS = (
    "X must be an array or a frame of numbers, a list of (time, channels) arrays or frames, or a "
    "list or one column of texts."
)
ONE_SAMPLE = "a 2-D X is (samples, time), so pass one sample as [x]"
# Larger ids, and more than training has tokens, are codes or hashes rather than rows of a table.
LARGEST_LIKELY_ID = 1 << 20


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SequenceInputs(RecurrentEstimator):
    """X is (samples, time, channels), (samples, time), a list of arrays of any lengths, or texts.

    channels_first: takes (samples, channels, time), or a list of (channels, time).
    views: what the network sees of each channel: any of "values", "differences" (from step to
        step) and "shape" (standardised within each sample).
    scale: standardises each view of each channel by `input_mean_` and `input_scale_`, which come
        from the training data alone.
    vocabulary: the `Vocabulary` for X of strings or lists of words; it is fitted as `vocabulary_`.
    embedding_dim: 64 by default. Setting it says that integers in X are token ids, 0 for unknown.
    vocabulary_size: the number of token ids, by default those up to the largest in training.
    word_dropout: the share of tokens that training replaces by the unknown one. It is at least
        `rare_word_dropout` divided by the token's count.
    """

    channels_first: bool = False
    views: str | Sequence[str] = ("values",)
    scale: bool = True
    vocabulary: Vocabulary | None = None
    embedding_dim: int | None = None
    vocabulary_size: int | None = None
    word_dropout: float = 0.1
    rare_word_dropout: float = 0.5

    def _check_options(self) -> None:
        super()._check_options()
        check_choices("views", self.views, list(VIEWS))
        for name in ("channels_first", "scale"):
            check_flag(name, getattr(self, name))
        for name in ("embedding_dim", "vocabulary_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("word_dropout", "rare_word_dropout"):
            check_number(name, getattr(self, name), minimum=0, below=1)
        if not isinstance(self.vocabulary, Vocabulary | None):
            raise TypeError(f"vocabulary must be a Vocabulary or None, got {self.vocabulary!r:.60}")

    def _read(self, X: Any, first: bool = False) -> Sequences:
        """X as series or token ids. The `first` X fixes what later ones must be."""
        samples = as_list(X)
        kind = kind_of(samples)
        if first:
            said_ids = self.embedding_dim or self.vocabulary_size
            self.input_kind_: str = "ids" if kind == "numbers" and said_ids else kind
        expected = self.input_kind_
        if samples is None and expected != "numbers" and isinstance(X, list | tuple) and X:
            samples = list(X)
        if expected == "words":
            if first:
                self.vocabulary_: Vocabulary = clone(self.vocabulary or Vocabulary()).fit(samples)
            if samples is None:
                raise ValueError("X must be a list of texts, as in training")
            return Sequences.from_list(self.vocabulary_.transform(samples))
        if kind not in ("numbers", expected):
            raise ValueError(f"X must hold {KINDS[expected]}, as in training, got {KINDS[kind]}")
        if expected == "ids":
            return read_ids(check_array(X, input_name="X") if samples is None else samples)

        return self._read_series(X, samples, first)

    def _read_series(self, X: Any, samples: list[Any] | None, first: bool) -> Sequences:
        given = self._as_array(X, first) if samples is None else self._by_name(samples, first)
        series = read_series(given, self.channels_first)
        channels = series.values.shape[1]
        if first:
            self.n_channels_: int = channels
            if channels > 1 and series.lengths.max() == 1:
                warnings.warn(
                    f"each sample of X has 1 step of {channels} channels; if that is 1 channel of "
                    f"{channels} steps, set channels_first={not self.channels_first}",
                    stacklevel=5,
                )
        elif channels != self.n_channels_ and len(series.values):
            hint = f": {ONE_SAMPLE}" if getattr(given, "ndim", 0) == 2 else ""
            raise ValueError(
                f"X must have {self.n_channels_} channels, as in training, got {channels}{hint}"
            )
        return series

    def _by_name(self, samples: list[Any], first: bool) -> list[Any]:
        if self.channels_first:
            return samples
        names = getattr(self, "channel_names_", None) or channel_names(samples)
        if first and names:
            self.channel_names_: list[str] = names
        return in_order(samples, names) if names else samples

    def _as_array(self, X: Any, first: bool) -> Array:
        """A table gets scikit-learn's checks of its columns, if training was on one as well."""
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim > 1 and X.size
        if np.ma.isMaskedArray(X) or hasattr(X, "detach"):
            X = as_numbers("X", X)
        options = {"allow_nd": True, "ensure_all_finite": False, "input_name": "X"}
        try:
            array: Array = X if plain else check_array(X, estimator=self, **options)
        except ValueError as error:
            error.add_note(FORMS)
            raise
        if array.ndim == 2 and (first or hasattr(self, "n_features_in_")):
            same = array.shape[1] == getattr(self, "n_features_in_", None)
            if not (plain and same) or hasattr(self, "feature_names_in_"):
                validate_data(self, X if hasattr(X, "columns") else array, reset=first,
                              skip_check_array=True)  # fmt: skip
        elif array.shape[1:] == (1,) and len(array) > 1:
            raise ValueError(f"X of shape {array.shape} has one step in each sample: {ONE_SAMPLE}")
        return array

    def _input_layers(self, data: Sequences, rng: np.random.Generator) -> tuple[list[Layer], int]:
        """Learn the scales or the embedding's size. Returns the first layers and a step's width."""
        if not len(data.values):
            raise ValueError("X must have a sample with at least one step, got only empty ones")
        if self.input_kind_ == "numbers":
            self.views_ = check_choices("views", self.views, list(VIEWS))
            starts = data.starts[data.lengths > 0]
            found = np.array([tame_moments(VIEWS[view](data), starts) for view in self.views_])
            if not self.scale:
                found[:, 0], found[:, 1] = 0, 1
            self.input_mean_, self.input_scale_ = found[:, 0].copy(), found[:, 1].copy()
            return [], self.input_mean_.size
        size = self.vocabulary_size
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
        self.seen_tokens_: Array = counts > 0
        width = self.embedding_dim or EMBEDDING_DIM
        rates = np.maximum(self.rare_word_dropout / np.maximum(counts, 1), self.word_dropout)
        embedding = WordDropoutEmbedding(
            len(counts), width, rates, std=EMBEDDING_STD, dtype=self.dtype, seed=rng
        )
        return [embedding, Dropout(self.dropout)], width

    def _prepare(self, data: Sequences, dtype: Any, training: bool = False) -> Sequences:
        """What the network takes, before patching. A token that it never trained on is unknown."""
        if self.input_kind_ != "numbers":
            ids = np.where(data.values < len(self.seen_tokens_), data.values, UNKNOWN)
            if training:
                counts = np.bincount(ids, minlength=len(self.seen_tokens_))
                self.seen_tokens_ = self.seen_tokens_ | (counts > 0)
            return Sequences(np.where(self.seen_tokens_[ids], ids, UNKNOWN), data.lengths)
        values = np.empty((len(data.values), *self.input_mean_.shape), dtype)
        for index, view in enumerate(self.views_ if len(values) else ()):
            mean, scale = self.input_mean_[index], self.input_scale_[index]
            standardize(VIEWS[view](data), mean, scale, values[:, index])
        return Sequences(values.reshape(-1, self.input_mean_.size), data.lengths)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.target_tags.required = True
        return tags
