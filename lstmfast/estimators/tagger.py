"""A label for each step."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import numpy as np
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import unique_labels

from .. import ops
from ..checks import Array, check_choice
from ..layers import CRF, Dense, Dropout, Layer
from ..losses import cross_entropy, softmax
from ..symbols.symbol import Symbol
from ..training import Minibatch
from ..training.objective import Loss
from .base import patch, with_inherited_options
from .custom_losses import over_steps, takes
from .labels import LabelEstimator, as_labels
from .sequences import Examples, Sequences

# What automatic patching brings a sample of the mean length down to, and its largest patch.
PATCHES, LARGEST_PATCH = 128, 16
PADDING = -1


@with_inherited_options
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMTagger(LabelEstimator):
    """A label for each step or word. y is (samples, time), or a list of lists as long as X's.

    Predictions are one array if X is an array of numbers, and otherwise a list of arrays.
    With `crf`, the tagger also learns which tag follows which, and predicts the best whole path.
    `crf="bio"` also rules out the paths that break a span of BIO tags.

    >>> X = [["the", "dog", "barks"], ["dogs", "bark"]]
    >>> y = [["DET", "NOUN", "VERB"], ["NOUN", "VERB"]]
    >>> LSTMTagger(crf=True, random_state=0).fit(X, y).predict(["the dog barks"])[0].tolist()
    ['DET', 'NOUN', 'VERB']
    """

    dropout: float = 0.2
    crf: bool | str = False

    def predict(self, X: Any) -> Any:
        """A label for each step of each sample."""

        def best(scores: Array, lengths: Array) -> Array:
            crf = self._layers()[-1]
            indices = crf.decode(scores, lengths) if isinstance(crf, CRF) else scores.argmax(2)
            tags: Array = self.classes_.take(indices)
            return tags

        return self._answers(X, best)

    def predict_proba(self, X: Any) -> Any:
        """(time, classes) for each sample, in the order of `classes_`."""

        def probabilities(scores: Array, lengths: Array) -> Array:
            crf = self._layers()[-1]
            return crf.marginals(scores, lengths) if isinstance(crf, CRF) else softmax(scores)

        return self._answers(X, probabilities)

    def transform(self, X: Any) -> Any:
        """Embeddings, (time, features) for each sample. The steps of a patch share one."""
        x, layers = self._read_fitted(X), self._layers()
        groups = self._embeddings(layers[: -3 if isinstance(layers[-1], CRF) else -2], x)
        return self._collected(X, x, groups, lambda y, _: y.repeat(self.patch_size_, axis=1))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of all steps that get the right label."""
        if self._per_row and (x := self._read_fitted(X)).table is not None:
            weights = self._like_y("sample_weight", sample_weight, x)
            y, found = x.table.align("y", y, True)[0], self.predict(X)[x.table.order]
            return float(accuracy_score(y, found, sample_weight=weights))
        predicted = Sequences.from_list(list(self.predict(X)))
        tags = _read_tags(y, predicted.lengths)
        unique_labels(tags.values, predicted.values)  # scikit-learn 1.6 would score a mix as 0.
        weights = None if sample_weight is None else np.repeat(sample_weight, predicted.lengths)
        return float(accuracy_score(tags.values, predicted.values, sample_weight=weights))

    def set_output(self, *, transform: str | None = None) -> Self:
        """For pipelines. Embeddings of each step make no frame, so the output stays as it is."""
        return self

    def _link(self, outputs: Symbol) -> dict[str, Symbol]:
        if isinstance(crf := self._layers()[-1], CRF):
            return {"scores": crf(outputs)}
        return {"probabilities": ops.softmax(outputs)}

    def _unpatch(self, outputs: Array) -> Array:
        size, patches, _ = outputs.shape
        return outputs.reshape(size, patches * self.patch_size_, len(self.classes_))

    def _check_options(self) -> None:
        super()._check_options()
        if check_choice("crf", self.crf, (False, True, "bio")) and (
            self.class_weight is not None or callable(self.loss)
        ):
            raise ValueError("crf has its own loss over whole paths, so no class_weight or loss")

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        if self._per_row and self.crf:
            raise ValueError(
                "crf tags a step from later ones too, but the rows of a long table are predicted "
                "from earlier ones only; pass X and y as lists, with an item for each series"
            )
        if self._per_row:
            return self._read_labels(y, weights)
        indices = self._encode(_read_tags(y, x.lengths).values)
        self.class_weight_ = self._class_weights(indices, weights.repeat(x.lengths))
        return Sequences(indices, x.lengths), np.where(x.lengths > 0, weights, 0)

    def _automatic_patch_size(self, lengths: Array) -> int:
        # A patch would show a one-way tagger steps that come later.
        return min(math.ceil(lengths.mean() / PATCHES), LARGEST_PATCH) if self.bidirectional else 1

    def _automatic_batch_size(self, x: Sequences) -> int:
        """A long sample has many labels, so fewer samples make a batch."""
        patches = x.lengths.mean() / self.patch_size_
        return min(super()._automatic_batch_size(x), math.ceil(4 * PATCHES / patches))

    def _head(
        self, data: Examples, width: int, outputs: int, rng: np.random.Generator
    ) -> list[Layer]:
        dense = Dense(width, self.patch_size_ * outputs, dtype=self.dtype, seed=rng)
        banned = CRF.bio_bans(self.classes_.tolist()) if self.crf == "bio" else ()
        crf = [CRF(outputs, banned=banned, dtype=self.dtype)] if self.crf else []
        return [Dropout(self.dropout), dense, *crf]

    def _minibatch(self, data: Examples, rows: Array) -> Minibatch:
        x, lengths = self._inputs(data.x, rows)
        tags = patch(data.y.padded(rows, PADDING)[..., None] - PADDING, self.patch_size_) + PADDING
        return Minibatch(x, tags, lengths)

    def _loss(self, model: Layer) -> Loss:
        function = self.loss if callable(self.loss) else cross_entropy
        if not takes(function, "lengths"):
            function = over_steps(self._sample_loss())
        if isinstance(last := model._leaves()[-1][1], CRF):
            function = last.loss

        def loss(outputs: Array, patched: Array, lengths: Array, sample_weight: Any = None) -> Any:
            scores, tags = self._unpatch(outputs), patched.reshape(len(patched), -1)
            lengths = (tags != PADDING).sum(axis=1)
            options = {} if sample_weight is None else {"sample_weight": sample_weight}
            if self.class_weight is not None:
                each = 1 if sample_weight is None else sample_weight[:, None]
                options["sample_weight"] = each * self.class_weight_[tags]
            value, gradient, *own = function(scores, tags, lengths=lengths, **options)
            return value, gradient.reshape(outputs.shape), *own

        return loss


def _read_tags(y: Any, lengths: Array) -> Sequences:
    given = y if isinstance(y, list | tuple) else np.asanyarray(y)
    if hasattr(y, "columns") and y.shape[1] == 1 and np.ndim(given[0][0]):
        given = [tags for (tags,) in given]
    rows = [as_labels(f"y[{index}]", row) for index, row in enumerate(given)]
    if len(rows) != len(lengths):
        raise ValueError(
            f"y must have tags for each of the {len(lengths)} samples, got {len(rows)}"
        )
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if row.shape != (length,):
            raise ValueError(
                f"y[{index}] must have a tag for each of its {length} steps, got shape {row.shape}"
            )
    return Sequences.from_list(rows)
