"""What the classifier and the regressor share: pools over time, and the bank."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)

from ...checks import Array, check_choices
from ...layers import Dense, Dropout, JoinedPool, Layer
from ...layers.joined_pooling import POOLINGS
from ...training import Minibatch
from ..attribution import Attributor
from ..bank import BANK_SIZE, gains_from_bank, with_dtype
from ..base import count_or_auto
from ..blending import Blend, Head
from ..sequences import Examples, Sequences
from ..supervised import SupervisedEstimator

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
