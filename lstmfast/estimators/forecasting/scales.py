"""A positive series is also forecast by its logarithm, which turns factors into sums."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from ...checks import Array
from .network import LEVELS, MEDIAN, NORMAL
from .panel import Windows

# Where the 20 and 80% and the 5 and 95% quantiles stand in a forecast, after its mean.
INNER, OUTER = (1 + LEVELS.searchsorted([low, high]) for low, high in [(0.2, 0.8), (0.05, 0.95)])
# A forecast's weight falls with this power of its interval's width.
DECISIVENESS = 5
# The logarithm's weight fades to nothing as its top quantile goes from the first to the second of
# these distances above its median. Values near zero cause such tails, and they would ruin the mean.
LONG_TAIL = (4, 6)
# Keeps exponentials, and their sums, within double precision.
LARGEST_LOGARITHM = 700


def is_positive(windows: Windows) -> Array:
    """For each window, whether all its targets are above zero and expected to stay there."""
    return np.asarray(~((windows.targets <= 0).any(axis=1) | windows.signed).any(axis=1))


def combine(plain: Array, logarithms: Array, compound: Array | bool = False) -> Array:
    """Of two (..., 1 + LEVELS) forecasts, the one that is surer of a step counts more there.

    Rows that are `compound` take the second alone: the first is narrower only as it falls behind.
    """
    grown = np.exp(logarithms.clip(max=LARGEST_LOGARITHM))
    # The mean of a log-normal law lies above the exponential of its logarithm's mean.
    deviation = np.diff(logarithms[..., INNER]) / np.diff(NORMAL[INNER - 1])
    grown[..., :1] *= np.exp(np.minimum(deviation, 1.5) ** 2 / 2)
    tiny = np.finfo(float).tiny
    widths = [np.log(np.diff(one[..., OUTER]) + tiny) for one in (plain, grown)]
    share = expit(DECISIVENESS * (widths[0] - widths[1]))
    share *= np.interp(logarithms[..., -1:] - logarithms[..., MEDIAN, None], LONG_TAIL, (1, 0))
    # A constant has no width on either scale, and would come back from its logarithm rounded.
    share *= deviation > 0
    share[compound] = 1
    return np.asarray((1 - share) * plain + share * grown)
