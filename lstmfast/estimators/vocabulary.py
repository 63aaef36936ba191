"""From words to token ids."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..checks import Array, check_count, check_flag
from ..layers.word_dropout import UNKNOWN
from .saving import SavableEstimator


class TokenIds(np.ndarray[Any, Any]):
    """An array that tells the next estimator to embed its integers, not to scale them."""


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Vocabulary(TransformerMixin, SavableEstimator, auto_wrap_output_keys=None):  # type: ignore[misc,call-arg]
    """Numbers words from 1, the most frequent first. Any other word is 0.

    A sample is a list of words, or a string, which is split at white space.

    min_count: rarer words are left out.
    max_size: keeps at most this many words.
    lowercase: whether to ignore case.

    Fitting sets `ids_`, a dict from word to id.

    >>> [ids.tolist() for ids in Vocabulary().fit(["to be or not to be"]).transform(["to see"])]
    [[1, 0]]
    """

    min_count: int = 1
    max_size: int | None = None
    lowercase: bool = False

    # As another estimator's parameter, it is saved unfitted.
    _saves_only_fitted = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Number the words of X, which holds strings or lists of words. `y` is ignored."""
        self._check_options()
        counts = Counter(word for words in self._split(X) for word in words)
        kept = [
            word for word, count in counts.most_common(self.max_size) if count >= self.min_count
        ]
        if not kept:
            raise ValueError(f"X must hold a word that occurs min_count={self.min_count} times")
        self.ids_ = {word: index for index, word in enumerate(kept, UNKNOWN + 1)}
        return self

    def transform(self, X: Any) -> list[Array]:
        """An array of ids, (words,), for each sample."""
        if not hasattr(self, "ids_"):
            check_is_fitted(self)
        return [self._ids_of(*sample).view(TokenIds) for sample in _numbered(X)]

    def set_output(self, *, transform: str | None = None) -> Self:
        """For pipelines. Samples of any lengths make no frame, so the output stays a list."""
        return self

    def _add(self, words: Iterable[str]) -> None:
        """Number further words, as far as `max_size` allows."""
        for word in words:
            if len(self.ids_) == self.max_size:
                return
            self.ids_.setdefault(self._normal(word), UNKNOWN + 1 + len(self.ids_))

    def _normal(self, word: str) -> str:
        return word.lower() if self.lowercase else word

    def _check_options(self) -> None:
        check_count("min_count", self.min_count)
        check_flag("lowercase", self.lowercase)
        if self.max_size is not None:
            check_count("max_size", self.max_size)

    def _try_out(self) -> None:
        if sorted(self.ids_.values()) != list(range(UNKNOWN + 1, UNKNOWN + 1 + len(self.ids_))):
            raise ValueError("ids_ must number its words from 1")

    def _split(self, X: Any) -> Iterator[list[str]]:
        return itertools.starmap(self._words_of, _numbered(X))

    def _words_of(self, index: int, sample: Any) -> list[str]:
        words = sample.split() if isinstance(sample, str) else sample
        if type(words) is not list:
            words = list(words) if isinstance(words, Iterable) else None
        if words is None or not all(map(isinstance, words, itertools.repeat(str))):
            raise TypeError(f"X[{index}] must be a string or a list of them, got {sample!r:.60}")
        return list(map(str.lower, words)) if self.lowercase else words

    def _ids_of(self, index: int, sample: Any) -> Array:
        words = self._words_of(index, sample)
        ids = map(self.ids_.get, words, itertools.repeat(UNKNOWN))
        return np.fromiter(ids, np.intp, len(words))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags


def _numbered(X: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(X, str | Mapping) or hasattr(X, "columns") or not isinstance(X, Iterable):
        raise TypeError(f"X must be a list or one column of texts, got {type(X).__name__}")
    return enumerate(X)
