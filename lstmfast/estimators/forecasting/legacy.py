"""Forecasters that version 0.1.0 saved. They forecast as they did, until they are fitted again.

Such a model scales each window by itself, and blends a network that reads it in patches with a
ridge regression. Its quantiles come from a table of its errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array, check_count
from ...layers import Layer
from ..base import patch
from .holes import fill
from .linear import Linear, scale
from .panel import Panel, Windows

# The defaults that have changed since, and the options that the network can no longer follow.
OLD_DEFAULTS = {"hidden_size": 48, "num_layers": 1, "learning_rate": 5e-3, "loss": "mae"}
DROPPED = ("strategy", "patch_size", "bidirectional")


class Shape(NamedTuple):
    window: int
    horizon: int
    # How far one pass forecasts: the horizon, or 1 if it is recursive.
    steps: int
    season: int
    patch_size: int
    # The number of columns of each kind.
    targets: int
    past: int
    future: int
    static: int


class Calibration(NamedTuple):
    # (201 even levels, horizon, targets): quantiles of the errors, in units of roughness.
    table: Array
    # For the quantiles that the network learnt: the forecast + gain × spread + offset.
    quantiles: list[float]
    gain: Array
    offsets: Array

    def distance(self, level: float, spreads: Array, units: Array) -> Array:
        if level in self.quantiles:
            head = self.quantiles.index(level)
            return np.asarray(self.gain * spreads[..., head] + units * self.offsets[..., head])
        row, part = divmod(level * (len(self.table) - 1), 1)
        below, above = self.table[int(row) : int(row) + 2]
        return np.asarray(units * (below + part * (above - below)))


class LegacyModel(NamedTuple):
    network: Layer
    shape: Shape
    # The regression, and the (future covariates, targets) effects that are taken out before it.
    linear: tuple[Any, Array] | None
    weight: float
    calibration: Calibration

    @classmethod
    def of(cls, network: Layer, saved: tuple[Any, ...], weight: float) -> LegacyModel:
        shape, linear, calibration = saved
        return cls(network, Shape(*shape), linear, weight, Calibration(*calibration))

    def lines(
        self, windows: Windows, horizon: int, levels: Sequence[float], loss: str, signed: bool
    ) -> Array:
        """Like `Model.lines`, though the loss was fixed in training, and any value may come."""
        shape = self.shape
        if horizon > shape.horizon:
            raise ValueError(
                f"this forecaster was fitted by lstmfast 0.1.0 for a horizon of {shape.horizon}; "
                f"fit it again to forecast {horizon} steps"
            )
        if horizon < shape.horizon and shape.future:
            raise ValueError(f"with future_columns, horizon must stay {shape.horizon} until a fit")
        windows = windows.last(shape.window)
        point, spreads = self._forecast(windows)
        units = self._roughness(windows.targets)
        distances = [self.calibration.distance(level, spreads, units) for level in levels]
        bounds = point + np.sort(distances, axis=0) if levels else []
        return np.array([point, *bounds])[:, :, :horizon]

    def _forecast(self, windows: Windows) -> tuple[Array, Array]:
        """(windows, horizon, targets), and the distances from it to the network's quantiles."""
        if self.shape.steps == self.shape.horizon:
            return self._one_pass(windows)
        steps = []
        for _ in range(self.shape.horizon):
            steps.append(self._one_pass(windows)[0])
            targets = np.concatenate([windows.targets[:, 1:], steps[-1]], axis=1)
            windows = windows._replace(targets=targets, future=windows.future[:, 1:])
        return np.concatenate(steps, axis=1), np.empty(0)

    def _one_pass(self, windows: Windows) -> tuple[Array, Array]:
        shape, count = self.shape, len(windows.targets)
        scaled, centre, spread = scale(windows.targets, shape.season)
        future = np.nan_to_num(windows.future)
        if not shape.future:
            future = np.empty((count, shape.window + shape.steps, 0), np.float32)
        future = future[:, : shape.window + shape.steps]
        known = np.concatenate([scaled, np.nan_to_num(windows.past)], axis=2)
        moving = np.concatenate([np.pad(known, [(0, 0), (0, shape.steps), (0, 0)]), future], axis=2)
        before = patch(moving[:, : shape.window], shape.patch_size, front=True)
        after = patch(moving[:, shape.window :], shape.patch_size)
        tokens = np.pad(np.concatenate([before, after], 1), [(0, 0), (0, 0), (0, shape.static + 1)])
        tokens[:, :, before.shape[2] : -1] = np.nan_to_num(windows.static)[:, None]
        tokens[:, before.shape[1] :, -1] = 1
        outputs = self.network(tokens)[0][:, before.shape[1] :]
        heads = outputs.reshape(count, after.shape[1] * shape.patch_size, shape.targets, -1)
        heads = heads[:, : shape.steps]
        point = heads[..., 0]
        if self.linear is not None:
            effect = future @ self.linear[1]
            effect -= effect[:, : shape.window].mean(axis=1, keepdims=True)
            rest = windows._replace(targets=scaled - effect[:, : shape.window])
            linear = Linear(self.linear[0], shape.window, shape.season).forecast_scaled(rest)
            point = self.weight * point + (1 - self.weight) * (linear + effect[:, shape.window :])
        return centre + spread * point, (heads[..., 1:] - heads[..., :1]) * spread[..., None]

    def _roughness(self, history: Array) -> Array:
        """How much each window defies the best of three naive forecasts: (windows, 1, targets)."""
        shape = self.shape
        history = fill(history, shape.season)
        lags = {1, shape.season if shape.window >= 2 * shape.season else 1}
        changes = [(history[:, lag:] - history[:, :-lag]).std(axis=1) for lag in lags]
        spread = history.std(axis=1)
        return np.asarray(np.maximum(np.min([spread, *changes], axis=0), 0.01 * spread))[:, None]


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """The options and fitted attributes of such a file, as today's forecaster holds them."""
    shape, (tails, spans, form) = Shape(*fields.pop("shape_")), fields["history_"]
    check_count("the window and horizon", shape.window + shape.horizon, maximum=spans[0].shape[1])
    check_count("the patch size", shape.patch_size, maximum=fields["model_"].input_size or 0)
    # A span is a window and a horizon of targets, then of past, future and static covariates.
    edges = np.cumsum([shape.targets, shape.past, shape.future])
    targets = np.concatenate([own[:, : shape.window, : shape.targets] for own in spans])
    firsts = np.stack([own[0, : shape.window] for own in spans]).astype(np.float32)
    _, past, future, static = np.split(firsts, edges, axis=2)
    panel = Panel.assemble(
        np.concatenate(targets), np.full(len(spans), shape.window), np.array([*map(len, spans)]),
        np.concatenate(past), np.concatenate(future), static[:, -1],
    )  # fmt: skip
    legacy = tuple(shape), fields.pop("linear_"), fields.pop("calibration_")
    dropped = [*DROPPED, *(name for name, old in OLD_DEFAULTS.items() if fields[name] == old)]
    return {name: value for name, value in fields.items() if name not in dropped} | {
        "fine_tuned_": True,
        "legacy_": legacy,
        "history_": (tails, tuple(panel), form),
        "window_": shape.window,
        "seasons_": (shape.season,) * (shape.season > 1),
    }
