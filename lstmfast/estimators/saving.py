"""What `lf.save` writes of a fitted estimator, and how `lf.load` rebuilds it."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

# NumPy pads every text to the longest, which a small file could make huge.
MAX_PADDING, SMALL_TEXT = 100, 1 << 24


class SavableEstimator(BaseEstimator):  # type: ignore[misc]
    """Saves its parameters and its public fitted attributes, those named like `classes_`.

    Besides what any model file holds, they may be arrays of text, objects or dates, and dicts with
    any keys. A generator given as `random_state` is saved as None.
    """

    _saves_only_fitted = True

    def _check_options(self) -> None:
        """Raise for a bad parameter."""

    def _try_out(self) -> None:
        """Predict a little, so that fitted attributes that do not fit together raise on loading."""

    def _saved_options(self) -> dict[str, Any]:
        return dict(self.get_params(deep=False))

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A file's fields in today's form, if an earlier version wrote it."""
        return fields

    def _saved_fields(self) -> dict[str, Any]:
        if self._saves_only_fitted:
            check_is_fitted(self)
        options = self._saved_options()
        if isinstance(options.get("random_state"), np.random.RandomState | np.random.Generator):
            options["random_state"] = None
        if "dtype" in options:
            options["dtype"] = np.dtype(options["dtype"]).name
        for name, value in options.items():
            if callable(value):
                raise TypeError(
                    f"{name} is a function, which a model file cannot hold; prediction does not "
                    f"need it, so call set_params({name}=...) with a plain value and save again"
                )
        fitted = {name: value for name, value in vars(self).items() if _is_fitted_name(name)}
        return {name: _encode(value) for name, value in (options | fitted).items()}

    @classmethod
    def _from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        fields = cls._migrated({name: _decode(value) for name, value in fields.items()})
        fitted = {name: fields.pop(name) for name in list(fields) if _is_fitted_name(name)}
        estimator = cls(**fields)
        estimator._check_options()
        for name, value in fitted.items():
            setattr(estimator, name, value)
        if fitted or cls._saves_only_fitted:
            estimator._try_out()
        return estimator


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _encode(value: Any) -> Any:
    """Every dict becomes pairs, so a dict in the file is always one of these two tags."""
    if isinstance(value, dict):
        return {"pairs": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_encode, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUMm":
        items = value if value.dtype.kind == "O" else value.astype(_carrier(value.dtype))
        return {"items": items.tolist(), "dtype": value.dtype.str}
    return value


def _decode(value: Any) -> Any:
    match value:
        case {"pairs": list(pairs)}:
            return {_decode(key): _decode(item) for key, item in pairs}
        case {"items": items, "dtype": str(name)} if np.dtype(name).kind in "OUMm":
            dtype = np.dtype(name)
            if dtype.kind == "U":
                _check_padding([len(text) for text in np.array(items, object).flat])
            array = np.array(items, _carrier(dtype))
            # Text takes its width from the items, so that a small file cannot claim a huge array.
            return array if dtype.kind == "U" else array.astype(dtype)
        case list() | tuple():
            return type(value)(map(_decode, value))
    return value


def _check_padding(lengths: list[int]) -> None:
    if len(lengths) * max(lengths, default=0) > MAX_PADDING * sum(lengths) + SMALL_TEXT:
        raise ValueError(f"an array pads {len(lengths)} texts to {max(lengths)} characters")


def _carrier(dtype: np.dtype[Any]) -> Any:
    return {"O": object, "U": str}.get(dtype.kind, np.int64)
