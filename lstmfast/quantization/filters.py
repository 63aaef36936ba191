"""Banks of filters, which need more digits than other matrices.

Each of their outputs reads one narrow band of the input. Rounding spreads the error of the loudest
band over all of them, which drowns the quiet ones.
"""

from __future__ import annotations

import numpy as np

from ..checks import Array

# A narrow row has nearly all of its energy in this share of its places.
BAND_SHARE, ENERGY_SHARE = 1 / 6, 0.9
SAMPLED_ROWS = 64


def selects_inputs(matrix: Array) -> bool:
    """As the triangles of a mel scale do, on a spectrum."""
    return _is_narrow(_sample(matrix) ** 2)


def selects_frequencies(matrix: Array) -> bool:
    """As a Fourier basis or band-pass filters do, on a waveform."""
    return _is_narrow(np.abs(np.fft.rfft(_sample(matrix))) ** 2)


def _sample(matrix: Array) -> Array:
    return matrix[:: -(-len(matrix) // SAMPLED_ROWS)].astype(np.float64)


@np.errstate(all="ignore")
def _is_narrow(energies: Array) -> bool:
    """Whether most rows are, of those that are not zero."""
    sums = np.cumsum(np.pad(energies, [(0, 0), (1, 0)]), axis=1)
    sums, width = sums[sums[:, -1] > 0], max(int(energies.shape[1] * BAND_SHARE), 1)
    in_best_band = (sums[:, width:] - sums[:, :-width]).max(axis=1)
    return bool(2 * (in_best_band > ENERGY_SHARE * sums[:, -1]).sum() > len(sums))
