"""X with its targets, weights and groups, and the part of them that is held out."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..checks import Array, check_shape
from ..losses import target_weights
from . import rowwise
from .holdout import split_samples
from .inputs import SequenceInputs
from .sequences import Examples, Sequences


class ExampleReader(SequenceInputs):
    def _examples(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, first: bool
    ) -> tuple[Examples, Array | None]:
        """Those that have a weight, and the number of each one's group."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        x = self._read(X, first)
        y, per_row = (y, False) if x.table is None else x.table.align("y", y, self._per_row)
        if first:
            self.per_row_ = per_row
        elif per_row != self._per_row:
            each = "row of a long table" if self._per_row else "series"
            raise ValueError(f"y must have a value for each {each}, as in training")
        if x.table is not None:
            x.table.check_apart(y)
        count = len(x.values) if per_row else len(x)
        given = self._like_y("sample_weight", sample_weight, x)
        given = target_weights((count,), None, given, True)
        data = Examples(
            x, *self._read_targets(y, x, np.ones(count) if given is None else given, first)
        )
        if not (counts := data.weights > 0).any():
            raise ValueError("a sample must have a weight above zero, but all weights are zero")
        if groups is not None:
            groups = np.asarray(self._like_y("groups", groups, x))
            groups = np.unique(
                check_shape("groups", groups, (count,)).astype(str), return_inverse=True
            )[1]
        if per_row or counts.all():
            return data, groups
        return data.subset(np.flatnonzero(counts)), None if groups is None else groups[counts]

    def _like_y(self, name: str, given: Any, x: Sequences) -> Any:
        """For a long table: from a value for each row or for each series to what y has."""
        if given is None or x.table is None:
            return given
        values, per_row = x.table.align(name, given, self._per_row)
        values = np.asarray(values)
        if per_row == self._per_row:
            return values
        if self._per_row:
            return values.repeat(x.lengths)
        if (values != values[x.starts].repeat(x.lengths)).any():
            raise ValueError(f"{name} must be constant in each series, as y has one value for each")
        return values[x.starts]

    def _validation_examples(self, given: Any) -> Examples:
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise TypeError(
                f"validation_data must be (X, y) or (X, y, sample_weight), got {given!r:.60}"
            )
        X, y, weights = (*given, None)[:3]
        try:
            return self._examples(X, y, weights, None, first=False)[0]
        except ValueError as error:
            raise ValueError(f"in validation_data, {error}") from error

    def _split(
        self, data: Examples, groups: Array | None, rng: np.random.Generator
    ) -> tuple[Examples, Examples]:
        if self._per_row:
            return rowwise.split(data, groups, self.validation_fraction, rng)
        kept, held = split_samples(
            data.x, self._strata(data), groups, self.validation_fraction, rng
        )
        return data.subset(kept), data.subset(held)

    def _strata(self, data: Examples) -> Array:
        return np.zeros(len(data.x), int)

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        """The targets, and the samples' weights in the light of them."""
        raise NotImplementedError
