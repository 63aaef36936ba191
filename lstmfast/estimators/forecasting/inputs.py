"""From windows to what the network reads. Each target of a window becomes a row of its own."""

from __future__ import annotations

import numpy as np

from ...checks import Array
from .features import LEAD_FEATURES, STEP_FEATURES, Features, Leads
from .holes import fill
from .network import Network, first_read
from .panel import Panel, Windows

# The weights of covariates start at 0. Larger inputs let them matter after fewer updates.
GAIN = 10
# Covariates are standardised, and count as no further out than this.
FURTHEST = 6
# Of the step features, the last change and the distance from the level, which joint targets share.
SHARED = [1, 5]


def input_sizes(panel: Panel) -> tuple[int, int]:
    """Of a network that reads the panel's covariates too: for each step, and for each lead."""
    targets, future = panel.targets.shape[1], panel.future.shape[1]
    moving = panel.past.shape[1] + future
    joint = (len(SHARED) + 1) * targets * (targets > 1)
    return STEP_FEATURES + moving + joint, LEAD_FEATURES + moving + future + panel.static.shape[1]


def as_rows(values: Array) -> Array:
    """(windows, time, targets) as (windows × targets, time)."""
    return values.swapaxes(1, 2).reshape(-1, values.shape[1])


def within(seasons: tuple[int, ...], steps: int) -> tuple[int, ...]:
    """The seasons that a history of so many steps has shown."""
    needed = zip(seasons, (1.0, 1.25), strict=False)
    return tuple(season for season, cycles in needed if steps > cycles * season)


def follow(
    history: Array,
    seasons: tuple[int, ...],
    known: int,
    logged: Array | bool = False,
    fade: bool = False,
) -> Features:
    """The features of (rows, time) values with holes, for cutoffs that leave `known` steps.

    Those of the rows that are `logged` follow the values' logarithms. `fade` is `fill`'s.
    """
    logged = np.broadcast_to(logged, len(history))
    history = np.log(history, where=logged[:, None], out=history.astype(float))
    seasons = within(seasons, known)
    repeated = [season for season in seasons if 3 * season <= history.shape[1]] or seasons[:1]
    filled = fill(history[..., None], max(repeated, default=1), fade)[..., 0]
    return Features(filled, ~np.isnan(history), seasons, known, logged)


def read_inputs(
    network: Network, features: Features, windows: Windows, known: int, ahead: Array
) -> tuple[Array, Leads]:
    """The encoder's steps, and the leads `ahead` (rows, cutoffs, count) of the cutoffs."""
    count, length, targets = windows.targets.shape
    first = first_read(length)
    steps, leads = features.steps(first), features.leads(slice(known - 1, None), ahead)
    if network.input_sizes == (STEP_FEATURES, LEAD_FEATURES):
        return steps, leads

    past, future, static = (
        GAIN * np.nan_to_num(part).clip(-FURTHEST, FURTHEST).repeat(targets, axis=0)
        for part in (windows.past, windows.future, windows.static)
    )
    moving = np.concatenate([past, future[:, :length]], axis=2)
    parts = [steps, moving[:, first:]]
    if targets > 1:
        shared = steps[..., SHARED].reshape(count, targets, length - first, -1).swapaxes(1, 2)
        parts.append(GAIN * shared.reshape(count, length - first, -1).repeat(targets, axis=0))
        own = np.tile(np.eye(targets, dtype=np.float32), (count, 1))
        parts.append(own[:, None].repeat(length - first, axis=1))
    times = np.arange(known - 1, length)[:, None] + ahead
    then = future[np.arange(len(future))[:, None, None], times]
    more = [
        np.moveaxis(np.broadcast_to(part, (*ahead.shape, part.shape[-1])), -1, 0)
        for part in (moving[:, known - 1 :, None], then, static[:, None, None])
    ]
    leads = leads._replace(features=np.concatenate([leads.features, *more]))
    return np.concatenate(parts, axis=2), leads
