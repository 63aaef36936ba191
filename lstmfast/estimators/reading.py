"""The options that say what X is, and its reading into series without holes, or token ids."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_array, validate_data

from ..checks import Array, as_numbers, check_count, check_flag
from . import layouts, missing
from .base import RecurrentEstimator
from .sequences import (
    Sequences,
    as_list,
    channel_names,
    column_names,
    in_order,
    kind_of,
    read_ids,
    read_series,
)
from .tables import Reading, check_keys, require_frames
from .vocabulary import Vocabulary
from .word_vectors import check_vectors, words_of

KINDS = {"numbers": "numbers", "words": "words", "ids": "token ids"}
FORMS = (
    "X must be an array or a frame of numbers, a list of (time, channels) arrays or frames, a long "
    "table with id_column, or a list or one column of texts."
)
ONE_SAMPLE = "a 2-D X is (samples, time), so pass one sample as [x]"


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SequenceReader(RecurrentEstimator):
    """X is (samples, time, channels), (samples, time), a list of arrays of any lengths, a long
    table, or texts. NaN is a missing value.

    id_column, time_column: say that X is a long table, with a row for each step, as an (id, time)
        index does too. y then has a value for each series, or for each row.
    date_format: such as "%d/%m/%Y", for times as text that is ambiguous.
    channels_first: takes (samples, channels, time), or a list of (channels, time).
    vocabulary: the `Vocabulary` for X of strings or lists of words; it is fitted as `vocabulary_`.
    embedding_dim: 64 by default. Setting it says that integers in X are token ids, 0 for unknown.
    vocabulary_size: the number of token ids, by default those up to the largest in training.
    word_vectors: pretrained, as a dict from word to vector, or an array with a row for each id.
    """

    id_column: Any = None
    time_column: Any = None
    date_format: str | None = None
    channels_first: bool = False
    vocabulary: Vocabulary | None = None
    embedding_dim: int | None = None
    vocabulary_size: int | None = None
    word_vectors: Any = None

    def _check_options(self) -> None:
        super()._check_options()
        check_keys(self.id_column, self.time_column)
        check_flag("channels_first", self.channels_first)
        for name in ("embedding_dim", "vocabulary_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not isinstance(self.vocabulary, Vocabulary | None):
            raise TypeError(f"vocabulary must be a Vocabulary or None, got {self.vocabulary!r:.60}")
        check_vectors(self.word_vectors)

    def _read(self, X: Any, first: bool = False) -> Sequences:
        """X as series or token ids. The `first` X fixes what later ones must be."""
        if self._is_long(X, first):
            return self._without_holes(self._read_long(X, first), first)
        samples = as_list(X)
        kind = kind_of(samples)
        if samples and kind == "words" and self._is_numbers(samples, first):
            samples, kind = layouts.from_text(samples), "numbers"
        if first:
            self.input_kind_: str = "ids" if kind == "numbers" and self._expects_tokens() else kind
        expected = self.input_kind_
        if samples is None and expected != "numbers" and isinstance(X, list | tuple) and X:
            samples = list(X)
        if expected == "words":
            if first:
                self.vocabulary_: Vocabulary = clone(self.vocabulary or Vocabulary()).fit(samples)
                self.vocabulary_._add(words_of(self.word_vectors))
            if samples is None:
                raise ValueError("X must be a list of texts, as in training")
            return Sequences.from_list(self.vocabulary_.transform(samples))
        if kind not in ("numbers", expected):
            raise ValueError(f"X must hold {KINDS[expected]}, as in training, got {KINDS[kind]}")
        if expected == "ids":
            return read_ids(check_array(X, input_name="X") if samples is None else samples)
        return self._without_holes(self._read_series(X, samples, first), first)

    def _expects_tokens(self) -> bool:
        return bool(self.embedding_dim or self.vocabulary_size or self.word_vectors is not None)

    def _is_numbers(self, texts: list[Any], first: bool) -> bool:
        """Whether these are numbers written out, as csv.reader gives them."""
        if not first:
            return self.input_kind_ == "numbers" and layouts.number_kind(texts) is not None
        if self.vocabulary is not None or self._expects_tokens():
            return False
        if (kind := layouts.number_kind(texts)) is int:
            warnings.warn(
                "X holds integers as text, which are read as words; convert them if they are "
                "amounts, or set vocabulary=Vocabulary() if they are codes",
                stacklevel=5,
            )
        return kind is float

    def _is_long(self, X: Any, first: bool) -> bool:
        if self.id_column is not None or self.time_column is not None:
            return first or not isinstance(X, np.ndarray | list | tuple)
        if getattr(getattr(X, "index", None), "nlevels", 1) != 2:
            return False
        if first:
            # Texts, and series in cells, are whole samples whatever their index.
            return as_list(X) is None and layouts.unnest(X[:1], None) is None
        return hasattr(self, "columns_") or (
            self.input_kind_ == "numbers"
            and not hasattr(self, "n_features_in_")
            and self._is_long(X, True)
        )

    def _read_long(self, X: Any, first: bool) -> Sequences:
        require_frames()
        from .tables.long import LongTable

        # An input of training, such as "day", must not be taken for the time of a shorter table.
        inputs = tuple(getattr(self, "columns_", ()))
        reading = Reading(self.time_column, self.id_column, self.date_format, covariates=inputs)
        table = LongTable("X", X, reading)
        if first:
            self.input_kind_ = "numbers"
            self.n_features_in_: int = len(column_names(X)) or 1
            self.columns_: dict[Any, list[str] | None] = table.learn_columns()
            self.channel_names_: list[str] = [
                str(name) if categories is None else f"{name}={category}"
                for name, categories in self.columns_.items()
                for category in categories or [""]
            ]
        names = getattr(self, "channel_names_", table.names)
        values = table.values(getattr(self, "columns_", None) or dict.fromkeys(names))
        self._check_channels(values.shape[1], first, "")
        return Sequences(values, table.lengths, table)

    def _read_series(self, X: Any, samples: list[Any] | None, first: bool) -> Sequences:
        if samples is None and (nested := layouts.unnest(X, getattr(self, "channel_names_", None))):
            if first and (names := channel_names([X])):
                self.channel_names_ = names
            samples = [sample.T for sample in nested] if self.channels_first else nested
        given = self._as_array(X, first) if samples is None else self._by_name(samples, first)
        series = read_series(given, self.channels_first)
        channels = series.values.shape[1]
        if first and channels > 1 and series.lengths.max() == 1:
            warnings.warn(
                f"each sample of X has 1 step of {channels} channels; if that is 1 channel of "
                f"{channels} steps, set channels_first={not self.channels_first}",
                stacklevel=5,
            )
        if first or len(series.values):
            hint = f": {ONE_SAMPLE}" if getattr(given, "ndim", 0) == 2 else ""
            self._check_channels(channels, first, hint)
        return series

    def _check_channels(self, channels: int, first: bool, hint: str) -> None:
        if first:
            self.n_channels_: int = channels
        elif channels != self.n_channels_:
            raise ValueError(
                f"X must have {self.n_channels_} channels, as in training, got {channels}{hint}"
            )

    def _without_holes(self, series: Sequences, first: bool) -> Sequences:
        if first:
            self.fill_values_, self.flagged_channels_ = missing.learn_fill(series)
        if hasattr(self, "fill_values_"):
            return missing.fill(series, self.fill_values_, self.flagged_channels_)
        if np.isnan(series.values).any():
            raise ValueError(
                "X has NaN, which an estimator from version 0.1 cannot take; fit it again"
            )
        return series

    def _by_name(self, samples: list[Any], first: bool) -> list[Any]:
        if self.channels_first:
            return samples
        layouts.warn_if_out_of_order(samples)
        names = getattr(self, "channel_names_", None) or channel_names(samples)
        if first and names:
            self.channel_names_ = names
        return in_order(samples, names) if names else samples

    def _as_array(self, X: Any, first: bool) -> Array:
        """A table gets scikit-learn's checks of its columns, if training was on one as well."""
        if (was_long := hasattr(self, "columns_")) and column_names(X):
            raise ValueError("X must have an (id, time) index, as in training")
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim > 1 and X.size
        if np.ma.is_masked(X):
            X = X.astype(np.float64).filled(np.nan)
        elif np.ma.isMaskedArray(X) or hasattr(X, "detach"):
            X = as_numbers("X", X)
        elif isinstance(X, np.ndarray) and X.dtype.kind in "UT":
            # scikit-learn reads numbers from text only among objects.
            X = X.astype(object)
        elif first:
            layouts.check_rows_are_samples(X)
        options = {"allow_nd": True, "ensure_all_finite": False, "input_name": "X"}
        try:
            array: Array = X if plain else check_array(X, estimator=self, **options)
        except ValueError as error:
            error.add_note(FORMS)
            raise
        if array.ndim == 2 and not was_long and (first or hasattr(self, "n_features_in_")):
            same = array.shape[1] == getattr(self, "n_features_in_", None)
            if not (plain and same) or hasattr(self, "feature_names_in_"):
                validate_data(self, X if column_names(X) else array, reset=first,
                              skip_check_array=True)  # fmt: skip
        elif array.shape[1:] == (1,) and len(array) > 1:
            raise ValueError(f"X of shape {array.shape} has one step in each sample: {ONE_SAMPLE}")
        return array

    def _saved_options(self) -> dict[str, Any]:
        # The embedding holds them.
        return super()._saved_options() | {"word_vectors": None}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        return tags
