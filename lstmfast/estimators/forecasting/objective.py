"""What the network learns from: batches of scaled windows, and the loss over their horizons."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ... import losses
from ...checks import Array
from .windows import Panel, Scaled, Shape, from_tokens, scale, to_tokens

LOSSES = ("mae", "mse", "huber", "smape")


class Objective:
    """The first head is the point forecast; each other one is a quantile."""

    def __init__(self, loss: str, quantiles: Sequence[float], shape: Shape) -> None:
        self.loss, self.quantiles, self.shape = loss, list(quantiles), shape

    def goals(self, spans: Array, deviations: Array, scaled: Scaled) -> Array:
        """(spans, steps, targets, 3): each scaled target, its weight, and the scaled level of 0."""
        shape = self.shape
        y = scaled.apply(spans[:, shape.window : shape.window + shape.steps, : shape.targets])
        missing = np.isnan(y)
        # Undo the scaling within a series, or its calmest windows would have the largest errors.
        power = {"mse": 2, "smape": 0}.get(self.loss, 1)
        goals = np.empty((*y.shape, 3), np.float32)
        goals[..., 0] = np.where(missing, 0, y)
        goals[..., 1] = ~missing * np.maximum(scaled.scale / deviations, 1e-6) ** power
        goals[..., 2] = scaled.apply(np.zeros(1))
        return goals

    def batches(self, panel: Panel, cutoffs: Array, size: int) -> Iterator[tuple[Array, Array]]:
        for spans, deviations in panel.spans(cutoffs, size):
            scaled = scale(spans, self.shape)
            tokens, goals = to_tokens(scaled.x, self.shape), self.goals(spans, deviations, scaled)
            # `fit` wants targets for each token: a view gives every one the whole horizon's.
            goals = np.broadcast_to(goals[:, None], (*tokens.shape[:2], *goals.shape[1:]))
            for first in range(0, len(spans), size):
                yield tokens[first : first + size], goals[first : first + size]

    def __call__(self, outputs: Array, goals: Array) -> tuple[float, Array]:
        gradient = np.zeros(outputs.shape, outputs.dtype)
        heads, slopes = from_tokens(outputs, self.shape), from_tokens(gradient, self.shape)
        goals = goals[:, 0]
        loss, slopes[..., 0] = self.point_loss(heads[..., 0], goals)
        if self.quantiles:
            more, slopes[..., 1:] = losses.quantile(
                heads[..., 1:], goals[..., 0], quantiles=self.quantiles, sample_weight=goals[..., 1]
            )
            loss += more
        return loss, gradient

    def point_loss(self, forecast: Array, goals: Array) -> tuple[float, Array]:
        y, weights, zero = goals[..., 0], goals[..., 1], goals[..., 2]
        if self.loss != "smape":
            result: tuple[float, Array] = getattr(losses, self.loss)(
                forecast, y, sample_weight=weights
            )
            return result
        error, size = forecast - y, np.abs(forecast - zero) + np.abs(y - zero) + 1e-3
        share, weights = np.abs(error) / size, weights * (2 / max(weights.sum(), 1))
        slope = (np.sign(error) - share * np.sign(forecast - zero)) / size
        return float((weights * share).sum()), weights * slope
