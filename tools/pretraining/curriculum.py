"""Which seasons, history lengths and horizons each batch of simulated series has."""

from typing import NamedTuple

import numpy as np

from lstmfast.estimators.forecasting.inputs import follow
from lstmfast.estimators.forecasting.lessons import BATCH_STEPS, Lesson, draw_leads, earliest_cutoff
from lstmfast.estimators.forecasting.network import first_read

from .simulator import Simulator

SINGLE_SEASONS = (2, 3, 5, 6, 7, 7, 7, 7, 13, 24, 24, 24, 26, 48, 52, 52, 52, 52, 96)
DOUBLE_SEASONS = (
    (24, 168), (24, 168), (24, 168), (24, 168), (48, 336), (48, 336), (96, 672), (12, 84),
    (10, 50), (7, 364), (7, 364), (5, 260), (7, 28), (60, 1440),
)  # fmt: skip


class Setting(NamedTuple):
    seasons: tuple[int, ...]
    pace: float
    length: int
    horizon: int


def draw_setting(rng: np.random.Generator) -> Setting:
    def between(low: float, high: float) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    kind = rng.choice(7, p=[0.11, 0.08, 0.15, 0.31, 0.12, 0.04, 0.19])
    if kind == 0:
        return Setting((), 1, between(12, 60), between(6, 10))
    if kind == 1:
        length = between(20, 600)
        return Setting((), between(max(length / 30, 2), 150), length, between(8, length))
    if kind == 2:
        return Setting((4,), 4, between(16, 130), between(8, 16))
    if kind == 3:
        return Setting((12,), 12, between(30, 330) - 10, between(16, 30))
    if kind == 6:
        short, long = DOUBLE_SEASONS[rng.integers(len(DOUBLE_SEASONS))]
        length = between(1.4 * long + 32, max(min(10 * long, 3000), 2.5 * long))
        return Setting(
            (short, long), between(50, 2000), length, between(short + 12, 8 * short + 100)
        )
    season = int(rng.choice(SINGLE_SEASONS)) if kind == 4 else between(8, 400)
    length = between(1.5 * season + 16, min(12 * season + 200, 2000))
    pace = between(season, 10 * season + 100) if season != 52 else 52
    return Setting((season,), pace, length, between(season / 3 + 10, 2 * season + 50))


def draw_lesson(rng: np.random.Generator) -> Lesson:
    seasons, pace, length, horizon = draw_setting(rng)
    first, known = first_read(length), earliest_cutoff(length, seasons)
    count = BATCH_STEPS // (length - first)
    simulator = Simulator(rng, count, length + horizon, seasons, pace)
    actual = simulator.series()
    actual[simulator.holes()] = np.nan
    logged = ~(actual[:, :length] <= 0).any(axis=1) & (rng.random(count) < 0.35)
    features = follow(actual[:, :length], seasons, known, logged)
    ahead = draw_leads(count, length - known + 1, horizon, rng)
    leads = features.leads(slice(known - 1, None), ahead)
    return Lesson.of(features, features.steps(first), leads, actual)
