"""What the network learns from: many cutoffs in each series, and a few leads after each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...checks import Array
from .features import LARGEST, Features, Leads
from .network import LEVELS, Gradients, Network, first_read

# The steps that the encoder reads in one batch, and the leads that follow each cutoff.
BATCH_STEPS, LEADS = 2560, 3
# Evens out the sizes of the levels' gradients.
LEVEL_WEIGHTS = (0.5 / np.sqrt(LEVELS * (1 - LEVELS)) / len(LEVELS)).astype(np.float32)
# Errors count relative to the network's own spread, but never to less than this many units.
LEAST_SPREAD = 0.2
# Of the gradient that would lift a quantile from below zero, where it is clipped anyway.
LEAK = np.float32(0.1)
# The mean's error is squared up to this many deviations, which only the rarest values exceed.
HUBER, MEAN_WEIGHT = 4, 0.15


class Lesson(NamedTuple):
    steps: Array
    cutoffs: slice
    leads: Leads
    # (series, cutoffs, count), in units from the baseline: what came, and the least that could.
    goals: Array
    floors: Array
    # 0 where nothing came.
    weights: Array

    @classmethod
    def of(cls, features: Features, steps: Array, leads: Leads, actual: Array) -> Lesson:
        """The cutoffs are the last steps. `actual` goes on beyond them, with NaN where missing."""
        cutoffs = slice(-leads.steps.shape[1], None)
        rows, times = np.arange(len(actual)), np.arange(features.y.shape[1])[cutoffs]
        came = actual[rows[:, None, None], times[:, None] + leads.steps.astype(int)]
        logged = features.logged[..., None]
        came = np.where(logged, np.log(np.where(came > 0, came, np.nan)), came)
        usable = (features.has_varied & (features.present > 0))[:, cutoffs, None] & ~np.isnan(came)
        unit = np.where(leads.unit > 0, leads.unit, 1)
        goals = np.where(usable, (came - leads.baseline) / unit, 0)
        bounded = features.never_negative[:, cutoffs, None] & (came >= 0) & ~logged
        floors = np.where(bounded, -leads.baseline / unit, -np.inf)
        goals, floors = (x.clip(-LARGEST, LARGEST).astype(np.float32) for x in (goals, floors))
        return cls(steps, cutoffs, leads, goals, floors, usable.astype(np.float32))

    def learn(
        self, network: Network, rng: np.random.Generator, precision: str | None = None
    ) -> tuple[float, Gradients]:
        """Huber's loss for the mean and the pinball loss for the quantiles, and their gradients."""
        forecast, spread, backward = network.forward(
            self.steps, self.cutoffs, self.leads, rng, precision
        )
        weights = self.weights / max(float(self.weights.sum()), 1)
        quantiles, goals, floors = forecast[..., 1:], self.goals[..., None], self.floors[..., None]
        clipped = np.maximum(quantiles, floors)
        pinball = ((clipped > goals) - LEVELS.astype(np.float32)) * LEVEL_WEIGHTS
        # The loss is reported on a scale that the network cannot move.
        losses = np.einsum("...q,...q->...", pinball, clipped - goals) / self.leads.steps**0.3
        pinball *= (weights / (spread + LEAST_SPREAD))[..., None]
        pinball[quantiles < floors] *= LEAK

        deviation = np.abs(clipped[..., -1] - clipped[..., 0]) / 5 + LEAST_SPREAD
        errors = ((forecast[..., 0] - self.goals) / deviation).clip(-HUBER, HUBER)
        huber = MEAN_WEIGHT * weights * errors / deviation
        gradients = backward(np.concatenate([huber[..., None], pinball], axis=-1))
        return float((np.log1p(losses) * weights).sum()), gradients


def earliest_cutoff(length: int, seasons: tuple[int, ...]) -> int:
    """How many steps of a window precede all its cutoffs: enough to show its seasons."""
    first, longest = first_read(length), max(seasons, default=1)
    # The encoder has then read a good part of what it will read.
    known = first + (length - first) // (3 if first else 4)
    cycles = 2 * longest if length >= 3 * longest else int(1.25 * longest) + 1
    return min(max(known, cycles if cycles < length else 2), length)


def draw_leads(rows: int, cutoffs: int, horizon: int, rng: np.random.Generator) -> Array:
    """Near leads come a little more often than far ones."""
    steps: Array = 1 + (horizon * rng.random((rows, cutoffs, LEADS)) ** 1.25).astype(int)
    return steps
