"""The lengths of the cycles in a panel of series, from the peaks in their spectra."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter
from scipy.special import logsumexp

from ...checks import Array, check_count
from ..base import count_or_auto
from .holes import fill
from .inputs import within
from .panel import Panel
from .regimes import level_with_the_present
from .wild import find_wild

# Any length up to LONGEST can be found. Those of calendars need less evidence, and fewer cycles.
LONGEST, LONGEST_GIVEN = 512, 1_000_000
USUAL = (4, 5, 7, 12, 24, 48, 52, 96, 144, 168, 288, 336, 365, 672, 1008, 1440, 2016)
EXAMINED_SERIES, EXAMINED_STEPS, HARMONICS = 200, 8192, 28
# The logarithm of the odds that a length needs, if it is a usual one and if not.
USUAL_EVIDENCE, OTHER_EVIDENCE = 1.5, 8.0
# How many times as high as its surroundings a peak may be.
PEAKS = np.array([4.0, 20.0, 300.0])
SHARES = (0.1, 0.3, 0.9)
# In a panel, a part of the best period is preferred if it has this share of its evidence.
PART_SHARE = 0.85


def check_seasons(given: Any) -> tuple[int, ...] | None:
    """Shortest first and without 1, or None for "auto"."""
    if isinstance(given, str) or not np.iterable(given):
        season = count_or_auto("season", given, 0)
        given = [season] if season else None
    if given is None:
        return None
    seasons = sorted(
        {check_count("season", season, maximum=LONGEST_GIVEN) for season in given} - {1}
    )
    if len(seasons) > 2:
        raise ValueError(f"season must be one length or two, got {given!r}")
    return tuple(seasons)


def choose_seasons(panel: Panel, calendar: tuple[int, ...]) -> tuple[int, ...]:
    """The calendar's, unless there is none, or the data clearly has an unrelated cycle."""
    tracks = np.arange(len(panel.lengths))
    tracks = np.random.default_rng(0).permutation(tracks)[
        : EXAMINED_SERIES // panel.targets.shape[1] + 1
    ]
    series, peaks = [], []
    for start, length in zip(panel.starts[tracks], panel.lengths[tracks], strict=True):
        rows = panel.targets[start : start + length][-EXAMINED_STEPS:].T
        rows = level_with_the_present(rows, ())
        for values, wild in zip(rows, find_wild(rows, ()), strict=True):
            peaks.append(_season_of_peaks(values, wild))
            series.append(values if peaks[-1] else np.where(wild, np.nan, values))
    found = find_seasons(series[:EXAMINED_SERIES], strict=bool(calendar))
    # Two or three peaks are too few for a spectrum.
    found = found or statistics.mode(peaks)
    calendar = tuple(season for season in calendar if season > 1)

    def is_foreign(season: int) -> bool:
        ratios = [max(season, own) / min(season, own) for own in calendar]
        return all(abs(ratio - round(ratio)) > 0.04 for ratio in ratios)

    seasons = found if not calendar or (found and all(map(is_foreign, found))) else calendar
    return within(seasons, int(panel.lengths.max())) or seasons[:1]


def default_window(seasons: tuple[int, ...]) -> int:
    """As much history as the network has learnt to use."""
    longest = max(seasons, default=26)
    return min(12 * longest + 200, max(3000, 3 * longest))


