"""The work of a Seq2Seq: a seeded model, and batches of sources and targets."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from bench.cases.recurrent import Arrays, Work

BEAM_WIDTH = 5
_EMBEDDING = 64


@dataclass(frozen=True)
class PairsCase(Work):
    """A call goes through all the pairs. "train" is forward, loss, backward and Adam's update."""

    mode: Literal["train", "beam"]
    attention: str | None
    count: int
    longest: int
    tokens: int
    hidden: int  # Of each direction of the encoder. The decoder has twice as many units.
    one_by_one: bool = False

    builder: ClassVar = "seq2seq_variants"

    def model(self) -> Any:
        """No hypothesis ends before the longest target does."""
        import lstmfast as lf  # Only here, so that the peers' other cases do not load it.

        rng = np.random.default_rng(0)
        encoder = lf.Sequential(
            lf.Embedding(self.tokens, _EMBEDDING, seed=rng),
            lf.LSTM(_EMBEDDING, self.hidden, 2, bidirectional=True, seed=rng),
        )
        decoder = lf.LSTM(_EMBEDDING, 2 * self.hidden, seed=rng)
        model = lf.Seq2Seq(encoder, decoder, self.tokens, attention=self.attention, seed=rng)
        weights = model.parameters()
        ends_late = weights["output_bias"] - 10 * (np.arange(self.tokens + 1) == model.end_token)
        model.load_parameters(weights | {"output_bias": ends_late})
        return model

    def batches(self) -> list[Arrays]:
        """Each is as long as its own longest source and target."""
        rng, size = np.random.default_rng(1), 1 if self.one_by_one else self.count
        shape = (self.count // size, 2, size)
        return [
            {
                "x": rng.integers(self.tokens, size=(size, lengths.max())),
                "lengths": lengths,
                "y": rng.integers(self.tokens, size=(size, target_lengths.max())),
                "target_lengths": target_lengths,
            }
            for lengths, target_lengths in rng.integers(self.longest // 4, self.longest, shape) + 1
        ]

    def __str__(self) -> str:
        sizes = f"{self.count} × {self.longest}, {self.tokens} tokens, {2 * self.hidden} units"
        return f"{self.mode}{' one by one' * self.one_by_one} {self.attention or 'plain'} {sizes}"
