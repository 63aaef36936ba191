"""A loss as the loop uses it: on a minibatch, with the weight that it has in an epoch's mean."""

from __future__ import annotations

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

from .. import losses
from ..checks import Array, Arrays, as_floats, check_choice
from ..layers import Activation, Layer, Softmax
from .samples import Minibatch

Loss: TypeAlias = str | Callable[..., tuple[Any, ...]]
NAMES = ("mse", "mae", "huber", "quantile", "cross_entropy", "binary_cross_entropy", "ctc")


class Score(NamedTuple):
    # The mean loss, and its gradients: of the outputs, and of the weights that the loss reads.
    loss: float
    gradient: Array
    grads: Arrays
    # The targets that are not padding, and their total weight.
    targets: int
    weight: float


class Objective:
    def __init__(self, model: Layer, loss: Loss) -> None:
        self.function = (
            loss if callable(loss) else getattr(losses, check_choice("loss", loss, NAMES))
        )
        self.per_step = not model.pools
        self.batch_first = model.batch_first or model.pools
        # Such a loss scores whole target sequences, of lengths that are not those of x.
        self.unaligned = "target_lengths" in inspect.signature(self.function).parameters
        self.model, self._score = model, model._scorer(self.function)
        leaves = model._leaves()
        self._read_by_loss = [
            prefix + name
            for prefix, leaf in leaves
            if leaf._is_read_by_loss
            for name in leaf.parameters()
        ]
        self._last_prefix, last = leaves[-1]
        _warn_of_probabilities(last, self.function)

    def model_options(self, batch: Minibatch) -> dict[str, Any]:
        """What the model takes from a minibatch besides x and its lengths."""
        if self.model.takes_targets:
            own = {"targets": batch.y, "target_lengths": batch.target_lengths}
            return own | {"resets": batch.resets}
        return {"resets": batch.resets}

    def _count(self, batch: Minibatch) -> int:
        """The targets that are not padding."""
        if self.unaligned:
            return len(batch.y)
        if self.per_step and batch.lengths is not None:
            return int(batch.lengths.sum()) * math.prod(batch.y.shape[2:])
        return int(batch.y.size)

    def __call__(self, outputs: Array, batch: Minibatch) -> Score:
        labels, counts = self.model._labels(batch.y, batch.lengths, batch.target_lengths)
        batch = batch if labels is batch.y else batch._replace(y=labels, lengths=counts)
        # A custom loss need only take the options that its data has.
        options: dict[str, Any] = {} if self.batch_first else {"batch_first": False}
        targets = self._count(batch)
        weight = float(targets)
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
            return Score(0.0, outputs, {}, targets, 0.0)

        result = self._score(outputs, batch.y, **options)
        sizes = (2, 3) if self._read_by_loss else (2,)
        if not (isinstance(result, tuple) and len(result) in sizes and result[1] is not None):
            raise TypeError(f"loss must return (loss, gradient), got {result!r:.60}")
        loss = float(result[0])
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        own: Arrays = result[2] if len(result) == 3 else {}
        grads = {self._last_prefix + name: gradient for name, gradient in own.items()}
        return Score(loss, result[1], grads, targets, weight)

    def own_gradients(self, score: Score, frozen: Collection[str]) -> Arrays:
        """Those that come from the loss, and not from backward."""
        names = [name for name in self._read_by_loss if name not in frozen]
        if missing := [name for name in names if name not in score.grads]:
            raise ValueError(
                f"loss gives no gradient for {missing}, so the CRF would not be trained. Make it "
                'the last layer and use loss="cross_entropy" or a function that returns what '
                "CRF.loss does, or list it in frozen"
            )
        return {name: as_floats(name, score.grads[name], None).copy() for name in names}


def _warn_of_probabilities(last: Layer, loss: Callable[..., Any]) -> None:
    """Keras models end in these, and would train badly with nothing to show why."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    if loss not in (losses.cross_entropy, losses.binary_cross_entropy, losses.ctc):
        return
    if (isinstance(last, Softmax) and not last.config()["log"]) or (
        isinstance(last, Activation) and last.config()["activation"] == "sigmoid"
    ):
        warnings.warn(
            f"{loss.__name__} takes logits, but the model ends in {last!r}, which gives "
            "probabilities. Pass Sequential(*model.layers[:-1]), which shares the model's weights",
            stacklevel=5,
        )
