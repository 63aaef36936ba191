"""What the network reads: running levels, slopes and seasonal effects, in units of recent error.

Nothing at a step depends on a later one, apart from the first `known` steps among themselves. So
one pass over a series serves every cutoff after those, which makes training cheap.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from ...checks import Array
from .profiles import PROFILES, find_profiles
from .smoothing import average, changes, trailing_mean

# The memories of the running levels, in steps.
MEMORIES = (2, 5, 14, 50, 400)
STEP_FEATURES, LEAD_FEATURES, TERMS = 57, 40, 45
# No feature or term is larger than this many units.
LARGEST = 1e4
# Keeps a constant series from dividing by zero.
TINY = np.float32(1e-12)


class Leads(NamedTuple):
    """For some steps after each cutoff. Arrays end with the axes (series, cutoffs, count)."""

    # What the network's head reads, along the first axis.
    features: Array
    # Corrections to the baseline, along the first axis, which the network weighs. In units.
    terms: Array
    # The last value with the change of season since, and the size of a usual error. As the values.
    baseline: Array
    unit: Array
    steps: Array


class Features:
    """Of (series, time) values without holes. `present` is False where a hole was filled.

    The first `known` steps, which precede every cutoff, must hold more than a cycle of each season.
    The rows that are `logged` hold the logarithms of a positive series.
    """

    def __init__(
        self, values: Array, present: Array, seasons: tuple[int, ...], known: int, logged: Array
    ) -> None:
        # Single precision is enough once the series starts at 0 and has a range of 1.
        self.origin, self.range = values[:, :1], np.ptp(values, axis=1, keepdims=True)
        divisor = np.where(self.range > 0, self.range, np.inf)
        y = ((values - self.origin) / divisor).astype(np.float32)
        self.logged = logged[:, None]
        # A logarithm's changes are already relative to the level, so its zero is put 1 below it.
        self.zero = np.where(self.logged, y - 1 / divisor, -self.origin / divisor).astype(y.dtype)
        self.seasons, self.y, self.present = seasons, y, present.astype(np.float32)
        self.is_zero = ((values == 0) & ~self.logged).astype(np.float32)
        self.never_negative = np.logical_and.accumulate(values >= 0, axis=1) | self.logged
        self.cycle_means = [trailing_mean(y, season) for season in seasons]
        self.profiles = find_profiles(y, np.abs(y - self.zero), seasons, known)

        # The first of these is no season at all.
        self.effects = np.stack([np.zeros_like(y), *(p.expected() for p in self.profiles)])
        self._weigh_profiles()
        self.effect = (self.weights * self.effects).sum(axis=0)
        self.adjusted = y - self.effect
        self._measure_errors()
        self._follow_levels()

    def steps(self, first: int) -> Array:
        """The encoder's input from step `first` on: (series, time, STEP_FEATURES)."""
        part = np.s_[..., first:]
        unit, adjusted = self.unit[part], self.adjusted[part]
        time = np.arange(1, self.y.shape[1] + 1)
        found = np.zeros((STEP_FEATURES, *unit.shape), np.float32)
        sized = [
            changes(self.y)[part],
            changes(self.adjusted)[part],
            self.effect[part],
            *(level[part] - adjusted for level in self.levels),
            *(slope[part] * reach**0.5 for slope, reach in self.slopes),
            *(self.effects[1:][part] - self.effect[part]),
        ]
        found[: len(sized)] = sized
        found[: len(sized)] = _squash(found[: len(sized)] / unit)
        plain = [
            2 * changes(np.log(self.unit))[part].clip(-2, 2),
            np.log(self.recent_error[part] / unit + 0.02),
            _squash((self.y - self.zero)[part] / unit).clip(-7, 7) / 2,
            _squash((self.levels[2] - self.zero)[part] / unit).clip(-7, 7) / 2,
            self.never_negative[part],
            self.is_zero[part],
            average(self.is_zero, 20)[part],
            changes(self.y)[part] == 0,
            1 - self.present[part],
            np.log(np.minimum(time[part], 4000)) / 2 - 1.5,
            3 / (time[part] + 2),
        ]
        for index, feature in enumerate(plain, 24):
            found[index] = feature
        found[35 : 35 + len(self.weights)] = 3 * self.weights[part]
        found[46] = self.logged
        for index, season, mean in zip((47, 52), self.seasons, self.cycle_means, strict=False):
            found[index] = np.log(min(season, 2000)) / 3
            found[index + 1] = np.minimum(2 * season / time[part], 2)
            found[index + 2] = 1 / season**0.5 * 3
            found[index + 3] = _squash(changes(self.y, season)[part] / unit)
            found[index + 4] = _squash((mean[part] - adjusted) / unit)
        return np.ascontiguousarray(found.transpose(1, 2, 0))

    def leads(self, cutoffs: slice, steps: Array) -> Leads:
        """For `steps` (series, cutoffs, count) after each of the steps `cutoffs`."""
        at, now = np.s_[..., cutoffs, None], np.arange(self.y.shape[1])[cutoffs, None]
        unit, adjusted, ahead = self.unit[at], self.adjusted[at], steps.astype(np.float32)
        effects = np.zeros((len(self.weights), *steps.shape), np.float32)
        for index, profile in enumerate(self.profiles, 1):
            effects[index] = profile.ahead(cutoffs, steps)
        effect = (self.weights[at] * effects).sum(axis=0)
        trends = [slope[at] * (ahead / (1 + ahead / (4 * reach))) for slope, reach in self.slopes]
        height = self.never_negative[at] * np.maximum(adjusted - self.zero[at], 0)
        growth = (trends[2] / (height + 3 * unit)).clip(-1, 1) * self.never_negative[at]

        terms = np.zeros((TERMS, *steps.shape), np.float32)
        shared = [effect, effect * growth, trends[2] * growth, *trends]
        shared += [self.effect[at], np.minimum(height, 2 * unit)]
        shared += [level[at] - adjusted for level in self.levels]
        for index, term in enumerate(shared):
            terms[index] = term
        terms[16] = unit * ahead**0.5
        count = len(self.profiles)
        terms[17 : 17 + count] = effects[1:] - effect
        terms[17 + PROFILES : 17 + PROFILES + count] = self.effects[1:][at] - self.effect[at]
        # The value a cycle earlier, the last cycle's mean, and its rise over the one before.
        for index, season, mean in zip((37, 40), self.seasons, self.cycle_means, strict=False):
            terms[index] = _take(self.y, now - -steps % season) - adjusted - effect
            terms[index + 1] = mean[at] - adjusted
            terms[index + 2] = changes(mean, season)[at] * -(-steps // season)
        # The last change and its bend, which go on for a while in a smooth series.
        rises = changes(self.adjusted)
        terms[43] = rises[at] * (ahead / (1 + ahead / 8))
        terms[44] = changes(rises)[at] * (ahead / (1 + ahead / 4))
        terms /= unit
        terms.clip(-LARGEST, LARGEST, out=terms)

        features = np.zeros((LEAD_FEATURES, *steps.shape), np.float32)
        features[:9] = _squash(terms[:9])
        features[9 : 9 + count] = _squash(terms[17 : 17 + count])
        features[19] = np.log(np.minimum(ahead, 1000)) - 2
        features[20] = 2 / ahead
        features[21] = np.log(np.minimum(ahead / (now + 1), 4)) / 2 + 1
        features[22] = _squash((adjusted + effect - self.zero[at]) / unit).clip(-7, 7) / 2
        features[23] = 2 * growth
        for index, season, errors in zip((24, 28), self.seasons, self.phase_errors, strict=False):
            back = -steps % season
            features[index] = np.cos(back.astype(np.float32) * (2 * np.pi / season))
            features[index + 1] = np.minimum(ahead / season, 3)
            features[index + 2] = np.log(_take(errors, now - back) / unit + 0.05).clip(max=3)
            features[index + 3] = _take(average(self.is_zero, 6, lag=season), now - back)
        features[32:] = _squash(terms[37:])
        origin, size = self.origin[..., None], self.range[..., None]
        return Leads(features, terms, origin + size * (adjusted + effect), size * unit, ahead)

    def _weigh_profiles(self) -> None:
        """Trust each profile as far as it has lately made the series smoother than others did."""
        self.counted = self.present.copy()
        self.counted[:, 0] = 0
        if not self.seasons:
            self.weights = np.ones_like(self.effects)
            return
        longest = self.seasons[-1]
        rests = self.y - self.effects
        # A first cycle explains itself, so it says next to nothing about errors.
        self.counted[:, :longest] *= np.float32(0.02)
        roughness = np.ones_like(rests)
        for lag in (1, max(self.seasons[0] // 3, longest // 6, 2)):
            moves = changes(rests, lag)
            errors = np.abs(moves - average(moves[0], 4 * longest))
            errors = average(errors, max(3 * longest, 30), self.counted) + TINY
            roughness *= errors / errors.min(axis=0)
        weights = (1 / roughness.clip(max=1e3)) ** 4
        self.weights = weights / weights.sum(axis=0)

    def _measure_errors(self) -> None:
        errors = np.abs(changes(self.adjusted))
        self.recent_error = average(errors, 6, self.counted)
        unit = 0.7 * average(errors, 24, self.counted) + 0.3 * average(errors, 200, self.counted)
        # Even a series that repeats exactly needs a unit, and one well above rounding.
        unit += 0.005 * average(np.abs(changes(self.y)), 200)
        self.unit = unit + 1e-5 * np.maximum.accumulate(np.abs(self.y), axis=1) + TINY
        self.has_varied = np.logical_or.accumulate(self.y != 0, axis=1)
        surprises = np.abs(self.adjusted - average(self.adjusted, 4))
        self.phase_errors = [average(surprises, 10, lag=season) for season in self.seasons]

    def _follow_levels(self) -> None:
        """Each slope joins two levels, and comes with the number of steps that it speaks for."""
        time = np.arange(self.y.shape[1], dtype=np.float32)
        self.levels = [average(self.adjusted, memory) for memory in MEMORIES]
        centres = [time, *(average(time, memory) for memory in MEMORIES)]
        points = itertools.pairwise(zip([self.adjusted, *self.levels], centres, strict=True))
        self.slopes = [
            ((newer - older) / np.maximum(late - early, 0.05), memory)
            for ((newer, late), (older, early)), memory in zip(
                points, (1, 3, 8, 20, 50), strict=True
            )
        ]
        drift = (self.adjusted - self.adjusted[:, :1]) / np.maximum(time, 1)
        self.slopes.append((drift, 50))


def _take(values: Array, steps: Array) -> Array:
    """Of (series, time) values, those at the (series, cutoffs, count) steps."""
    taken: Array = values.take(steps + values.shape[1] * np.arange(len(values))[:, None, None])
    return taken


def _squash(values: Array) -> Array:
    """Keeps small values, and takes the logarithm of large ones."""
    squashed: Array = np.copysign(np.log(1 + np.minimum(np.abs(values), LARGEST)), values)
    return squashed
