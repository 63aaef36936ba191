"""One answer for each sequence: the classifier and the regressor."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_array

from .. import ops
from ..checks import Array, check_choices, check_flag, check_number
from ..layers import Dense, Dropout, JoinedPool, Layer
from ..layers.joined_pooling import POOLINGS
from ..losses import binary_cross_entropy, softmax
from ..symbols.symbol import Symbol
from ..training import Minibatch
from ..training.objective import Loss
from .attribution import Attributor
from .augmentation import LABELLED_SAMPLES, mix, mixed_loss, telling_step, usable_warp, warped_steps
from .bank import BANK_SIZE, gains_from_bank, with_dtype
from .base import count_or_auto, with_inherited_options
from .blending import MAX_SAMPLES, Blend, Head, blend_for_classes, blend_for_numbers, squared_error
from .custom_losses import Function
from .labels import LabelEstimator, as_indicators
from .scaling import moments, wild_targets
from .sequences import Examples, Sequences, check_unmasked, has_several, one_each
from .supervised import SupervisedEstimator

# What automatic patching brings a sample of the mean length down to.
PATCHES = 24
# Up to this many samples, augmentation and automatic weight decay are at full strength.
FEW_SAMPLES = 400


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class PooledEstimator(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    SupervisedEstimator,
    Attributor,
):
    """pooling: any of "last", "mean", "max" and "attention", side by side. "auto" is "mean"
        and "max", with "last" in the regressor, or if the label hangs on an end of the series.
    bank_size: how many small untrained LSTMs read a series beside the network, under a linear head
        of their own. "auto" has a bank where it tends to help, and 0 has none.
    """

    pooling: str | Sequence[str] = "auto"
    bank_size: int | str = "auto"

    def transform(self, X: Any) -> Any:
        """An embedding of each sample, as the output layer gets it: (samples, features)."""
        x = self._read_fitted(X)
        found = self._collected(X, x, self._embeddings(self._layers()[:-2], x), lambda y, _: y)
        chosen = getattr(self, "_sklearn_output_config", {}).get("transform")
        if (
            x.table
            and not self._per_row
            and (chosen or get_config()["transform_output"]) == "pandas"
        ):
            import pandas as pd

            # scikit-learn would give it the index of the table's rows.
            return pd.DataFrame(found, x.table.ids)
        return found

    def _aligned(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Predictions, y and weights in one order, which a long table's need not have."""
        x = self._read_fitted(X)
        if x.table is None:
            return y, self._answers_for(X, x, self._from_outputs), sample_weight
        y, per_row = x.table.align("y", y, self._per_row)
        if per_row != self._per_row:
            raise ValueError(
                f"y must have a value for each {'series' if per_row else 'row'}, as in training"
            )
        predicted = self._answers_for(None, Sequences(x.values, x.lengths), self._from_outputs)
        predicted = np.concatenate(predicted) if per_row else predicted
        return y, predicted, self._like_y("sample_weight", sample_weight, x)

    @property
    def _n_features_out(self) -> int | None:
        return self._layers()[-1].input_size

    def _from_outputs(self, outputs: Array, lengths: Any = None) -> Array:
        raise NotImplementedError

    def _check_options(self) -> None:
        super()._check_options()
        if not self._pools_automatically:
            check_choices("pooling", self.pooling, POOLINGS)
        if self.bank_size != 0:
            count_or_auto("bank_size", self.bank_size, 1)

    def _fit_bank(
        self, data: Examples, held_out: Examples | None, groups: Any, rng: np.random.Generator
    ) -> None:
        if self.bank_size == 0 or not self._can_have_bank(data):
            return
        if self.bank_size == "auto" and not (
            self.bidirectional and groups is None and gains_from_bank(data.x)
        ):
            return
        size = count_or_auto("bank_size", self.bank_size, BANK_SIZE)
        head = Head(self._prepared(data), self.input_mean_.shape[1], size, rng)
        self.bank_, self.network_weight_ = self._blend(head, held_out)

    def _can_have_bank(self, data: Examples) -> bool:
        """Its head is solved for the default loss, with one answer for each series."""
        is_series = self.input_kind_ == "numbers" and not self._per_row
        return is_series and self.loss == self._LOSSES[0] and (data.x.lengths > 2).sum() > 1

    def _with_network(self, convert: Callable[[Layer], Layer]) -> Self:
        twin = super()._with_network(convert)
        if hasattr(twin, "bank_") and twin.bank_.dtype != twin.model_.dtype:
            twin.bank_ = with_dtype(twin.bank_, twin.model_.dtype)
        return twin

    def _prepared(self, data: Examples) -> Examples:
        x = self._prepare(data.x, self.model_.dtype)
        return Examples(x, self._training_targets(data.y), data.weights)

    def _blend(self, head: Head, held_out: Examples | None) -> Blend:
        raise NotImplementedError

    def _automatic_patch_size(self, lengths: Array) -> int:
        return math.ceil(float(lengths.mean()) / PATCHES)

    @property
    def _pools_automatically(self) -> bool:
        return isinstance(self.pooling, str) and self.pooling == "auto"

    def _automatic_pooling(self, data: Examples) -> Sequence[str]:
        return "last", "mean", "max"

    def _head(
        self, data: Examples, width: int, outputs: int, rng: np.random.Generator
    ) -> list[Layer]:
        direction = "both" if self.bidirectional else "forward"
        kinds = self._automatic_pooling(data) if self._pools_automatically else self.pooling
        pool = JoinedPool(width, kinds, direction=direction, dtype=self.dtype)
        dense = Dense(pool.output_size or 0, outputs, dtype=self.dtype, seed=rng)
        return [pool, Dropout(self.dropout), dense]

    def _minibatch(self, data: Examples, rows: Array, steps: Array | None = None) -> Minibatch:
        x, lengths = self._inputs(data.x, rows, steps)
        return Minibatch(x, self._training_targets(data.y[rows]), lengths)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [np.dtype(self.dtype).name]
        return tags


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
        return np.asarray(self.classes_[outputs.argmax(axis=-1)])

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


