"""A ConvLSTM's work, and the seeded arrays that both contestants get."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from bench.cases.recurrent import Arrays, Work


class FrameShape(NamedTuple):
    batch: int
    time: int
    side: int
    channels: int
    hidden: int
    kernel: int
    layers: int = 1


@dataclass(frozen=True)
class FrameCase(Work):
    """Next-frame prediction. "train" is forward, squared error, and backward to every weight."""

    shape: FrameShape
    mode: str
    builder: ClassVar = "frame_variants"

    def __str__(self) -> str:
        return f"{self.mode} convlstm {','.join(map(str, self.shape))}"

    def frames(self) -> np.ndarray:
        """The inputs and the targets: (2, batch, time, side, side, channels)."""
        batch, time, side, channels = self.shape[:4]
        return np.random.default_rng(0).random((2, batch, time, side, side, channels), np.float32)

    def weights(self) -> Arrays:
        channels, hidden, kernel, layers = self.shape[3:]
        shapes = {"1.weight": (channels, hidden, kernel, kernel), "1.bias": (channels,)}
        for level in range(layers):
            inputs = hidden if level else channels
            shapes[f"0.weight_ih_l{level}"] = (4 * hidden, inputs, kernel, kernel)
            shapes[f"0.weight_hh_l{level}"] = (4 * hidden, hidden, kernel, kernel)
            shapes[f"0.bias_l{level}"] = (4 * hidden,)
        rng, bound = np.random.default_rng(1), hidden**-0.5 / kernel
        return {k: rng.uniform(-bound, bound, s).astype(np.float32) for k, s in shapes.items()}
