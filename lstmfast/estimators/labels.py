"""Labels of any kind as indices into `classes_`."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from ..checks import Array, check_number
from .sequences import Examples, check_unmasked, has_several, one_each
from .supervised import SupervisedEstimator

SEVERAL = "give a column of 0 and 1 for each label, as MultiLabelBinarizer does"


def as_labels(name: str, value: Any) -> Array:
    """NumPy alone would make text of a NaN or a number among strings, and so a class of it."""
    check_unmasked(name, value)
    labels = np.asarray(value, object if has_several(value) else None)
    if labels.dtype.kind != "O" and (labels.dtype.kind != "U" or isinstance(value, np.ndarray)):
        return labels
    items = np.asarray(value, object).ravel().tolist()
    are_text = [isinstance(item, str) for item in items]
    if all(are_text):
        return labels
    for index, (item, is_text) in enumerate(zip(items, are_text, strict=True)):
        if not is_text and (not isinstance(item, numbers.Real | np.bool_) or math.isnan(item)):
            if isinstance(item, list | tuple | set | np.ndarray):
                raise ValueError(f"{name} has several labels at index {index}; {SEVERAL}")
            raise ValueError(
                f"{name} must have a string or a number as each label, got {item!r:.60} at index "
                f"{index}; leave out what has no label"
            )
    if any(are_text):
        raise ValueError(
            f"{name} must have labels of one type, got {items[are_text.index(True)]!r} "
            f"and {items[are_text.index(False)]!r}"
        )
    return np.array(items).reshape(labels.shape)


def as_indicators(y: Any) -> Array | None:
    """y as (samples, labels) of 0 and 1 if it has several columns, and otherwise None."""
    y = y.toarray() if hasattr(y, "toarray") else y
    if has_several(y) or (given := np.asarray(y)).ndim != 2 or given.shape[1] < 2:
        return None
    check_unmasked("y", y)
    if (wrong := (given != 0) & (given != 1)).any():
        raise ValueError(
            f"y of shape {given.shape} must hold only 0 and 1, got {given[wrong].tolist()[0]!r}; "
            f"for several labels, {SEVERAL}; for a label at each step, use LSTMTagger"
        )
    return given.astype(np.int64) if given.dtype == object else given


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LabelEstimator(SupervisedEstimator):
    """class_weight: a dict from label to weight, or "balanced" for the same total in each class."""

    class_weight: Mapping[Any, float] | str | None = None

    def _check_options(self) -> None:
        super()._check_options()
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                check_number(f"class_weight[{label!r}]", weight, minimum=0)
        elif self.class_weight is not None and str(self.class_weight) != "balanced":
            raise ValueError(
                f"class_weight must be a dict, 'balanced' or None, got {self.class_weight!r:.60}"
            )

    def _expect_classes(self, classes: Any, first: bool) -> None:
        if self.class_weight == "balanced":
            raise ValueError("class_weight must be a dict for partial_fit, which sees only a part")
        if first:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self.classes_: Array = np.unique(classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes must stay {self.classes_}, got {np.unique(classes)}")

    def _read_labels(self, y: Any, weights: Array) -> tuple[Array, Array]:
        """One for each weight, as indices, and the weights with those of their classes."""
        labels = column_or_1d(as_labels("y", y), warn=True)
        labels = check_array(labels, dtype=None, ensure_2d=False, input_name="y")
        indices = self._encode(one_each(labels, weights))
        return indices, weights * self._class_weights(indices, weights)[indices]

    def _output_size(self, data: Examples) -> int:
        return len(self.classes_)

    def _encode(self, labels: Array) -> Array:
        check_classification_targets(labels)
        found, indices = np.unique(labels, return_inverse=True)
        if not hasattr(self, "classes_"):
            self.classes_ = found
        places = {label: index for index, label in enumerate(self.classes_.tolist())}
        if new := [label for label in found.tolist() if label not in places]:
            raise ValueError(f"y must hold only the classes {self.classes_}, got {new[:10]}")
        encoded: Array = np.array([places[label] for label in found.tolist()], np.intp)[indices]
        return encoded

    def _class_weights(self, indices: Array, weights: Array) -> Array:
        """A weight for each of `classes_`."""
        if self.class_weight == "balanced":
            totals = np.bincount(indices, weights, len(self.classes_))
            share = float(totals.sum() / np.count_nonzero(totals))
            return share / np.where(totals > 0, totals, np.inf)
        given: Any = self.class_weight or {}
        labels = self.classes_.tolist()
        # A fold may lack a class, so a stray key is a mistake only beside a class without one.
        if (stray := [key for key in given if key not in labels]) and set(labels) - set(given):
            raise ValueError(f"class_weight must have the classes {labels} as keys, got {stray}")
        return np.array([given.get(label, 1.0) for label in labels], np.float64)
