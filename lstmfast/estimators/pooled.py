"""One answer for each sequence: the classifier and the regressor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_array, column_or_1d

from ..checks import Array, check_choices, check_number
from ..layers import Dense, Dropout, JoinedPool, Layer, Sequential
from ..layers.joined_pooling import POOLINGS
from ..losses import cross_entropy, softmax
from ..training import Minibatch
from ..training.objective import Loss
from .augmentation import mix, mixed_loss, usable_warp, warped_steps
from .base import with_inherited_options
from .labels import LabelEstimator, as_labels
from .scaling import moments
from .sequences import Sequences, check_unmasked
from .supervised import Examples, SupervisedEstimator

# What automatic patching brings a sample of the mean length down to.
PATCHES = 24
# Up to this many samples, augmentation and automatic weight decay are at full strength.
FEW_SAMPLES = 400


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class PooledEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, SupervisedEstimator):  # type: ignore[misc]
    """pooling: any of "last", "mean", "max" and "attention", side by side."""

    pooling: str | Sequence[str] = ("mean", "max")

    def transform(self, X: Any) -> Array:
        """An embedding of each sample, as the output layer gets it: (samples, features)."""
        x = self._read_fitted(X)
        return self._pooled(Sequential(*self._layers()[:-2]), x)

    @property
    def _n_features_out(self) -> int | None:
        return self._layers()[-1].input_size

    def _pooled(self, model: Layer, x: Sequences) -> Array:
        result = np.empty((len(x), model.output_size or 0), model.dtype)
        for rows, outputs in self._outputs(model, x):
            result[rows] = outputs
        return result

    def _scores(self, X: Any) -> Array:
        x = self._read_fitted(X)
        return self._pooled(self.model_, x).astype(np.float64)

    def _check_options(self) -> None:
        super()._check_options()
        check_choices("pooling", self.pooling, POOLINGS)

    def _automatic_patch_size(self, lengths: Array) -> int:
        return math.ceil(float(lengths.mean()) / PATCHES)

    def _pool_and_dense(self, width: int, outputs: int, rng: np.random.Generator) -> list[Layer]:
        direction = "both" if self.bidirectional else "forward"
        pool = JoinedPool(width, self.pooling, direction=direction, dtype=self.dtype)
        dense = Dense(pool.output_size or 0, outputs, dtype=self.dtype, seed=rng)
        return [pool, Dropout(self.dropout), dense]

    def _minibatch(self, data: Examples, rows: Array, steps: Array | None = None) -> Minibatch:
        x, lengths = self._inputs(data.x, rows, steps)
        return Minibatch(x, self._training_targets(data.y[rows]), lengths)

    def _training_targets(self, y: Array) -> Array:
        return y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags


@with_inherited_options
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMClassifier(ClassifierMixin, PooledEstimator, LabelEstimator):  # type: ignore[misc]
    """A label for each sequence or text. y is (samples,), with labels of any one type.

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

    def predict(self, X: Any) -> Array:
        """The most likely of `classes_` for each sample: (samples,)."""
        indices = self._scores(X).argmax(axis=1)
        labels: Array = self.classes_[indices]
        return labels

    def predict_proba(self, X: Any) -> Array:
        """(samples, classes), in the order of `classes_`."""
        return softmax(self._scores(X))

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        labels = column_or_1d(as_labels("y", y), warn=True)
        labels = check_array(labels, dtype=None, ensure_2d=False, input_name="y")
        indices = self._encode(_one_each(labels, x))
        return indices, weights * self._class_weights(indices, weights)[indices]

    def _check_options(self) -> None:
        super()._check_options()
        check_number("time_warp", self.time_warp, minimum=0, below=0.5)
        check_number("mixup", self.mixup, minimum=0)

    def _training_batches(
        self, data: Examples, rng: np.random.Generator
    ) -> Callable[[Array], Minibatch]:
        if self.input_kind_ != "numbers":
            return super()._training_batches(data, rng)
        warp, share = usable_warp(data.x, self.time_warp), FEW_SAMPLES / len(data.x)

        def minibatch(rows: Array) -> Minibatch:
            if rng.random() > share:
                return self._minibatch(data, rows)
            steps = warped_steps(data.x.lengths[rows], warp, rng) if warp else None
            batch = self._minibatch(data, rows, steps)
            return mix(batch, self.mixup, rng) if self.mixup else batch

        return minibatch

    def _loss(self, model: Layer) -> Loss:
        return mixed_loss(self.loss if callable(self.loss) else cross_entropy)

    def _strata(self, data: Examples) -> Array:
        return np.asarray(data.y)

    def _head(self, width: int, data: Examples, rng: np.random.Generator) -> list[Layer]:
        return self._pool_and_dense(width, len(self.classes_), rng)


@with_inherited_options
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMRegressor(MultiOutputMixin, RegressorMixin, PooledEstimator):  # type: ignore[misc]
    """Numbers for each sequence or text. y is (samples,) or (samples, outputs).

    The loss ("mse", "mae" or "huber") sees targets standardised by `target_mean_` and
    `target_scale_`. Early stopping is on, and weight_decay="auto" is stronger with fewer samples.

    >>> X = np.random.default_rng(0).standard_normal((60, 20, 3))
    >>> LSTMRegressor(random_state=0).fit(X, X[:, -1, :2]).predict(X[:5]).shape
    (5, 2)
    """

    pooling: str | Sequence[str] = ("last", "mean", "max")
    loss: Loss = "mse"
    weight_decay: float | str = "auto"
    early_stopping: bool = True
    validation_fraction: float = 0.15
    patience: int = 50

    _LOSSES: ClassVar[tuple[str, ...]] = ("mse", "mae", "huber")

    def predict(self, X: Any) -> Array:
        """(samples,) or (samples, outputs), like y in training."""
        values: Array = self._scores(X) * self.target_scale_ + self.target_mean_
        return values.reshape(-1, *self.target_shape_)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:  # type: ignore[override]
        """One epoch at a constant rate. The first call fixes the scales and the vocabulary."""
        return super().partial_fit(X, y, sample_weight=sample_weight)

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        check_unmasked("y", y)
        values = check_array(y, dtype=np.float64, ensure_2d=False, allow_nd=True, input_name="y")
        if _one_each(values, x).ndim > 2:
            raise ValueError(
                f"y must be (samples,) or (samples, outputs), got shape {values.shape}"
            )
        if first:
            self.target_shape_ = values.shape[1:]
        elif values[0].size != len(self.target_mean_):
            raise ValueError(
                f"y must have {len(self.target_mean_)} outputs as before, got shape {values.shape}"
            )
        return values.reshape(len(x), -1), weights

    def _head(self, width: int, data: Examples, rng: np.random.Generator) -> list[Layer]:
        mean, scale = moments(data.y)
        self.target_mean_: Array = mean
        self.target_scale_: Array = scale
        return self._pool_and_dense(width, len(mean), rng)

    def _weight_decay(self, samples: int) -> float:
        if self.weight_decay == "auto":
            return min(FEW_SAMPLES / samples, 1)
        return super()._weight_decay(samples)

    def _training_targets(self, y: Array) -> Array:
        return np.asarray((y - self.target_mean_) / self.target_scale_)


def _one_each(y: Array, x: Sequences) -> Array:
    if len(y) != len(x):
        raise ValueError(f"y must have an entry for each of the {len(x)} samples, got {len(y)}")
    return y
