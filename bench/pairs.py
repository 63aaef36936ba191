"""The work of the Seq2Seq benchmark: a saved model, and batches of sources and targets."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from bench.cases import Arrays, Work

BEAM_WIDTH = 5


@dataclass(frozen=True)
class PairsCase(Work):
    """A call goes through all the pairs. "train" is forward, loss, backward and Adam's update."""

    mode: Literal["train", "beam"]
    model_file: str
    pairs_file: str  # An .npz file of x, lengths, y and target_lengths.
    batch_size: int
    count: int
    max_length: int

    builder: ClassVar = "seq2seq_variants"

    def batches(self) -> list[Arrays]:
        """Each is cut to its own longest source and target."""
        with np.load(self.pairs_file) as stored:
            arrays = dict(stored)
        batches = []
        for first in range(0, self.count, self.batch_size):
            own = {name: array[first : first + self.batch_size] for name, array in arrays.items()}
            own["x"] = own["x"][:, : own["lengths"].max()].copy()
            own["y"] = own["y"][:, : own["target_lengths"].max()].copy()
            batches.append(own)
        return batches
