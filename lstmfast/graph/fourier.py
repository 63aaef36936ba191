"""Discrete Fourier transforms, as one product with a table of sines and cosines."""

from __future__ import annotations

import numpy as np

from ..checks import Array
from .moves import reshape, sliced
from .primitives import product
from .values import Memo, Tensor, spend


def transform(x: Tensor, length: int, inverse: bool, onesided: bool, memo: Memo) -> Tensor:
    """Of (…, points, parts), with one part for real numbers and two for complex ones.

    Points are cut or padded with zeros to suit `length`. With `onesided`, the spectrum has only
    the frequencies from zero up, and the signal is real.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or x.dtype.kind != "f" or length < 1:
        raise ValueError(f"cannot take a transform of {length} points of {x.dtype} {x.shape}")
    x = sliced(x, {-2: slice(length // 2 + 1 if inverse and onesided else length)})
    *outer, points, parts = x.shape
    settings = points, parts, length, inverse, onesided, x.dtype
    table = memo.made((), lambda: _table(*settings), settings)
    y = product(reshape(x, (*outer, 1, points * parts)), table.reshape(1, points * parts, -1))
    return reshape(y, (*outer, *table.shape[2:]))


def _table(
    points: int, parts: int, length: int, inverse: bool, onesided: bool, dtype: np.dtype[np.generic]
) -> Array:
    """(points, their parts, results, their parts): the transform of each input that is 1 alone."""
    spend((points + 1) * parts * length, is_known=True)
    units = np.eye(points)[:, None] * np.array([[1], [1j]])[:parts]
    if inverse and onesided:
        return np.fft.irfft(units, length)[..., None].astype(dtype)
    results = (np.fft.ifft if inverse else np.fft.fft)(units, length)
    results = results[..., : length // 2 + 1] if onesided else results
    return np.stack([results.real, results.imag], -1).astype(dtype)
