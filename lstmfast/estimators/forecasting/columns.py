"""From series to tracks, which the model forecasts as one: (time, targets + covariates).

A series is one track if its targets are `joint`, and otherwise a track for each target.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ...checks import Array
from ..tables import Roles, Series, encode, encode_static, numbers
from .windows import Shape

# A value is wild this many times as far from the median as nine values in ten are.
WILD = 50


def tracks(roles: Roles, series: Series) -> tuple[dict[Any, Array], list[Array]]:
    """The targets by name, and the tracks."""
    covariates = [encode(series, codes) for codes in (roles.past, roles.future) if codes]
    if roles.static:
        covariates.append(np.tile(encode_static(series, roles.static), (series.steps, 1)))
    targets = roles.target_values(series)
    own = [values[:, None] for values in targets.values()]
    groups = [own] if roles.joint else [[values] for values in own]
    return targets, [np.concatenate(group + covariates, axis=1) for group in groups]


def end(roles: Roles, series: Series, shape: Shape) -> tuple[Series, Array]:
    """The targets' last window, and for each track the span of what follows the series."""
    targets, found = tracks(roles, series)
    window = shape.window
    spans = np.full((len(found), window + shape.horizon, found[0].shape[1]), np.nan)
    for span, track in zip(spans, found, strict=True):
        span[max(window - len(track), 0) : window] = track[-window:]
    if shape.static:
        spans[..., -shape.static :] = found[0][-1, -shape.static :]
    return series._replace(columns=targets).tail(window), spans


def with_future(spans: list[Array], future: list[Array], shape: Shape) -> list[Array]:
    """Copies of the spans, with the future covariates of their horizons."""
    first, filled = shape.targets + shape.past, [span.copy() for span in spans]
    for span, values in zip(filled, future, strict=True):
        span[:, shape.window :, first : first + shape.future] = values
    return filled


def side_by_side(forecasts: Array) -> Array:
    """One series' (tracks, ..., targets) as (..., all its targets)."""
    return np.concatenate(list(forecasts), axis=-1)


def check_observed(tail: Series) -> None:
    for name, values in tail.columns.items():
        if np.isnan(values).all():
            raise ValueError(
                f"{tail.label} has nothing to forecast from: column {name!r} is missing "
                f"in all of its last {len(values)} steps"
            )


def warn_of_wild(series: list[Series], roles: Roles) -> None:
    for name in roles.targets:
        own = (find_wild(one, name) for one in series if name in one.columns)
        if wild := next(filter(None, own), None):
            warnings.warn(
                f"{wild} is so far from the other values that it may spoil every forecast; "
                "if it is a glitch or stands for a missing value, set it to NaN",
                stacklevel=4,
            )


def find_wild(series: Series, name: Any) -> str | None:
    values = numbers(series, name)
    if not len(steps := np.flatnonzero(~np.isnan(values))):
        return None
    distances = np.abs(values[steps] - np.median(values[steps]))
    if not 0 < WILD * np.sort(distances)[len(steps) * 9 // 10] < distances.max():
        return None
    step = int(steps[distances.argmax()])
    return f"{values[step]:g} at {series.place(name, step)}"
