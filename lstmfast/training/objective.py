"""The losses as the loop uses them: on a window, with the weight that it has in an epoch's mean."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import losses
from ..checks import Array, Arrays, as_floats, check_choice, check_number
from ..layers import CRF, Graph, Layer
from .batches import Targets, Window, by_name, for_each
from .metrics import LOSSES, Metrics, accuracy, measured, read_metrics
from .probabilities import (
    gives_probabilities,
    plain,
    takes_logits,
    through_logits,
)
from .trainees import Trainee

Loss: TypeAlias = str | Callable[..., tuple[Any, ...]]
Losses: TypeAlias = Loss | Mapping[str, Loss | None] | Sequence[Loss | None]
# For each figure of the logs: the sum of its weighted values, and that of their weights.
Sums: TypeAlias = dict[str, list[float]]


class Score(NamedTuple):
    # The mean loss, and its gradients: of the output, and of the weights that the loss reads.
    loss: float
    gradient: Array
    grads: Arrays
    # The targets that are not padding, and their total weight.
    targets: int
    weight: float
    # The metrics by name.
    figures: dict[str, float]


class Head:
    """One output with its loss, that loss's factor in the total, and its metrics."""

    def __init__(
        self, trainee: Trainee, name: str, loss: Loss, factor: float, metrics: Metrics
    ) -> None:
        self.trainee, self.name, self.factor, model = trainee, name, factor, trainee.model
        self.function = (
            loss if callable(loss) else getattr(losses, check_choice("loss", loss, LOSSES))
        )
        self.batch_first = model.batch_first or model.pools
        # Such a loss scores whole target sequences, of lengths that are not those of x.
        self.unaligned = "target_lengths" in inspect.signature(self.function).parameters
        self.metrics = read_metrics(metrics)
        if self.unaligned and any(own.function is None for own in self.metrics.values()):
            raise ValueError("metrics must not have accuracy where the targets are not aligned")
        self._last: Layer | None
        self._prefix, self._last = trainee.last_layer(name) or ("", None)
        scored = self._last if isinstance(model, Graph) else model
        self._score = self.function if scored is None else scored._scorer(self.function)

    @functools.cached_property
    def _has_probabilities(self) -> bool:
        return gives_probabilities(self._last, self.trainee.value_of(self.name))

    def __call__(self, outputs: Array, given: Targets) -> Score:
        y, lengths = self.trainee.model._labels(given.y, given.lengths, given.own_lengths)
        # A custom loss need only take the options that its data has.
        options: dict[str, Any] = {} if self.batch_first else {"batch_first": False}
        shape, targets = y.shape, y.size
        if lengths is not None:
            options["lengths"], targets = lengths, int(lengths.sum()) * math.prod(y.shape[2:])
        if self.unaligned:
            options["target_lengths"] = given.own_lengths
            shape, lengths, targets = shape[:1], None, len(y)
        weight = float(targets)
        if given.weights is not None and weight:
            options["sample_weight"] = given.weights
            each = losses.target_weights(shape, lengths, given.weights, self.batch_first)
            assert each is not None
            weight = float(each.mean()) * math.prod(shape)
        if not weight:
            return Score(0.0, outputs, {}, targets, 0.0, {})

        result = self._on_outputs(self._score)(outputs, y, **options)
        sizes = (2, 3) if self._last is not None and self._last._is_read_by_loss else (2,)
        if not (isinstance(result, tuple) and len(result) in sizes and result[1] is not None):
            raise TypeError(f"loss must return (loss, gradient), got {result!r:.60}")
        loss = float(result[0])
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        own: Arrays = result[2] if len(result) == 3 else {}
        grads = {self._prefix + name: gradient for name, gradient in own.items()}
        figures = {
            name: measured(self._on_outputs(function), outputs, y, options)
            if function
            else self._accuracy(outputs, y, options)
            for name, (function, _) in self.metrics.items()
        }
        return Score(loss, result[1], grads, targets, weight, figures)

    def _on_outputs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if takes_logits(function) and self._has_probabilities:
            return functools.partial(through_logits, function)
        return function

    def _accuracy(self, outputs: Array, y: Array, options: dict[str, Any]) -> float:
        if isinstance(self._last, CRF):
            order = (0, 1) if self.batch_first else (1, 0)
            paths = self._last.decode(outputs.transpose(*order, 2), options.get("lengths"))
            outputs = paths.transpose(order)[..., None] == np.arange(outputs.shape[-1])
        threshold = 0.5 if outputs.ndim < 2 or outputs.shape[-1] == 1 else None
        if plain(self.function) is losses.binary_cross_entropy:
            threshold = 0.5 * self._has_probabilities
        return accuracy(outputs, y, threshold, **options)


