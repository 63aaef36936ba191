"""A loss as the loop uses it: on a minibatch, with the weight that it has in an epoch's mean."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from .. import losses
from ..checks import Array, check_choice
from ..layers import Layer, Seq2Seq
from .samples import Minibatch

Loss: TypeAlias = str | Callable[..., tuple[Any, Any]]
NAMES = ("mse", "mae", "huber", "quantile", "cross_entropy", "binary_cross_entropy", "ctc")


class Objective:
    def __init__(self, model: Layer, loss: Loss) -> None:
        self.function = (
            loss if callable(loss) else getattr(losses, check_choice("loss", loss, NAMES))
        )
        self.per_step = not model.pools
        self.batch_first = model.batch_first or model.pools
        # Such a loss scores whole target sequences, of lengths that are not those of x.
        self.unaligned = "target_lengths" in inspect.signature(self.function).parameters
        # Such a model reads its targets too, and has an output for each of their labels.
        self.decoder = model if isinstance(model, Seq2Seq) else None
        if self.decoder and (self.unaligned or not (callable(loss) or loss == "cross_entropy")):
            raise ValueError(
                f'loss must be "cross_entropy" or a function like it for a Seq2Seq, got {loss!r}'
            )

    def model_options(self, batch: Minibatch) -> dict[str, Any]:
        """What the model takes from a minibatch besides x and its lengths."""
        if self.decoder:
            own = {"targets": batch.y, "target_lengths": batch.target_lengths}
            return own | {"resets": batch.resets}
        return {"resets": batch.resets}

    def count(self, batch: Minibatch) -> int:
        """The targets that are not padding."""
        if self.unaligned:
            return len(batch.y)
        if self.per_step and batch.lengths is not None:
            return int(batch.lengths.sum()) * math.prod(batch.y.shape[2:])
        return int(batch.y.size)

    def __call__(self, outputs: Array, batch: Minibatch) -> tuple[float, Array, float]:
        """The mean loss, its gradient, and the total weight of the targets."""
        if self.decoder:
            labels, counts = self.decoder.labels(batch.y, batch.target_lengths)
            batch = batch._replace(y=labels, lengths=counts)
        # A custom loss need only take the options that its data has.
        options: dict[str, Any] = {} if self.batch_first else {"batch_first": False}
        weight: float = self.count(batch)
        shape, lengths = batch.y.shape, None
        if self.per_step and batch.lengths is not None:
            lengths = options["lengths"] = batch.lengths
        if self.unaligned:
            options["target_lengths"] = batch.target_lengths
            shape, lengths = shape[:1], None
        if batch.sample_weight is not None and weight:
            options["sample_weight"] = batch.sample_weight
            each = losses.target_weights(shape, lengths, batch.sample_weight, self.batch_first)
            assert each is not None
            weight = float(each.mean()) * math.prod(shape)
        if not weight:
            return 0.0, outputs, 0

        result = self.function(outputs, batch.y, **options)
        if not (isinstance(result, tuple) and len(result) == 2 and result[1] is not None):
            raise TypeError(f"loss must return (loss, gradient), got {result!r:.60}")
        loss = float(result[0])
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        return loss, result[1], weight
