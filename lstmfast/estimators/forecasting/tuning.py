"""Fitting to the user's series: each addition is kept only if held-out time shows a gain."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import huber
from tqdm.auto import tqdm

from ...checks import Array
from .course import Course
from .distribution import pinball
from .effects import Effects
from .lessons import HUBER
from .linear import Linear, choose_window, fit_linear
from .model import Model, find_floors
from .network import LEVELS
from .panel import Panel
from .sampling import Lessons

# The most cutoffs that are scored, and the most steps that their windows have together.
SCORED, SCORED_STEPS = 1000, 400_000
# A gain counts if it is this share of the loss, and this many times its standard error.
LEAST_GAIN, SIGNIFICANCE = 0.01, 1.5
# The network's own width counts as this many pieces of evidence.
PRIOR_PIECES = 10
# A gain of this share may belong to its time. Training that has it is trusted by half, and the
# intervals' width needs more to change.
FLEETING_GAIN = 0.02
WEIGHTS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.2, 0.0)


class HeldOut:
    """The last part of each series, which scores models that were fitted without it."""

    def __init__(
        self, panel: Panel, model: Model, horizon: int, fraction: float, rng: np.random.Generator
    ) -> None:
        first, end = panel.observed()
        kept = np.minimum(end - np.ceil(fraction * (end - first)).astype(int), end - 1)
        kept = np.where(kept - first >= 3, kept, panel.lengths)
        self.earlier = panel._replace(lengths=kept)
        steps = min(model.window, int(np.median(panel.lengths))) * panel.targets.shape[1]
        most = int(np.clip(SCORED_STEPS // (steps + horizon), 64, SCORED))
        # Whole horizons are scored where the part is long enough for that.
        latest = np.maximum(end - horizon, np.minimum(kept, end - 1))
        self.cutoffs = panel.sample(kept, latest, most, rng)
        self.panel, self.horizon = panel, horizon
        self.actual = panel.actual(self.cutoffs, horizon)
        # Forecasts whose horizons overlap are one piece of evidence.
        pieces = np.column_stack([self.cutoffs.tracks, self.cutoffs.ends // horizon])
        self.pieces = np.unique(pieces, axis=0, return_inverse=True)[1].ravel()
        self.floors = np.empty((len(self.actual), 1, self.actual.shape[2], 1))
        self.first_parts = self.parts(model)
        # Errors count relative to the width that the first model gave.
        forecast = np.maximum(self.first_parts[0], self.floors)
        units = (forecast[..., -1] - forecast[..., 1]).mean(axis=1, keepdims=True) / 5
        self.scored = ~np.isnan(self.actual) & (units > 0)
        self.units = np.where(units > 0, units, 1)

    def parts(self, model: Model) -> tuple[Array, Array]:
        forecast = np.empty((*self.actual.shape, 1 + len(LEVELS)))
        shift = np.empty_like(self.actual)
        for rows, windows in self.panel.windows(self.cutoffs, model.window, self.horizon):
            forecast[rows], shift[rows] = model.parts(windows, self.horizon)
            self.floors[rows] = find_floors(windows)[..., None]
        return forecast, shift

    def shifts(self, model: Model, forecast: Array) -> Array:
        """The second of `parts`, where the first is known."""
        shift = np.empty_like(self.actual)
        for rows, windows in self.panel.windows(self.cutoffs, model.window, self.horizon):
            shift[rows] = model.parts(windows, self.horizon, forecast[rows])[1]
        return shift

    def losses(self, model: Model, parts: tuple[Array, Array]) -> Array:
        """One for each piece of evidence. The logarithm keeps a few surprises from deciding."""
        errors = self.actual[..., None] - np.maximum(model.blend(*parts), self.floors)
        errors = np.where(self.scored[..., None], errors / self.units[..., None], 0)
        losses = pinball(errors[..., 1:]) + huber(HUBER, errors[..., 0]) / 3
        means = losses.sum(axis=1) / np.maximum(self.scored.sum(axis=1), 1)
        return np.bincount(self.pieces, np.log1p(means / 4).mean(axis=1))

    def trial(self, model: Model, parts: tuple[Array, Array] | None = None) -> Trial:
        """The model with wider or narrower intervals, if that is a gain."""
        model, parts = model._replace(stretch=1.0), parts or self.parts(model)

        def total(logarithm: float) -> float:
            return float(self.losses(model._replace(stretch=np.exp(logarithm)), parts).sum())

        best = minimize_scalar(total, bounds=(-4, 1.5), options={"xatol": 0.03}).x
        losses = self.losses(model, parts)
        # A few calm or stormy horizons say little about the next.
        trust = len(losses) / (len(losses) + PRIOR_PIECES)
        resized = model._replace(stretch=float(np.exp(trust * best)))
        if is_gain(losses, others := self.losses(resized, parts), FLEETING_GAIN):
            return Trial(resized, parts, others)
        return Trial(model, parts, losses)


class Trial(NamedTuple):
    model: Model
    # Its forecasts of the held-out part, as `Model.parts` gives them, and their losses.
    parts: tuple[Array, Array]
    losses: Array


def is_gain(old: Array, new: Array, least: float = LEAST_GAIN) -> bool:
    gains = old - new
    # Where the evidence is little, it cannot say how much it varies by chance.
    error = np.sqrt(((gains - gains.mean()) ** 2).sum() + 0.25**2 * np.mean(old**2))
    return bool(gains.sum() > max(least * old.sum(), SIGNIFICANCE * error))


class Tuner:
    """Tries the future covariates' effects, training and the regression in turn.

    Afterwards `curve` and `held_out_curve` have the losses of the epochs, and `trained` says
    whether their result was kept.
    """

    def __init__(self, panel: Panel, horizon: int, rng: np.random.Generator) -> None:
        self.panel, self.horizon, self.rng = panel, horizon, rng
        self.curve: list[float] = []
        self.held_out_curve: list[float] = []
        self.trained = False

    def tune(
        self,
        model: Model,
        course: Course | None,
        weight: float | None,
        fraction: float,
        refit: bool,
    ) -> Model:
        """`weight` is the network's share of the blend, or None to choose it."""
        held = HeldOut(self.panel, model, self.horizon, fraction, self.rng)
        if not held.scored.any():
            # Nothing can show a gain, so only what was asked for is done.
            if course and course.forced:
                model = model._replace(network=course.start())
                self._train(model, self.panel, course, course.epochs)
                self.trained = True
            if weight not in (None, 1):
                model = self._with_linear(model, self.panel, weight)
            return model

        best = held.trial(model, held.first_parts)

        def consider(other: Trial, forced: bool = False) -> bool:
            nonlocal best
            if taken := forced or is_gain(best.losses, other.losses):
                best = other
            return taken

        if self.panel.future.shape[1]:
            # These stay unless they harm, as the held-out part may lack a rare offer or holiday.
            trial = held.trial(model._replace(effects=Effects.fit(held.earlier, model.season)))
            consider(trial, forced=not is_gain(trial.losses, best.losses))
        if course:
            pupil = best.model._replace(network=course.start())
            pupil = self._train(pupil, held.earlier, course, course.epochs, held)
            before, trial = best.losses.sum(), held.trial(pupil)
            self.trained = consider(trial, course.forced)
            gain = 1 - trial.losses.sum() / max(before, 1e-12)
        if weight != 1 and (linear := self._fit_linear(best.model, held.earlier)):
            model = best.model._replace(linear=linear)
            parts = best.parts[0], held.shifts(model, best.parts[0])
            blends = [
                model._replace(weight=own) for own in (WEIGHTS if weight is None else [weight])
            ]
            blend = min(blends, key=lambda blend: held.losses(blend, parts).sum())
            consider(held.trial(blend, parts), forced=weight is not None)

        model = best.model
        if refit and model.effects:
            model = model._replace(effects=Effects.fit(self.panel, model.season))
        if refit and course and self.trained:
            self._train(model, self.panel, course, max(len(self.curve) // 2, 1), rate=0.5)
        if course and self.trained and not course.forced:
            # A small gain may belong to its time, so the weights move only part of the way.
            model.network.move_towards(course.start(), FLEETING_GAIN / (FLEETING_GAIN + gain))
        if (refit and model.linear) or (weight not in (None, 1) and not model.linear):
            model = self._with_linear(model, self.panel, model.weight if model.linear else weight)
        return model

    def _with_linear(self, model: Model, panel: Panel, weight: float | None) -> Model:
        if (linear := self._fit_linear(model, panel)) is None:
            raise ValueError(
                f"network_weight={weight} needs a regression, and that a series of at least "
                f"{self.horizon + 3} values; leave it at 'auto'"
            )
        return model._replace(linear=linear, weight=float(weight or 0))

    def _fit_linear(self, model: Model, panel: Panel) -> Linear | None:
        if model.effects:
            targets = panel.targets.copy()
            for rows, windows in panel.windows(panel.ends(), len(targets), 0):
                rests = model.without_effects(windows, 0)[0].targets
                for track, rest in zip(rows, rests, strict=True):
                    start, length = panel.starts[track], panel.lengths[track]
                    targets[start : start + length] = rest[-length:]
            panel = panel._replace(targets=targets)
        steps = int(np.median(self.panel.lengths))
        window = min(choose_window(steps, self.horizon, model.seasons), model.window)
        return fit_linear(panel, window, self.horizon, model.season, self.rng)

    def _train(
        self,
        model: Model,
        panel: Panel,
        course: Course,
        epochs: int,
        held: HeldOut | None = None,
        rate: float = 1.0,
    ) -> Model:
        """Trains the network in place. With early stopping, returns a copy of it at its best."""
        updates = epochs * course.steps_per_epoch
        optimizers = [course.optimizer(part, updates) for part in model.network]
        for optimizer in optimizers:
            optimizer.lr_scale = rate
        lessons = Lessons(model, panel, self.horizon, course.epochs * course.steps_per_epoch)
        best, least, stalled = model, np.inf, 0
        for _ in tqdm(range(epochs), unit="epoch", disable=not course.verbose):
            total = 0.0
            for _ in range(course.steps_per_epoch):
                lesson = lessons.draw(course.batch_size, self.rng)
                loss, gradients = lesson.learn(model.network, self.rng, course.precision)
                total += loss / course.steps_per_epoch
                for optimizer, own in zip(optimizers, gradients, strict=True):
                    optimizer.step(own)
            self.curve.append(total)
            if held and course.stop_after:
                total = float(held.losses(model, held.parts(model)).sum() / len(held.actual))
                self.held_out_curve.append(total)
                best = copy.deepcopy(model) if total < least else best
            least, stalled = min(least, total), 0 if total < least else stalled + 1
            if held and 0 < course.stop_after <= stalled:
                break
            if course.halve_after and stalled and stalled % course.halve_after == 0:
                for optimizer in optimizers:
                    optimizer.lr_scale /= 2
        return best