class Objective:
    """The sum of the heads' losses, each times its factor."""

    def __init__(
        self, trainee: Trainee, loss: Losses, loss_weights: Any = None, metrics: Any = None
    ) -> None:
        def spread(argument: str, given: Any) -> dict[str, Any]:
            read = by_name if isinstance(given, list | tuple) else for_each
            is_one = isinstance(given, list | tuple) and len(given) == len(trainee.outputs) == 1
            return read(argument, given[0] if is_one else given, trainee.outputs)

        if not (chosen := spread("loss", loss)):
            raise ValueError(f"loss must name a loss for at least one output, got {loss!r:.80}")
        factors = spread("loss_weights", loss_weights)
        wanted = for_each("metrics", metrics, chosen)
        self.heads: dict[str, Head] = {}
        for name, own in chosen.items():
            factor = check_number("loss_weights", factors.get(name, 1), minimum=0)
            self.heads[name] = Head(trainee, name, own, factor, wanted.get(name, ()))
        self.has_several = len(self.heads) > 1
        self._read_by_loss = [
            prefix + name
            for prefix, leaf in trainee.model._leaves()
            if leaf._is_read_by_loss
            for name in leaf.parameters()
        ]

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks, and for a run to resume."""
        functions = {name: head.function for name, head in self.heads.items()}
        return {
            "loss": functions if self.has_several else next(iter(functions.values())),
            "loss_weights": {k: own.factor for k, own in self.heads.items() if own.factor != 1},
            "metrics": [
                self._label(k, name) for k, own in self.heads.items() for name in own.metrics
            ],
        }

    def __call__(self, outputs: Arrays, batch: Window, sums: Sums) -> dict[str, Score]:
        """Each head's score, which it also adds to `sums`."""
        scores = {}
        for name, head in self.heads.items():
            try:
                scores[name] = score = head(outputs[name], batch.targets[name])
            except (ValueError, FloatingPointError) as error:
                if self.has_several:
                    error.args = (f"for the output {name!r}, {error}",)
                raise
            figures = ({"loss": score.loss} if self.has_several else {}) | score.figures
            for figure, value in figures.items():
                own = sums.setdefault(self._label(name, figure), [0.0, 0.0])
                own[:] = own[0] + value * score.weight, own[1] + score.weight
        return scores

    def total(self, scores: Mapping[str, Score]) -> float:
        return sum(self.heads[name].factor * score.loss for name, score in scores.items())

    def logs(self, loss: float, sums: Sums) -> dict[str, float]:
        """Each head's figures are means over its own targets, however those fell into batches."""
        means = {
            name: total / weight if weight else math.nan for name, (total, weight) in sums.items()
        }
        logs = {"loss": loss}
        if self.has_several:
            own = {self._label(name, "loss"): head.factor for name, head in self.heads.items()}
            logs = {"loss": sum(own[k] * means[k] for k in own if sums[k][1])}
            logs |= {name: means[name] for name in own}
        for name, head in self.heads.items():
            for figure, metric in head.metrics.items():
                label = self._label(name, figure)
                logs[label] = metric.finish(means.get(label, math.nan))
        return logs

    def own_gradients(
        self, scores: Mapping[str, Score], scales: Mapping[str, float], frozen: Collection[str]
    ) -> Arrays:
        """Those that come from the losses, and not from backward."""
        found: Arrays = {}
        for name in (name for name in self._read_by_loss if name not in frozen):
            terms = [
                as_floats(name, score.grads[name], None) * scales[head]
                for head, score in scores.items()
                if name in score.grads
            ]
            if terms:
                found[name] = functools.reduce(np.add, terms)
            elif len(scores) == len(self.heads):
                raise ValueError(
                    f"loss gives no gradient for {name!r}, so the CRF would not be trained. "
                    'Make it the last layer and use loss="cross_entropy" or a function that '
                    "returns what CRF.loss does, or list it in frozen"
                )
        return found

    def _label(self, output: str, figure: str) -> str:
        return f"{output}_{figure}" if self.has_several else figure