def find_seasons(series: Sequence[Array], strict: bool = False) -> tuple[int, ...]:
    """None, one or two, shortest first, that these (time,) arrays share.

    If `strict`, the usual lengths need as much evidence as any other.
    """
    spectra = [found for values in series if (found := _spectrum(values)) is not None]
    if not spectra:
        return ()
    lengths = np.array([length for length, _ in spectra])
    periods, frequencies, chances = _candidates(int(lengths.max()) // 2)
    usual = np.isin(periods, USUAL)
    # (series, periods, harmonics): how much likelier each harmonic makes its period.
    bins = [np.rint(frequencies * 2 * (len(odds) - 1)).astype(int) for _, odds in spectra]
    odds = np.stack([odds[own] for (_, odds), own in zip(spectra, bins, strict=True)])
    odds[lengths[:, None] < periods * np.where(usual, 2, 3)] = 1
    # A harmonic is a peak by chance, and then in a small or a large share of the series.
    shares = SHARES if len(odds) > 1 else (1.0,)
    pooled = logsumexp([np.log(1 - share + share * odds).sum(axis=0) for share in shares], axis=0)
    with np.errstate(divide="ignore"):
        evidence = np.logaddexp(np.log(1 - chances), np.log(chances / len(shares)) + pooled)
    needed = np.where(usual & (not strict), USUAL_EVIDENCE, OTHER_EVIDENCE) * len(odds) ** 0.3

    def margins(harmonics: Array | bool) -> Array:
        return np.asarray((evidence * harmonics).sum(axis=1) - needed)

    first = margins(True)
    if first.max() <= 0:
        return ()
    best = int(periods[first.argmax()])
    # A multiple of a season explains all that the season does, so its parts are tried too.
    parts = [part for part in range(2, best // 2 + 1) if best % part == 0 and part <= LONGEST]
    if best <= 24 and (len(odds) > 1 or lengths.max() < 16 * best):
        # Half a year or a quarter would lose what only some cycles or series show.
        parts = [part for part in parts if part == 12]
    totals = first + needed
    enough = PART_SHARE * totals[first.argmax()] if len(odds) > 1 else totals[first.argmax()] - 1
    best = next((part for part in parts if totals[part - 2] > enough), best)
    heights = np.log(odds[:, periods.searchsorted(best)]).mean(axis=0)
    contrasts = {
        best // ratio: heights[ratio - 1 :: ratio][:3].mean() - heights[: 3 * ratio].mean()
        for ratio in range(5, HARMONICS // 2)
        if best % ratio == 0 and best // ratio >= 7 and first[best // ratio - 2] > 0
    }
    if best > 52 and contrasts and max(contrasts.values()) > 1:
        # The peaks of a day stand out among those of its week.
        return max(contrasts, key=contrasts.__getitem__), best
    distances = np.abs(frequencies * best - np.rint(frequencies * best)) / best
    second = margins(distances > 1.5 / np.median(lengths)) - OTHER_EVIDENCE / 2
    second[(periods < 5 * best) & (5 * periods > best)] = 0
    if len(odds) > 1 or (second[usual] > 0).any():
        # In a large panel, the faintest bump in the spectra would count.
        second[~usual & (periods % best > 0)] = 0
        second[~usual & (second < (1 - PART_SHARE) * first.max())] = 0
    return tuple(sorted({best, int(periods[second.argmax()])})) if second.max() > 0 else (best,)


def whole_cycles(seasons: tuple[int, ...]) -> tuple[int, ...]:
    """A long season as a whole number of short ones, if it nearly is: a year as 52 weeks."""
    if len(seasons) < 2:
        return seasons
    short, long = seasons
    nearest = round(long / short) * short
    return short, nearest if abs(nearest - long) < 0.02 * long else long


def _season_of_peaks(values: Array, wild: Array) -> tuple[int, ...]:
    """The distance between the wild values, if one comes in every cycle of that length."""
    if len(places := np.flatnonzero(wild)) < 2:
        return ()
    season = int(places[1] - places[0])
    is_regular = np.array_equal(places, np.arange(places[0] % season, len(values), season))
    if is_regular and (season in USUAL or len(places) > 2):
        return () if find_wild(values[None], (season,))[0, places].any() else (season,)
    return ()


@functools.lru_cache(maxsize=8)
def _candidates(longest: int) -> tuple[Array, Array, Array]:
    """The periods, their harmonics' frequencies, and the chance that each of those is a peak."""
    periods = np.array([*range(2, LONGEST + 1), *(usual for usual in USUAL if usual > LONGEST)])
    periods, harmonics = periods[periods <= longest], np.arange(1, HARMONICS + 1)
    frequencies = harmonics / periods[:, None]
    chances = (frequencies <= 0.5) * 0.85 / harmonics**0.7
    return periods, frequencies.clip(max=0.5), chances.astype(np.float32)


def _spectrum(values: Array) -> tuple[int, Array] | None:
    """A series' length, and the odds of a peak at each frequency from 0 to a half."""
    if len(present := np.flatnonzero(~np.isnan(values))) < 8:
        return None
    values = values[present[0] : present[-1] + 1][-EXAMINED_STEPS:]
    moves = np.diff(fill(values[None, :, None], 1).ravel())
    moves -= np.median(moves)
    if not (size := np.abs(moves).mean()) > 1e-14 * np.abs(values[-1]):
        return None
    moves = (moves / size).clip(-8, 8)
    # The ends are tapered, or a strong peak would leak all over the spectrum.
    edge = np.minimum(np.arange(len(moves)), np.arange(len(moves))[::-1]) + 0.5
    taper = np.sin(np.pi / 2 * np.minimum(edge / (0.06 * len(moves)), 1)) ** 2
    power = np.abs(np.fft.rfft((moves - moves.mean()) * taper, 8 * len(moves))) ** 2
    coarse = median_filter(power[4::8], int(np.clip(len(moves) // 6, 9, 31)) | 1, mode="reflect")
    ground = np.interp(np.arange(len(power)), np.arange(4, len(power), 8), coarse) / np.log(2)
    heights = np.minimum(power / (ground + 1e-9 * power.mean()), 200)
    # The flank of a peak is no peak.
    heights *= (power / (maximum_filter1d(power, 25, mode="mirror") + 1e-300)) ** 3
    # The ground is itself an estimate, so chance has a heavier tail than an exponential's.
    peaks = PEAKS[:, None]
    odds = (((1 + heights / 5) / (1 + heights / (5 * peaks))) ** 6 / peaks).mean(axis=0)
    return len(values), odds.astype(np.float32)
