"""Numbers for each sequence."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import Any, ClassVar

import numpy as np
from sklearn.base import (
    MultiOutputMixin,
    RegressorMixin,
)
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array

from ... import ops
from ...checks import Array, check_flag
from ...symbols.symbol import Symbol
from ...training.objective import Loss
from ..base import with_inherited_options
from ..blending import Blend, Head, blend_for_numbers, squared_error
from ..scaling import moments, wild_targets
from ..sequences import Examples, Sequences, check_unmasked, has_several, one_each
from .base import FEW_SAMPLES, PooledEstimator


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
