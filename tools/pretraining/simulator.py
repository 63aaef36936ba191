"""Random time series of the kinds that people forecast. No real series goes into them.

Each is a sum of a trend, noise and seasons, which then becomes an amount, a count or a signed
quantity. Every series draws its own settings, and a whole batch is made at once.
"""

from typing import Any

import numpy as np

from lstmfast.checks import Array
from lstmfast.estimators.forecasting.smoothing import accumulate


class Simulator:
    """Makes `count` series of `length` steps.

    `pace` is roughly the steps in which a trend moves as much as a yearly series' does in one.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        count: int,
        length: int,
        seasons: tuple[int, ...],
        pace: float,
    ) -> None:
        self.rng, self.shape, self.seasons, self.pace = rng, (count, length), seasons, pace
        self.time = np.arange(length)
        # Series from meters and sensors: their seasons are strong, and their trends are weak.
        self.is_fast = pace > 12

    def series(self) -> Array:
        noisy = self.chance(0.55 if self.pace < 2 else 0.8)
        noise_size = noisy * self.scale(0.25, 4 * min(self.pace, 60) ** 0.75)
        irregular = np.hypot(1, noise_size)
        volatility = np.exp(
            self.wander(self.scale(3, 60)) * self.uniform(0, 0.6) * self.chance(0.5)
        )
        trend, steepness = self.trend(volatility, irregular)
        rest = noise_size * volatility * self.noise() + irregular * self.events()
        swing = irregular * self.scale(0.25, 70 if self.is_fast else 8)
        swing *= np.where(self.chance(0.15), self.scale(1.5, 5), 1)
        swing *= np.where(self.chance(0.03), self.scale(3, 300), 1)
        swing *= self.chance(0.88 if len(self.seasons) > 1 else 0.7) * bool(self.seasons)
        trend, rest = self.smooth(trend, rest)
        if self.seasons:
            rest += swing * self.seasonal(irregular / np.maximum(swing, irregular))
        span = min(self.pace, self.shape[1] / 8)
        usual_move = np.sqrt(span + (steepness * span) ** 2 / 2 + noise_size**2 + swing**2 / 3)
        return self.observe(trend / usual_move, rest / usual_move)

    def trend(self, volatility: Array, irregular: Array) -> tuple[Array, Array]:
        """A random walk with steps of about 1, slopes and slow cycles; and the slopes' size."""
        moves = self.shocks() * volatility
        moves = accumulate(moves, self.uniform(0, 0.85) * self.chance(0.4))
        moves += self.rare(self.scale(0.004, 0.04) * self.chance(0.35)) * self.scale(2, 10)
        reverting = self.chance(0.6 if self.is_fast else 0.38)
        level = accumulate(moves, 1 - reverting / self.scale(2, 15 * self.pace**0.6))

        size = self.scale(0.3, 1.8) * np.where(self.chance(0.2), self.scale(1.5, 6), 1)
        size *= self.pace**-0.5 * self.chance(0.45 if self.is_fast else 0.88)
        size *= np.where(self.chance(0.02), self.scale(3, 100), 1)
        # Calm series mostly grow. Noisy ones, such as a product's sales, decline as often.
        drift = self.rng.normal(0.85 / irregular**0.7, 0.7)
        memory = self.scale(1.2, 15) * self.pace**0.85
        gradual = self.wander(memory) * self.uniform(0.1, 0.9) * self.chance(0.65)
        # At each break, the slope is drawn again.
        breaks = self.rng.random(self.shape) < self.chance(0.45) / (self.scale(6, 30) * self.pace)
        latest = np.maximum.accumulate(breaks * self.time, axis=1)
        drawn = np.take_along_axis(self.rng.normal(0.1, 0.7, self.shape), latest, axis=1)
        slope = np.where(latest > 0, drawn + 0.3 * drift, drift) + gradual
        # Growth often slows, as a market fills.
        slope *= np.exp(-self.time * self.chance(0.25) / (self.scale(8, 60) * self.pace))
        # Slumps are steeper than the growth between them.
        mood = self.wander(self.scale(1, 3) * self.pace**0.5)
        mood = accumulate(mood, 1 - 1 / self.pace**0.7) / self.pace**0.6
        slope -= np.maximum(mood - 0.9, 0) * self.scale(2, 7) * self.chance(0.5)
        slope = np.where(self.chance(0.08), drift, slope)

        period = self.scale(3.5, 14) * np.where(self.chance(0.7), self.pace, self.scale(1, 6))
        damping = np.exp(-1 / (period * self.scale(0.3, 6)))
        cycle = accumulate(
            self.shocks().astype(np.complex64), damping * np.exp(2j * np.pi / period)
        )
        cycle_size = self.chance(0.3) * self.scale(0.3, 2.5)
        return level + (size * slope).cumsum(axis=1) + cycle_size * cycle.real, size

    def noise(self) -> Array:
        shocks = self.shocks()
        skew = self.uniform(-0.1, 0.3) * self.chance(0.3)
        shocks += skew * (np.minimum(shocks**2, 16) - 1)
        memory = self.uniform(-0.3, 0.9) * self.chance(0.45)
        if self.is_fast:
            # Weather and moods last for hours, and change smoothly.
            lasting = 1 - 1 / self.scale(3, 60)
            memory = np.where(self.chance(0.35), lasting, memory)
            inertia = self.uniform(0.2, 0.8) * self.chance(0.3)
            shocks = accumulate(shocks, inertia) * (1 - inertia) ** 0.75
        return np.asarray(accumulate(shocks, memory) * np.sqrt(1 - memory**2))

    def smooth(self, trend: Array, rest: Array) -> tuple[Array, Array]:
        """Some series are published as running means or fitted curves, and bend slowly."""
        parts, rows = np.stack([trend, rest]), self.chance(0.07)[:, 0]
        keep = 1 - 1 / self.scale(1.3, 2 + min(self.pace, 12) / 2)[rows]
        for _ in range(3 * rows.any()):
            first = parts[:, rows, :1]
            parts[:, rows] = first + accumulate(parts[:, rows] - first, keep) * (1 - keep)
        return parts[0], parts[1]

    def events(self) -> Array:
        """Wild values, and bursts that die away."""
        jolts = self.rare(self.scale(0.004, 0.05) * self.chance(0.3)) * self.scale(2, 9)
        jolts = np.where(self.chance(0.4), np.abs(jolts), jolts)
        return accumulate(jolts, self.uniform(0.3, 0.92) * self.chance(0.35))

    def seasonal(self, noise_share: Array) -> Array:
        """Of size about 1. Shapes change the more slowly, the less noise there is beside them."""
        short, long = self.seasons[0], self.seasons[-1]
        effect = self.cycle(short)
        if long > short:
            smooth = long > 12 * short
            if smooth:
                outer = self.cycle(long, smoothness=self.uniform(0.8, 2.5)) * self.scale(0.3, 4)
                effect = effect * self.chance(0.75)
            else:
                # Days differ in level, and some, such as weekends, also in shape.
                days = (self.time + self.rng.integers(long, size=noise_share.shape)) // short
                days %= max(long // short, 2)
                resting = (days < self.rng.integers(1, 3, noise_share.shape)) * self.scale(
                    0.15, 1.2
                )
                holidays = self.rng.random((self.shape[0], self.shape[1] // short + 1)) < 0.03
                resting += (
                    holidays[:, self.time // short] * self.chance(0.25) * (resting == 0) * 0.6
                )
                other = self.cycle(short) * self.uniform(0, 0.8) - effect * self.uniform(0, 0.8)
                outer = resting * (other + self.rng.normal(-0.7, 0.8, noise_share.shape))
                outer = accumulate(outer, 0.5) / 2 + self.cycle(long) * self.scale(0.02, 0.4)
            effect = effect + outer * self.chance(0.75)
        change = self.scale(0.05, 0.7) * noise_share**0.5
        effect *= np.exp(self.wander(short * self.scale(1, 20)) * change * self.chance(0.6))
        # Each phase also drifts by itself, from one cycle to the next.
        keep = 1 - 1 / self.scale(1.5, 30)
        nudges = self.wander(1 + self.chance(0.6) * self.scale(0.02, 0.3) * short)
        drifting = accumulate(nudges, keep, short) * self.scale(0.1, 0.9) * noise_share
        return np.asarray(effect + drifting * self.chance(0.55))

    def cycle(self, season: int, smoothness: Array | None = None) -> Array:
        """One repeating shape for each series: waves, plateaus or peaks."""
        count = self.shape[0]
        if smoothness is None:
            smoothness = self.uniform(0, 1.8) if season <= 12 else self.uniform(0.6, 2.2)
        harmonics = np.arange(1, season // 2 + 1)
        spectrum = np.zeros((count, len(harmonics) + 1), complex)
        spectrum[:, 1:] = self.rng.normal(size=(count, len(harmonics), 2)) @ [1, 1j]
        spectrum[:, 1:] *= np.maximum(harmonics, self.uniform(1, 2.5)) ** -smoothness
        shape = _standardise(np.fft.irfft(spectrum, season))
        shape = np.where(self.chance(0.2), np.tanh(2 * shape), shape)
        shape = np.where(self.chance(0.25), np.exp(shape * self.uniform(-1, 1.6)), shape)
        # A year is no whole number of weeks or days, and some cycles only nearly keep time.
        slip = self.chance(0.5 if season in (52, 364) else 0.04) * self.uniform(-0.002, 0.005)
        phases = (self.time * (1 - slip) + 0.5).astype(int) % season
        return np.take_along_axis(_standardise(shape), phases, axis=1)

    def observe(self, trend: Array, rest: Array) -> Array:
        """From parts whose usual move is about 1 together, to what is written down."""
        size = self.scale(0.015, 0.3)
        slow, fast = (trend - trend[:, :1]) * size, rest * size
        # Growth compounds in some series, but less and less as they grow.
        power = np.where(self.chance(0.4), self.uniform(0.02, 0.2), self.uniform(0.3, 1))
        power = np.where(self.chance(0.3), 1, power)
        level = _positive(1 + power * slow) ** (1 / power)
        factor = np.where(self.chance(0.3), np.exp(fast.clip(-4, 4)), _positive(1 + fast))
        # Visitors and traffic are many times as high at a peak as in a trough.
        steep = np.exp((rest * self.scale(0.2, 1.2)).clip(-4, 4))
        is_steep = self.chance((0.25 if self.is_fast else 0.1) if self.seasons else 0.03)
        factor = np.where(is_steep, steep, factor)
        values = np.where(self.chance(0.7) | is_steep, level * factor, _positive(level + fast))

        kind = self.uniform(0, 1)
        signed = trend - trend[:, :1] + rest + self.uniform(-3, 3)
        values = np.where(kind < (0.2 if self.is_fast else 0.06), signed, values)
        values = np.where(kind < (0.05 if self.is_fast else 0.01), np.maximum(signed, 0), values)
        # A reading is lost and written as 0, or is counted twice.
        glitches = self.rare(self.scale(0.002, 0.02) * self.chance(0.02))
        values *= 1 + np.sign(glitches)
        counted = np.flatnonzero(kind > (0.98 if self.pace < 2 else 0.87))
        if len(counted):
            own = Simulator(self.rng, len(counted), self.shape[1], self.seasons, self.pace)
            values[counted] = own.counts(level[counted].clip(0.1, 5) * factor[counted])
        return values

    def counts(self, rates: Array) -> Array:
        """Sales and visits: from one in many steps to dozens in each, singly or in lumps."""
        rates = rates * np.where(self.chance(0.6), self.scale(0.06, 1.2), self.scale(1, 30))
        rates *= np.exp(self.wander(self.scale(5, 80)) * self.uniform(0, 0.8) * self.chance(0.5))
        # Products are launched, and fade.
        length = self.shape[1]
        rates *= self.time >= self.uniform(0, 0.6 * length) * self.chance(0.08)
        age = np.maximum(self.time - self.uniform(-0.3 * length, length), 0)
        rates *= np.exp(-age * self.chance(0.35) / self.scale(0.1 * length, length))
        evenness = self.scale(0.5, 30)
        orders = self.rng.poisson(rates * self.rng.gamma(evenness, 1 / evenness, self.shape))
        sizes = np.exp(self.rng.normal(size=self.shape) * self.uniform(0, 0.7)) * self.scale(1, 12)
        return np.asarray(np.where(self.chance(0.35), np.ceil(orders * sizes), orders))

    def holes(self) -> Array:
        """True where a value is missing: here and there, or in runs."""
        scattered = self.rng.random(self.shape) < self.scale(0.01, 0.3) * self.chance(0.05)
        start, width = self.uniform(0, self.shape[1]), self.scale(2, max(self.shape[1] / 5, 3))
        missing = scattered | (np.abs(self.time - start) < width / 2 * self.chance(0.04))
        missing[:, :2] = False
        return np.asarray(missing)

    def shocks(self) -> Array:
        """Independent, of size about 1, and heavy-tailed in some series."""
        normal = self.rng.standard_normal((2, *self.shape), np.float32)
        tails = (self.uniform(0.15, 0.6) * self.chance(0.55)).astype(np.float32)
        return np.asarray(normal[0] * np.exp(tails * normal[1] - tails**2 / 2))

    def wander(self, memory: Array) -> Array:
        """Of size 1, and slow to change over `memory` steps."""
        keep = 1 - 1 / memory
        moves = self.rng.standard_normal(self.shape, np.float32)
        moves[:, 1:] *= np.sqrt(1 - keep**2)
        return accumulate(moves, keep)

    def rare(self, rate: Array) -> Array:
        happens = self.rng.random(self.shape, np.float32) < rate
        sizes = np.zeros(self.shape, np.float32)
        sizes[happens] = self.rng.normal(size=happens.sum())
        return sizes

    def uniform(self, low: Any, high: Any) -> Array:
        return self.rng.uniform(low, high, (self.shape[0], 1))

    def scale(self, low: float, high: float) -> Array:
        """Uniform in its logarithm."""
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def chance(self, probability: float) -> Array:
        return self.uniform(0, 1) < probability


def _standardise(shapes: Array) -> Array:
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    return np.asarray(centred / (centred.std(axis=1, keepdims=True) + 1e-9))


def _positive(values: Array) -> Array:
    """Large values as they are, and the others bent to stay above 0."""
    return np.asarray((values + np.sqrt(values**2 + 0.02)) / 2)
