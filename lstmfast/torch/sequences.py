"""How a call's sequences are laid out, and how they become the padded batch that layers take."""

import numpy as np
import torch
from torch import Tensor

from ..checks import Array, live_steps
from .tensors import are_plain, as_array

# A packed batch is not padded if that would multiply it by more than this and make it this large.
MOST_PADDING = 16
MOST_PADDED_NUMBERS = 1 << 24


class Padded:
    """(time, batch, features), every sequence to the end."""

    lengths: Array | None = None
    batch_sizes: Tensor | None = None

    def pad(self, array: Array) -> Array:
        return array

    def unpad(self, array: Array) -> Array:
        return array


class Packed(Padded):
    """(rows, features): each step's live sequences in turn, longest first."""

    def __init__(self, batch_sizes: Tensor) -> None:
        sizes = as_array(batch_sizes)
        live = live_steps(sizes, sizes[0])
        self.batch_sizes, self.lengths = batch_sizes, live.sum(axis=0)
        self._shape, self._rows = live.shape, np.flatnonzero(live)

    def pad(self, array: Array) -> Array:
        # Layers never read the padding.
        padded = np.empty((*self._shape, array.shape[1]), array.dtype)
        padded.reshape(-1, array.shape[1])[self._rows] = array
        return padded

    def unpad(self, array: Array) -> Array:
        return array.reshape(-1, array.shape[2]).take(self._rows, axis=0)


def can_pad(batch_sizes: Tensor, rows: int, width: int) -> bool:
    """Whether these describe `rows` packed rows, which padding would not blow up."""
    if not are_plain([batch_sizes], torch.int64):
        return False
    sizes = as_array(batch_sizes)
    if sizes.ndim != 1 or sizes.sum() != rows or sizes[-1] < 1 or (sizes[1:] > sizes[:-1]).any():
        return False
    padded_rows = len(sizes) * int(sizes[0])
    return padded_rows <= max(MOST_PADDING * rows, MOST_PADDED_NUMBERS // width)
