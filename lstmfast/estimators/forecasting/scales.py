"""A positive series is forecast twice: as it is, and by its logarithm, in which shares are sums."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from ...checks import Array
from .network import LEVELS, NORMAL
from .panel import Windows

# Where the 20 and 80% and the 5 and 95% quantiles stand in a forecast, after its mean.
INNER, OUTER = (1 + LEVELS.searchsorted([low, high]) for low, high in [(0.2, 0.8), (0.05, 0.95)])
# A forecast's weight falls with this power of its interval's width.
DECISIVENESS = 5
# Keeps exponentials, and their sums, within double precision.
LARGEST_LOGARITHM = 700


def is_positive(windows: Windows) -> Array:
    """For each window, whether all its targets are above zero and expected to stay there."""
    return np.asarray(~((windows.targets <= 0).any(axis=1) | windows.signed).any(axis=1))


def combine(plain: Array, logarithms: Array) -> Array:
    """Of two (..., 1 + LEVELS) forecasts, the one that is surer of a step counts more there."""
    grown = np.exp(logarithms.clip(max=LARGEST_LOGARITHM))
    # The mean of a log-normal law lies above the exponential of its logarithm's mean.
    deviation = np.diff(logarithms[..., INNER]) / np.diff(NORMAL[INNER - 1])
    grown[..., :1] *= np.exp(np.minimum(deviation, 1.5) ** 2 / 2)
    tiny = np.finfo(float).tiny
    widths = [np.log(np.diff(one[..., OUTER]) + tiny) for one in (plain, grown)]
    share = expit(DECISIVENESS * (widths[0] - widths[1]))
    # A constant has no width on either scale, and would come back from its logarithm rounded.
    return np.asarray(plain + share * (deviation > 0) * (grown - plain))
