"""A label for each sequence."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import (
    ClassifierMixin,
)
from sklearn.metrics import accuracy_score

from ... import ops
from ...checks import Array, check_number
from ...layers import Layer
from ...losses import binary_cross_entropy, softmax
from ...symbols.symbol import Symbol
from ...training import Minibatch
from ...training.objective import Loss
from ..augmentation import (
    LABELLED_SAMPLES,
    mix,
    mixed_loss,
    telling_step,
    usable_warp,
    warped_steps,
)
from ..base import with_inherited_options
from ..blending import MAX_SAMPLES, Blend, Head, blend_for_classes
from ..custom_losses import Function
from ..labels import LabelEstimator, as_indicators
from ..sequences import Examples, Sequences, one_each
from .base import FEW_SAMPLES, PooledEstimator


@with_inherited_options
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMClassifier(ClassifierMixin, PooledEstimator, LabelEstimator):  # type: ignore[misc]
    """A label for each sequence or text. y is (samples,), with labels of any one type, or
    (samples, labels) of 0 and 1 where a sample may have several.

    Two options vary the series in training, less often with more samples, and 0 turns each off:

    time_warp: moves each end of a series by up to this share of its length.
    mixup: blends pairs of series and their labels, in shares drawn from Beta(mixup, mixup).

    >>> X = np.random.default_rng(0).standard_normal((60, 20, 3))
    >>> y = np.where(X[:, :, 0].mean(axis=1) > 0, "up", "down")
    >>> LSTMClassifier(random_state=0).fit(X, y).predict_proba(X[:5]).shape
    (5, 2)
    """

    views: str | Sequence[str] = ("values", "differences", "shape")
    time_warp: float = 0.08
    mixup: float = 0.4

    def predict(self, X: Any) -> Any:
        """The most likely of `classes_` for each sample, or 0 and 1 for each of several labels."""
        return self._answers(X, self._from_outputs)

    def predict_proba(self, X: Any) -> Any:
        """(samples, classes), in the order of `classes_`."""
        return self._answers(X, self._numbers)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of samples that get the right label, or all their labels right."""
        y, predicted, weights = self._aligned(X, y, sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=weights))

    @property
    def _has_several_labels(self) -> bool:
        return hasattr(self, "indicator_dtype_")

    def _from_outputs(self, outputs: Array, lengths: Any = None) -> Array:
        if self._has_several_labels:
            return (outputs > 0).astype(self.indicator_dtype_)
        labels: Array = self.classes_.take(outputs.argmax(-1))
        return labels

    def _numbers(self, outputs: Array, lengths: Any = None) -> Array:
        return (_sigmoid if self._has_several_labels else softmax)(outputs.astype(np.float64))

    def _link(self, outputs: Symbol) -> dict[str, Symbol]:
        return {
            "probabilities": (ops.sigmoid if self._has_several_labels else ops.softmax)(outputs)
        }

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        indicators = as_indicators(y)
        if first and indicators is not None:
            if self.class_weight is not None:
                raise ValueError("class_weight needs one label for each sample; use sample_weight")
            self.classes_ = np.arange(indicators.shape[1])
            self.indicator_dtype_: str = indicators.dtype.name
        if not self._has_several_labels:
            return self._read_labels(y, weights)
        if indicators is None or indicators.shape[1] != len(self.classes_):
            raise ValueError(f"y must have {len(self.classes_)} columns of 0 and 1, as before")
        return one_each(indicators, weights).astype(np.float64), weights

    def _check_options(self) -> None:
        super()._check_options()
        check_number("time_warp", self.time_warp, minimum=0, below=0.5)
        check_number("mixup", self.mixup, minimum=0)

    def _automatic_pooling(self, data: Examples) -> Sequence[str]:
        """The mean and the peak hardly tell one step from the others."""
        if self.input_kind_ == "numbers":
            rows = np.flatnonzero(data.x.lengths)
            rows = rows[:: math.ceil(len(rows) / LABELLED_SAMPLES)]
            if telling_step(self._prepare(data.x[rows], self.dtype), data.y[rows]) in (0, 1):
                return super()._automatic_pooling(data)
        return "mean", "max"

    def _training_batches(
        self, data: Examples, rng: np.random.Generator
    ) -> Callable[[Array], Minibatch]:
        if self.input_kind_ != "numbers":
            return super()._training_batches(data, rng)
        warp, share = usable_warp(data.x, self.time_warp), FEW_SAMPLES / len(data.x)
        if warp and telling_step(data.x, data.y) is not None:
            warp = 0

        def minibatch(rows: Array) -> Minibatch:
            if rng.random() > share:
                return self._minibatch(data, rows)
            steps = warped_steps(data.x.lengths[rows], warp, rng) if warp else None
            batch = self._minibatch(data, rows, steps)
            return mix(batch, self.mixup, rng) if self.mixup else batch

        return minibatch

    def _sample_loss(self) -> Function:
        if self._has_several_labels and not callable(self.loss):
            return binary_cross_entropy
        return super()._sample_loss()

    def _loss(self, model: Layer) -> Loss:
        return self._sample_loss() if self._has_several_labels else mixed_loss(self._sample_loss())

    def _can_have_bank(self, data: Examples) -> bool:
        # The head judges itself on classes of which it has two samples at least.
        has_room = 2 * len(self.classes_) <= MAX_SAMPLES
        return super()._can_have_bank(data) and has_room and not self._has_several_labels

    def _blend(self, head: Head, held_out: Examples | None) -> Blend:
        return blend_for_classes(head, len(self.classes_))

    def _strata(self, data: Examples) -> Array:
        return super()._strata(data) if self._has_several_labels else np.asarray(data.y)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
