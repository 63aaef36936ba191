"""Discrete Fourier transforms, as products with tables of sines and cosines."""

from __future__ import annotations

import math

import numpy as np

from ..checks import Array
from .moves import move_axis, pad, reshape, sliced
from .primitives import apply, product
from .values import Memo, Tensor, spend

# From this length on, two small products take less time than one large one.
MIN_FACTORED = 256


def transform(x: Tensor, length: int, inverse: bool, onesided: bool, memo: Memo) -> Tensor:
    """Of (…, points, parts), with one part for real numbers and two for complex ones.

    Points are cut or padded with zeros to suit `length`. With `onesided`, the spectrum has only
    the frequencies from zero up, and the signal is real.

    This is one step of Cooley and Tukey's method. The points are laid out in rows. The first
    product transforms each column, and the second joins the columns' results.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or x.dtype.kind != "f" or length < 1:
        raise ValueError(f"cannot take a transform of {length} points of {x.dtype} {x.shape}")
    spend(length, is_known=True)
    gives_real, (*outer, _, parts) = inverse and onesided, x.shape
    count = length // 2 + 1 if onesided and not inverse else length
    x = sliced(x, {-2: slice(length // 2 + 1 if gives_real else length)})
    if gives_real:
        # Each frequency stands for its negative too, unless that is itself.
        shares = 1 + (2 * np.arange(x.shape[-2])[:, None] % length > 0)
        x = apply("multiply", x, shares.astype(x.dtype))
    x = pad(x, [*[(0, 0)] * len(outer), (0, length - x.shape[-2]), (0, 0)])
    limit = math.isqrt(length) if length >= MIN_FACTORED else 1
    columns = next(n for n in range(limit, 0, -1) if length % n == 0)
    rows, turn = length // columns, (2 if inverse else -2) * math.pi / length
    last_parts, scale = 1 if gives_real else 2, 1 / length if inverse else 1

    def tables() -> list[Array]:
        def table(times: Array, frequencies: Array, parts: int, new: int, scale: float) -> Array:
            """(groups, times, parts, frequencies × new parts), from (groups, frequencies)."""
            spend(times.size * frequencies.size * parts * new, is_known=True)
            angles = turn * (times[:, None] * frequencies[:, None] % length)
            cosine, sine = ((scale * f(angles)).astype(x.dtype) for f in (np.cos, np.sin))
            rotation = [[cosine, sine], [-sine, cosine]][:parts]
            whole = np.stack([np.stack(own[:new], -1) for own in rotation], 2)
            return whole.reshape(*whole.shape[:3], -1)

        if columns == 1:
            return [table(np.arange(length), np.arange(count)[None], parts, last_parts, scale)]
        frequencies = np.arange(rows)[:, None] + np.arange(0, count, rows)
        return [
            table(np.arange(0, length, columns), np.arange(rows)[None], parts, 2, 1),
            table(np.arange(columns), frequencies, 2, last_parts, scale),
        ]

    first, *second = memo.made((), tables, (length, parts, inverse, onesided, x.dtype))
    y = product(move_axis(reshape(x, (*outer, 1, rows, columns, parts)), -2, -4), first)
    if not second:
        return reshape(y, (*outer, count, last_parts))
    y = product(move_axis(reshape(y, (*outer, columns, rows, 2)), -2, -3), second[0])
    multiples = -(-count // rows)
    y = move_axis(reshape(y, (*outer, rows, multiples, last_parts)), -2, -3)
    return sliced(reshape(y, (*outer, multiples * rows, last_parts)), {-2: slice(count)})
