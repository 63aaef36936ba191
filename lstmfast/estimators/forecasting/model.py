"""A trained forecaster as a function of spans."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...layers import Dense, Layer
from .intervals import WEIGHTS, Errors, roughness
from .linear import predict_linear
from .objective import Objective
from .windows import Panel, Shape, from_tokens, scale, thin, to_tokens

# The most windows that set the blend or the intervals.
SCORED_WINDOWS = 4096
# Over one horizon, two equally good forecasts differ by about this share of their loss.
LUCK = 0.25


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
        """The weight with the least loss, shrunk as far as its gain could be luck."""
        totals = np.zeros(len(WEIGHTS))
        for spans, deviations in panel.spans(thin(cutoffs, SCORED_WINDOWS)):
            scaled = scale(spans, self.shape)
            goals = objective.goals(spans, deviations, scaled)
            heads, linear = self._parts(scaled.x)
            blends = (linear + weight * (heads[..., 0] - linear) for weight in WEIGHTS)
            means = [objective.point_loss(blend, goals)[0] for blend in blends]
            totals += goals[..., 1].sum() * np.array(means)
        gain = 1 - totals.min() / totals[0] if totals[0] else 0
        evidence = (gain / LUCK) ** 2 * max(len(cutoffs) / self.shape.steps, 1)
        return round(float(WEIGHTS[totals.argmin()] * evidence / (1 + evidence)), 2)

    def errors(self, panel: Panel, cutoffs: Array) -> Errors:
        errors, spreads = [], []
        for spans, _ in panel.spans(thin(cutoffs, SCORED_WINDOWS)):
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
