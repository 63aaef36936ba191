"""A bank of small untrained LSTMs that read a series at many time scales.

Each gets nine taps around every step, at a spacing of its own, and what its units do is pooled over
time. That gives thousands of features for the cost of one pass, which a linear head can use where
there are too few samples to train such filters.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from .. import ops
from ..checks import Array
from ..layers import LSTM, AveragePool1D, Conv1D, Graph, Layer, Pad1D
from ..symbols.symbol import Symbol
from .holdout import find_overlaps, have_overlaps
from .scaling import WILD
from .sequences import Sequences

BANK_SIZE, UNITS, TAPS = 24, 48, 9
# A shorter series has no scales to tell apart, and more samples train the network well enough.
MIN_STEPS, MAX_SERIES = 16, 20_000
# What is pooled of each unit, and the members that share the jobs for that.
FEATURES, POOLED_TOGETHER = 5, 4
# A member reads about this many steps of a long series.
STEPS = 256
# A member reads at most this many channels, through this many filters.
CHANNELS, FILTERS = 4, 16
# Scales and thresholds come from this many samples, each cut to this many times the mean length.
SAMPLES, LONGEST = 12, 4
# A mean over more steps than this is taken in stages, or its time would grow with length squared.
WIDEST = 32
# A threshold is a steep ramp, so that the features have slopes and round alike in any runtime.
RAMP = 16.0


class Sample(NamedTuple):
    """A symbol, and what it holds for a few of the training samples."""

    symbol: Symbol
    values: Array
    lengths: Array

    def through(self, layer: Layer) -> Sample:
        values = layer(self.values, None, self.lengths)[0]
        return Sample(layer(self.symbol), values, layer.output_lengths(self.lengths))

    @property
    def steps(self) -> Array:
        """(steps, features), without the padding."""
        return np.asarray(self.values[np.arange(self.values.shape[1]) < self.lengths[:, None]])


def gains_from_bank(series: Sequences) -> bool:
    """Not on windows that share steps: leaving one of those out would say nothing of new data."""
    if series.lengths.mean() < MIN_STEPS or len(series) > MAX_SERIES:
        return False
    return not have_overlaps(find_overlaps(series)[0])


def pooled_features(x: Symbol, series: Sequences, members: int, rng: np.random.Generator) -> Symbol:
    """(batch, members × UNITS × FEATURES) of `x`, whose training values are `series`."""
    usual = float(series.lengths.mean())
    values, lengths = _typical_samples(series, math.ceil(LONGEST * usual) + 1, rng)
    # Without its own mean, a series meets no cliff at the zeros around it.
    centred = Sample(
        x - ops.mean(x, axis=1),
        values - (values.sum(axis=1) / lengths[:, None])[:, None].astype(values.dtype),
        lengths,
    )
    # With a zero in front, since ONNX Runtime cannot convolve a series of no steps.
    changes = Sample(_changes(x), np.diff(values, axis=1), lengths - 1).through(Pad1D(1, 0))
    spacings = np.geomspace(1, max((usual - 1) / (TAPS - 1), 1), members).round().astype(int)
    stride, parts = max(round(usual / STEPS), 1), []
    for view, source in enumerate((centred, changes)):
        smoothed, states = {1: source}, []
        for spacing in spacings[view::2].tolist():
            # Steps are averaged before any are skipped, or fine detail would pass for coarse.
            if (width := min(spacing, stride)) not in smoothed:
                smoothed[width] = _smoothed(source, width)
            taps = _taps(values.shape[2], spacing, stride, values.dtype, rng)
            windows = smoothed[width].through(taps)
            states.append(windows.through(_untrained_lstm(windows.steps, rng)))
        for first in range(0, len(states), POOLED_TOGETHER):
            parts += _pools(states[first : first + POOLED_TOGETHER], rng)
    return ops.concatenate(parts)


def with_dtype(bank: Graph, dtype: Any) -> Graph:
    """The same bank in another precision."""
    fields, name = bank._saved_fields(), np.dtype(dtype).name
    layers = {
        key: type(own)(**own.config() | {"dtype": name, "parameters": own.parameters()})
        if own.dtype is not None
        else own
        for key, own in fields["layers"].items()
    }
    return Graph._from_saved_fields(fields | {"layers": layers, "dtype": name})


def kinds_of_features(members: int) -> list[Array]:
    """Masks of the features of the values, of their changes, and of each group of time scales."""
    member = np.argsort(np.arange(members) % 2, kind="stable").repeat(UNITS * FEATURES)
    views, scales = member % 2, member // (2 * POOLED_TOGETHER)
    return [labels == label for labels in (views, scales) for label in np.unique(labels)]


def _typical_samples(
    series: Sequences, longest: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Padded, with their lengths. None has a wild value, which would set every member's scale."""
    series = series[np.flatnonzero(series.lengths > 1)]
    peaks = np.maximum.reduceat(np.abs(series.values).max(axis=1), series.starts)
    limit = WILD * np.quantile(peaks, 0.9, method="lower")
    rows = rng.permutation(np.flatnonzero(peaks <= (limit or np.inf)))[:SAMPLES]
    cut = [series.values[series.starts[row] :][: min(series.lengths[row], longest)] for row in rows]
    chosen = Sequences.from_list(cut)
    return chosen.padded(np.arange(len(rows))), chosen.lengths


