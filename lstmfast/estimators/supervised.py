"""How the classifier, the regressor and the tagger are fitted and run."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from .. import losses
from ..checks import Array, check_choice, check_count, check_flag, check_shape
from ..layers import Dense, Dropout, Layer, Sequential
from ..training import Minibatch
from ..training.objective import Loss
from . import rowwise
from .base import count_or_auto
from .custom_losses import Function, over_steps, with_weights
from .prediction import Predictor
from .reading import KINDS
from .sequences import Examples, Sequences

# The options that a warm start cannot change.
ARCHITECTURE = (
    "cell", "hidden_size", "num_layers", "bidirectional", "patch_size", "dropout", "dtype", "views",
    "scale", "embedding_dim", "word_dropout", "rare_word_dropout", "pooling", "crf",
)  # fmt: skip
UPDATES, LEARNING_RATE = 800, 0.01
# Multiply-adds with the inputs in the forward passes of a fit on a small data set.
INPUT_WORK = 2.5e10


class Plan(NamedTuple):
    # Gives an epoch's batches, of which there are so many.
    draw: Callable[[], Iterator[Minibatch]]
    batches: int
    # In a fit with automatic epochs.
    updates: float
    validation: list[Minibatch] | None


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SupervisedEstimator(Predictor):
    """loss: a name from `lstmfast.losses`, or a function like those.
    warm_start: `fit` goes on from the fitted weights and scales, with a new schedule.
    learning_rate: "auto" is 0.01, or 0.004 for a y with a value for each row.
    early_stopping: "auto" is on with `validation_data`, and for a y with a value for each row.
    """

    hidden_size: int = 48
    bidirectional: bool = True
    learning_rate: float | str = "auto"
    weight_decay: float | str = 0.1
    loss: Loss = "cross_entropy"
    early_stopping: bool | str = "auto"
    warm_start: bool = False

    _LOSSES: ClassVar[tuple[str, ...]] = ("cross_entropy",)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        validation_data: Any = None,
    ) -> Self:
        """Train on X and y. Samples count in proportion to `sample_weight`, which is like y.

        groups: like y. Early stopping holds out whole groups, such as the windows of one machine.
        validation_data: (X, y) or (X, y, sample_weight), to score each epoch in place of that.
        """
        self._check_options()
        first = not (self.warm_start and self.__sklearn_is_fitted__())
        if first:
            self._forget()
        rng, held_out = self._generator(), None
        data, groups = self._examples(X, y, sample_weight, groups, first)
        if validation_data is not None:
            held_out = self._validation_examples(validation_data)
        elif self._per_row if self.early_stopping == "auto" else self.early_stopping:
            data, held_out = self._split(data, groups, rng)
        model = self._start(data, rng) if first else self._resume()
        self._optimizer = self._new_optimizer(model, len(data.weights))
        self._run(model, data, held_out, rng, partial=False)
        self._fit_bank(data, held_out, groups, rng)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One epoch at a constant rate, with nothing held out. The first call fixes the scales
        and the vocabulary, and needs all the `classes` where there are any.
        """
        self._check_options()
        first = not self.__sklearn_is_fitted__()
        if first:
            self._forget()
        self._expect_classes(classes, first)
        data, _ = self._examples(X, y, sample_weight, None, first)
        # Each call has its own order and dropout, also with an integer as the seed.
        seeds = int(self._generator().integers(2**63)), 0 if first else self.n_iter_
        rng = np.random.default_rng(seeds)
        model = self._start(data, rng) if first else self._resume()
        # The data has no known end, so it counts as large.
        fresh = self._new_optimizer(model, sys.maxsize)
        if hasattr(self, "_optimizer"):
            fresh.load_state(self._optimizer.state())
        self._optimizer = fresh
        self._run(model, data, None, rng, partial=True)
        return self

    def _fit_bank(
        self, data: Examples, held_out: Examples | None, groups: Any, rng: np.random.Generator
    ) -> None:
        """After the network has been trained on this data."""

    def _check_options(self) -> None:
        super()._check_options()
        check_flag("warm_start", self.warm_start)
        if not callable(self.loss):
            check_choice("loss", self.loss, self._LOSSES)

    def _learning_rate(self) -> float:
        if self.learning_rate == "auto":
            return rowwise.LEARNING_RATE if self._per_row else LEARNING_RATE
        return super()._learning_rate()

    def _try_out(self: Any) -> None:
        check_count("patch_size_", self.patch_size_, maximum=self.model_.input_size or 1)
        kind = check_choice("input_kind_", self.input_kind_, list(KINDS))
        sample: Any = ["", ""] if kind == "words" else np.zeros(2, np.intp)
        if kind == "numbers":
            channels = check_count("n_channels_", self.n_channels_, maximum=self.input_mean_.size)
            if hasattr(self, "fill_values_"):
                check_shape("fill_values_", self.fill_values_, (channels,))
            sample = np.zeros((channels, 2) if self.channels_first else (2, channels))
        self.predict([sample])
        if hasattr(self, "predict_proba"):
            check_shape("classes_", self.classes_, self.predict_proba([sample])[0].shape[-1:])

    def _start(self, data: Examples, rng: np.random.Generator) -> Layer:
        layers, width = self._input_layers(data.x, rng)
        is_stepwise = bool(layers) or self._per_row
        automatic = 1 if is_stepwise else self._automatic_patch_size(data.x.lengths)
        self.patch_size_ = count_or_auto("patch_size", self.patch_size, automatic)
        if is_stepwise and self.patch_size_ > 1:
            given = "tokens" if layers else "a y with a value for each row"
            raise ValueError(f"patch_size must be 1 or 'auto' for {given}, got {self.patch_size}")
        self.architecture_ = self._architecture()
        outputs = self._output_size(data)
        if self._per_row:
            body = self._recurrent(
                width, rng, bidirectional=False, **rowwise.CELLS.get(self.cell, {})
            )
            dense = Dense(self.hidden_size, outputs, dtype=self.dtype, seed=rng)
            return Sequential(body, Dropout(self.dropout), dense)
        body = self._recurrent(width * self.patch_size_, rng)
        return Sequential(*layers, body, *self._head(data, body.output_size or 0, outputs, rng))

    def _architecture(self) -> dict[str, Any]:
        options = vars(self) | {"dtype": np.dtype(self.dtype)}
        return {name: str(options[name]) for name in ARCHITECTURE if name in options}

    def _resume(self) -> Layer:
        self.model_._refuse_if_quantized("be trained further")
        for name, value in self._architecture().items():
            if value != self.architecture_[name]:
                raise ValueError(
                    f"{name} must stay {self.architecture_[name]} to go on training, got {value}"
                )
        return self.model_

    def _run(
        self,
        model: Layer,
        data: Examples,
        held_out: Examples | None,
        rng: np.random.Generator,
        partial: bool,
    ) -> None:
        # A bank's head is solved for the data of one fit, and weighed against that network.
        for name in vars(self).keys() & {"bank_", "network_weight_"}:
            delattr(self, name)
        data = data._replace(x=self._prepare(data.x, model.dtype, training=True))
        if held_out is not None:
            held_out = held_out._replace(x=self._prepare(held_out.x, model.dtype))
        plan = self._plan_rows if self._per_row else self._plan_samples
        draw, batches, updates, validation = plan(data, held_out, rng)
        epochs = (
            1 if partial else count_or_auto("epochs", self.epochs, math.ceil(updates / batches))
        )
        loss = over_steps(self._sample_loss()) if self._per_row else self._loss(model)
        is_frozen = vars(self).get("pretrained_") and not self.tune_word_vectors
        self._train(
            model, draw, loss=loss, optimizer=self._optimizer, rng=rng, epochs=epochs,
            steps_per_epoch=batches, updates=None if partial else epochs * batches,
            validation_data=validation, frozen=[0] if is_frozen else (),
        )  # fmt: skip

    def _plan_samples(
        self, data: Examples, held_out: Examples | None, rng: np.random.Generator
    ) -> Plan:
        size = count_or_auto("batch_size", self.batch_size, self._automatic_batch_size(data.x))
        batches, minibatch = math.ceil(len(data.x) / size), self._training_batches(data, rng)

        def draw() -> Iterator[Minibatch]:
            return map(minibatch, np.array_split(_draw_rows(data.weights, rng), batches))

        updates = self._automatic_updates(data.x, len(data.x) / batches)
        return Plan(
            draw, batches, updates, None if held_out is None else self._validation(held_out)
        )

    def _plan_rows(
        self, data: Examples, held_out: Examples | None, rng: np.random.Generator
    ) -> Plan:
        stretches = rowwise.Stretches(data._replace(y=self._training_targets(data.y)))
        size = count_or_auto("batch_size", self.batch_size, stretches.automatic_batch_size())
        batches, validation = math.ceil(len(stretches) / size), None
        if held_out is not None:
            validation = rowwise.whole_series(
                held_out._replace(y=self._training_targets(held_out.y))
            )
        updates = stretches.automatic_updates(len(stretches) / batches)
        return Plan(lambda: stretches.draw(batches, rng), batches, updates, validation)

    def _automatic_batch_size(self, x: Sequences) -> int:
        return 16 if len(x) <= 1000 else 32 if len(x) <= 20_000 else 64

    def _automatic_updates(self, x: Sequences, batch_size: float) -> float:
        """More with more samples, though fewer epochs; fewer where each costs many channels."""
        if x.values.ndim == 1:
            return max(UPDATES / 2, 4 * len(x) / batch_size)
        work = 8 * self.hidden_size * batch_size * x.values.size / len(x)
        small = min(UPDATES, max(INPUT_WORK / max(work, 1), UPDATES / 5))
        return max(small * math.sqrt(max(len(x) / 500, 1)), 3 * len(x) / batch_size)

    def _expect_classes(self, classes: Any, first: bool) -> None:
        if classes is not None:
            raise ValueError(f"classes must be None for {type(self).__name__}")

    def _sample_loss(self) -> Function:
        """Of outputs and targets with a row for each sample, and maybe a `sample_weight`."""
        return with_weights(self.loss if callable(self.loss) else getattr(losses, self.loss))

    def _loss(self, model: Layer) -> Loss:
        return self._sample_loss()

    def _training_targets(self, y: Array) -> Array:
        return y

    def _training_batches(
        self, data: Examples, rng: np.random.Generator
    ) -> Callable[[Array], Minibatch]:
        return functools.partial(self._minibatch, data)

    def _automatic_patch_size(self, lengths: Array) -> int:
        raise NotImplementedError

    def _output_size(self, data: Examples) -> int:
        """For each sample or step. It also learns what it needs of the targets."""
        raise NotImplementedError

    def _head(
        self, data: Examples, width: int, outputs: int, rng: np.random.Generator
    ) -> list[Layer]:
        raise NotImplementedError

    def _minibatch(self, data: Examples, rows: Array) -> Minibatch:
        raise NotImplementedError

    def _validation(self, data: Examples) -> list[Minibatch]:
        varies = np.ptp(data.weights) > 0
        return [
            self._minibatch(data, rows)._replace(
                sample_weight=data.weights[rows] if varies else None
            )
            for rows in data.x.chunks()
        ]


def _draw_rows(weights: Array, rng: np.random.Generator) -> Array:
    """An epoch's rows in random order, each as often as its weight says, give or take one.

    Weighting the loss instead would leave most small batches without a rare, heavy class.
    """
    order = rng.permutation(len(weights))
    if weights.min() == weights.max():
        return order
    edges = weights[order].cumsum()
    marks = (np.arange(len(order)) + rng.random()) * (edges[-1] / len(order))
    return rng.permutation(order.take(edges.searchsorted(marks, "right"), mode="clip"))
