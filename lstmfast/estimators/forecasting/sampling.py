"""Lessons from the user's own series."""

from __future__ import annotations

import numpy as np

from .inputs import as_rows, follow, read_inputs
from .lessons import BATCH_STEPS, Lesson, draw_leads, earliest_cutoff
from .model import Model
from .network import first_read
from .panel import Cutoffs, Panel
from .scales import is_positive

# With little data, batches shrink to as few steps as this, so that all of them together read each
# value about PASSES times. The network would learn it by heart otherwise.
SMALLEST_BATCH, PASSES = 400, 4


class Lessons:
    """Draws batches of windows that have one length, from series of about the same length."""

    def __init__(self, model: Model, panel: Panel, horizon: int, updates: int) -> None:
        self.model, self.panel, self.horizon = model, panel, horizon
        first, end = panel.observed()
        # The last value can only be forecast.
        self.first, self.sizes = first, np.maximum(end - first - 1, 0)
        self.order = np.argsort(self.sizes, kind="stable")
        self.totals = (self.sizes[self.order] + 1e-9).cumsum()
        values = self.totals[-1] * panel.targets.shape[1]
        self.batch_steps = int(np.clip(PASSES * values / updates, SMALLEST_BATCH, BATCH_STEPS))

    def draw(self, batch_size: int, rng: np.random.Generator) -> Lesson:
        model, horizon, targets = self.model, self.horizon, self.panel.targets.shape[1]
        # A series is drawn as often as it is long. Its companions are at most a quarter longer,
        # unless all are longer than the window.
        size = self.sizes[self.order[self.totals.searchsorted(rng.random() * self.totals[-1])]]
        length = int(np.clip(size * rng.uniform(0.85, 1) + 1, 1, max(min(size, model.window), 1)))
        sizes = self.sizes[self.order]
        most = 1.25 * size if length < model.window else np.inf
        alike = self.order[
            sizes.searchsorted(min(length, size)) : sizes.searchsorted(most, "right")
        ]
        read = length - first_read(length)
        tracks = rng.choice(
            alike, batch_size or np.clip(self.batch_steps // (read * targets), 1, 16 * len(alike))
        )
        spare = np.maximum(self.sizes[tracks] - length, 0)
        cutoffs = Cutoffs(tracks, self.first[tracks] + length + rng.integers(spare + 1))

        windows, effects = model.without_effects(self.panel.cut(cutoffs, length, horizon), horizon)
        after = self.panel.actual(cutoffs, horizon) - effects
        actual = as_rows(np.concatenate([windows.targets, after], axis=1))
        known = earliest_cutoff(length, model.seasons)
        logged = is_positive(windows) & (rng.random(len(tracks)) < 0.5)
        features = follow(actual[:, :length], model.seasons, known, logged.repeat(targets))
        ahead = draw_leads(len(actual), length - known + 1, horizon, rng)
        steps, leads = read_inputs(model.network, features, windows, known, ahead)
        return Lesson.of(features, steps, leads, actual)