def _smoothed(source: Sample, width: int) -> Sample:
    """The mean of about `width` steps around each."""
    reach, channels = min(width, WIDEST), source.values.shape[2]
    mean = source.through(AveragePool1D(reach, stride=1, padding="same"))
    while (taps := min(round(width / reach), WIDEST)) > 1:
        stage = Conv1D(
            channels, channels, taps, dilation=reach, groups=channels, padding="same", bias=False,
            dtype=mean.values.dtype, parameters={"weight": np.full((channels, 1, taps), 1 / taps)},
        )  # fmt: skip
        mean, reach = mean.through(stage), reach * taps
    return mean


def _changes(x: Symbol) -> Symbol:
    return x[:, 1:] - x[:, :-1]


def _taps(
    channels: int, dilation: int, stride: int, dtype: Any, rng: np.random.Generator
) -> Conv1D:
    """Filters whose taps add up to zero, on a few of the channels."""
    count = min(int(2 ** rng.uniform(0, math.log2(min(channels, CHANNELS) + 1))), channels)
    basis = np.kron(np.eye(count), scipy.linalg.helmert(TAPS))
    filters = scipy.linalg.orth(rng.standard_normal((len(basis), FILTERS))).T @ basis
    weight = np.zeros((len(filters), channels, TAPS))
    weight[:, rng.choice(channels, count, replace=False)] = filters.reshape(-1, count, TAPS)
    return Conv1D(
        channels, len(filters), TAPS, stride=stride, dilation=dilation, padding="same", bias=False,
        dtype=dtype, parameters={"weight": weight},
    )  # fmt: skip


def _untrained_lstm(steps: Array, rng: np.random.Generator) -> LSTM:
    """Its inputs drive the gates hard, and it forgets within a few steps."""
    inputs, size = steps.shape[1], float(np.abs(steps).mean(dtype=np.float64))
    bias = rng.normal(0, 0.5, (4, UNITS))
    bias[1] -= 1
    gain = 2.4 / (math.sqrt(inputs) * max(size, 1e-6))
    parameters = {
        "weight_ih_l0": rng.normal(0, gain, (4 * UNITS, inputs)),
        "weight_hh_l0": rng.uniform(-1, 1, (4 * UNITS, UNITS)) / math.sqrt(UNITS),
        "bias_l0": bias.ravel(),
    }
    return LSTM(inputs, UNITS, dtype=steps.dtype, parameters=parameters)


def _pools(states: list[Sample], rng: np.random.Generator) -> list[Symbol]:
    """Each unit's time above two thresholds, its excess over one, its peak, and its unrest."""
    h = ops.concatenate([own.symbol for own in states])
    steps = np.concatenate([own.steps for own in states], axis=1)
    units = np.arange(steps.shape[1])
    first, second = steps[rng.integers(len(steps), size=(2, len(units))), units]
    above = [ops.clip(h * RAMP + (0.5 - RAMP * own), 0, 1) for own in (first, second)]
    return [
        *[ops.mean(own, axis=1) for own in above],
        ops.sqrt(ops.mean(ops.relu(h - second), axis=1) + 1e-3),
        ops.max(h, axis=1),
        ops.mean(ops.abs(_changes(h)), axis=1),
    ]
