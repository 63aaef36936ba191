"""Pretrained word vectors as the first weights of an embedding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..checks import Array, as_numbers
from .vocabulary import Vocabulary

# The root mean square that vectors are scaled to, so that any source trains alike.
SIZE = 0.5


def check_vectors(vectors: Any) -> None:
    if not (vectors is None or isinstance(vectors, np.ndarray) or words_of(vectors)):
        raise TypeError(
            "word_vectors must be a dict from word to vector, gensim's KeyedVectors, or an array "
            f"with a row for each token id, got {vectors!r:.60}"
        )


def words_of(vectors: Any) -> Iterable[str]:
    return vectors if isinstance(vectors, Mapping) else getattr(vectors, "index_to_key", ())


def pretrained_table(
    vectors: Any, vocabulary: Vocabulary | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """A row for each token id, which is random where none is given, and which are given."""
    if isinstance(vectors, np.ndarray) != (vocabulary is None):
        raise ValueError("word_vectors must be a dict for X of words, and an array for token ids")
    if vocabulary is None:
        given = as_numbers("word_vectors", vectors)
        ids, count = np.arange(len(given)), len(given)
    else:
        sources: dict[int, str] = {}
        for word in words_of(vectors):
            # Of "Bank" and "bank", a vocabulary in lower case takes the second.
            if (own := vocabulary._normal(word)) in vocabulary.ids_ and (
                own == word or vocabulary.ids_[own] not in sources
            ):
                sources[vocabulary.ids_[own]] = word
        if not sources:
            raise ValueError("word_vectors must have a word of the vocabulary, but has none")
        given = as_numbers("word_vectors", [vectors[word] for word in sources.values()])
        ids, count = np.array(list(sources)), len(vocabulary.ids_) + 1
    if given.ndim != 2 or not np.isfinite(given).all() or not given.any():
        raise ValueError(
            f"word_vectors must be finite vectors, not all zero, got shape {given.shape}"
        )
    known = np.zeros(count, bool)
    known[ids] = given.any(axis=1)
    table = np.zeros((count, given.shape[1]), np.float32)
    table[ids] = given
    table *= SIZE / np.sqrt(np.square(table).sum(dtype=np.float64) / (known.sum() * table.shape[1]))
    # Id 0 is the unknown word, which stays as it is.
    drawn = 1 + np.flatnonzero(~known[1:])
    table[drawn] = rng.normal(0, SIZE, (len(drawn), table.shape[1]))
    return table, known
