"""A trained forecaster as a function of spans."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...layers import Dense, Layer
from .intervals import WEIGHTS, Errors, roughness
from .linear import predict_linear
from .objective import Objective
from .windows import Panel, Shape, from_tokens, scale, to_tokens


class Blend(NamedTuple):
    """`weight` × the network's forecast + the rest × the linear one."""

    network: Layer
    linear: tuple[Dense, Array] | None
    weight: float
    shape: Shape

    def forecast(self, spans: Array) -> tuple[Array, Array]:
        """(spans, horizon, targets), and the distances from it to the network's quantiles."""
        shape = self.shape
        if shape.steps == shape.horizon:
            scaled = scale(spans, shape)
            heads, linear = self._parts(scaled.x)
            point = linear + self.weight * (heads[..., 0] - linear)
            spreads = (heads[..., 1:] - heads[..., :1]) * scaled.scale[..., None]
            return scaled.centre + scaled.scale * point, spreads
        spans, once = spans.copy(), self._replace(shape=shape._replace(horizon=1))
        ahead = spans[:, shape.window :, : shape.targets]
        for step in range(shape.horizon):
            ahead[:, step] = once.forecast(spans[:, step:])[0][:, 0]
        return ahead, np.empty((*ahead.shape, 0))

    def best_weight(self, objective: Objective, panel: Panel, cutoffs: Array) -> float:
        totals = np.zeros(len(WEIGHTS))
        for spans, deviations in panel.spans(cutoffs):
            scaled = scale(spans, self.shape)
            goals = objective.goals(spans, deviations, scaled)
            heads, linear = self._parts(scaled.x)
            blends = (linear + weight * (heads[..., 0] - linear) for weight in WEIGHTS)
            means = [objective.point_loss(blend, goals)[0] for blend in blends]
            totals += goals[..., 1].sum() * np.array(means)
        return round(float(WEIGHTS[totals.argmin()]), 2)

    def errors(self, panel: Panel, cutoffs: Array) -> Errors:
        errors, spreads = [], []
        for spans, _ in panel.spans(cutoffs):
            point, spread = self.forecast(spans)
            units = roughness(spans, self.shape)
            units[units == 0] = np.nan
            errors.append((spans[:, self.shape.window :, : self.shape.targets] - point) / units)
            spreads.append(np.nan_to_num(spread / units[..., None]))
        return Errors(np.concatenate(errors), np.concatenate(spreads))

    def _parts(self, x: Array) -> tuple[Array, Array]:
        heads = from_tokens(self.network(to_tokens(x, self.shape))[0], self.shape)
        if self.linear is None:
            return heads, heads[..., 0]
        return heads, predict_linear(self.linear, x, self.shape)