@with_inherited_options
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LSTMRegressor(MultiOutputMixin, RegressorMixin, PooledEstimator):  # type: ignore[misc]
    """Numbers for each sequence or text. y is (samples,) or (samples, outputs).

    The loss ("mse", "mae" or "huber") sees targets standardised by `target_mean_` and
    `target_scale_`. Early stopping is on, and weight_decay="auto" is stronger with fewer samples.

    drop_wild_targets: leaves out, with a warning, a stray value such as -9999 in y.

    >>> X = np.random.default_rng(0).standard_normal((60, 20, 3))
    >>> LSTMRegressor(random_state=0).fit(X, X[:, -1, :2]).predict(X[:5]).shape
    (5, 2)
    """

    loss: Loss = "mse"
    weight_decay: float | str = "auto"
    early_stopping: bool | str = True
    validation_fraction: float = 0.15
    patience: int = 50
    drop_wild_targets: bool = True

    _LOSSES: ClassVar[tuple[str, ...]] = ("mse", "mae", "huber")

    def predict(self, X: Any) -> Any:
        """(samples,) or (samples, outputs), like y in training."""
        return self._answers(X, self._from_outputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², the share of the variance that is explained. Rows without a target do not count."""
        y, predicted, weights = self._aligned(X, y, sample_weight)
        if self._per_row:
            y = self._as_targets(y)
            known = ~np.isnan(y.reshape(len(y), -1)).any(axis=1)
            y, predicted, weights = (
                y[known],
                predicted[known],
                None if weights is None else weights[known],
            )
        return float(r2_score(y, predicted, sample_weight=weights))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:  # type: ignore[override]
        """One epoch at a constant rate. The first call fixes the scales and the vocabulary."""
        return super().partial_fit(X, y, sample_weight=sample_weight)

    def _check_options(self) -> None:
        super()._check_options()
        check_flag("drop_wild_targets", self.drop_wild_targets)

    def _from_outputs(self, outputs: Array, lengths: Any = None) -> Array:
        values: Array = outputs * self.target_scale_ + self.target_mean_
        return values.reshape(*outputs.shape[:-1], *self.target_shape_)

    _numbers = _from_outputs

    def _link(self, outputs: Symbol) -> dict[str, Symbol]:
        values = outputs * self.target_scale_ + self.target_mean_
        return {"prediction": ops.reshape(values, self.target_shape_)}

    def _as_targets(self, y: Any) -> Array:
        check_unmasked("y", y)
        if has_several(y):
            raise ValueError(
                "y must have equally many numbers for each sample; for a number at each step, "
                "pass X as a long table, with id_column, and y with a value for each row"
            )
        options = {"ensure_2d": False, "allow_nd": True, "input_name": "y"}
        finite = "allow-nan" if self._per_row else True
        return np.asarray(check_array(y, dtype=np.float64, ensure_all_finite=finite, **options))

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        values = self._as_targets(y)
        if one_each(values, weights).ndim > 2:
            raise ValueError(
                f"y must be (samples,) or (samples, outputs), got shape {values.shape}"
            )
        if first:
            self.target_shape_ = values.shape[1:]
        elif values[0].size != (outputs := math.prod(self.target_shape_)):
            raise ValueError(f"y must have {outputs} outputs as before, got shape {values.shape}")
        values = values.reshape(len(values), -1)
        counts = (weights > 0) & ~np.isnan(values).any(axis=1)
        if self.drop_wild_targets and (wild := wild_targets(values, counts)).any():
            sample = int(wild.any(axis=1).argmax())
            place = x.table.order[sample] if x.table and self._per_row else sample
            warnings.warn(
                f"y has {values[wild][0]:g} at index {place}, so far from the other values that it "
                f"is left out ({wild.sum()} in all); set drop_wild_targets=False if it is real",
                stacklevel=4,
            )
            counts &= ~wild.any(axis=1)
        return np.where(counts[:, None], values, 0), weights * counts

    def _output_size(self, data: Examples) -> int:
        mean, scale = moments(data.y[data.weights > 0])
        self.target_mean_: Array = mean
        self.target_scale_: Array = scale
        return len(mean)

    def _blend(self, head: Head, held_out: Examples | None) -> Blend:
        judged = None if held_out is None else self._prepared(held_out)
        data = head.data if judged is None else judged
        outputs = np.empty(data.y.shape)
        for rows in data.x.chunks():
            batch, lengths = self._inputs(data.x, rows)
            outputs[rows] = self.model_(batch, None, lengths)[0]
        return blend_for_numbers(head, judged, squared_error(outputs, data))

    def _weight_decay(self, samples: int) -> float:
        if self.weight_decay == "auto":
            return min(FEW_SAMPLES / samples, 1)
        return super()._weight_decay(samples)

    def _training_targets(self, y: Array) -> Array:
        return np.asarray((y - self.target_mean_) / self.target_scale_)


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
