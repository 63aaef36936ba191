"""Seasonal profiles: what earlier cycles say about each phase of a season."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...checks import Array
from .smoothing import average, trailing_mean

# How many profiles the first season gives, and both together.
FIRST_PROFILES, PROFILES = 6, 10


class Profile(NamedTuple):
    """Arrays are (series, time), and each step holds only what was known by then."""

    season: int
    # The usual deviation from the trend at each step's phase, and its mean over the last cycle.
    deviations: Array
    centre: Array
    # Multiplies the deviations, if they are shares of the level.
    level: Array | None = None
    # How many steps a smoothed profile lags behind its phase.
    delay: int = 0
    # The profile of a shorter season, which was smoothed out of this one.
    inner: Profile | None = None

    def ahead(self, cutoffs: slice, steps: Array) -> Array:
        """The effect `steps` (series, cutoffs, count) after each cutoff."""
        rows, length = self.deviations.shape
        latest = np.arange(length)[cutoffs, None] - (-steps - self.delay) % self.season
        effect: Array = self.deviations.take(latest + length * np.arange(rows)[:, None, None])
        effect -= self.centre[:, cutoffs, None]
        if self.level is not None:
            effect *= self.level[:, cutoffs, None]
        return effect if self.inner is None else effect + self.inner.ahead(cutoffs, steps)

    def expected(self) -> Array:
        """The effect at each step, as seen one step earlier. The first cycle explains itself."""
        time = np.arange(self.deviations.shape[1])
        source, before = time + self.delay, np.maximum(time - 1, 0)
        source[source >= self.season] -= self.season
        effect: Array = self.deviations[:, source] - self.centre[:, before]
        if self.level is not None:
            effect *= self.level[:, before]
        return effect if self.inner is None else effect + self.inner.expected()


def find_profiles(
    values: Array, sizes: Array, seasons: tuple[int, ...], known: int
) -> list[Profile]:
    """Profiles with short and long memories: additive, multiplicative and smoothed.

    `sizes` are the values' distances from zero. The first `known` steps precede every cutoff.
    """
    found: list[Profile] = []
    for season in seasons:
        trend = trailing_mean(values, season)
        if known >= 2 * season:
            # Without its slope, a trend in the first cycle would pass for a seasonal shape.
            slope = (trend[:, 2 * season - 1] - trend[:, season - 1])[:, None] / season
            trend[:, :season] += slope * np.arange(1 - season, 1, dtype=values.dtype)
        deviations, level = values - trend, trailing_mean(sizes, season)
        shares = deviations / np.maximum(level, 0.1 * np.abs(deviations) / season + 1e-20)
        if not found:
            width = season // 12 * 2 + 1 if season >= 12 else min(season - 1, 3)
            found += [_profile(deviations, season, memory) for memory in (1, 3, 16)]
            found += [_profile(shares, season, memory, level) for memory in (3, 16)]
            found.append(_profile(deviations, season, 8, width=width))
        else:
            width = seasons[0] * max(season // seasons[0] // 12, 1)
            found += [_profile(deviations, season, memory) for memory in (1, 5)]
            found.append(_profile(shares, season, 5, level))
            found.append(_profile(deviations, season, 8, width=width)._replace(inner=found[2]))
    return found


def _profile(
    deviations: Array, season: int, memory: int, level: Array | None = None, width: int = 1
) -> Profile:
    usual = average(deviations, memory, lag=season)
    if width > 1:
        usual = trailing_mean(usual, width)
    return Profile(season, usual, trailing_mean(usual, season), level, width // 2)
