"""How the classifier, the regressor and the tagger are fitted and run."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..checks import Array, check_choice, check_count, check_flag, check_shape
from ..layers import Layer, Sequential
from ..losses import target_weights
from ..training import Minibatch
from ..training.objective import Loss
from .base import count_or_auto, patch
from .inputs import KINDS, SequenceInputs
from .sequences import Sequences

# The options that a warm start cannot change.
ARCHITECTURE = (
    "cell", "hidden_size", "num_layers", "bidirectional", "patch_size", "dropout", "dtype", "views",
    "scale", "embedding_dim", "word_dropout", "rare_word_dropout", "pooling", "crf",
)  # fmt: skip
UPDATES = 800
# Multiply-adds with the inputs in the forward passes of a fit on a small data set.
INPUT_WORK = 2.5e10


class Examples(NamedTuple):
    x: Sequences
    y: Any
    weights: Array

    def subset(self, rows: Array) -> Examples:
        return Examples(self.x[rows], self.y[rows], self.weights[rows])


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SupervisedEstimator(SequenceInputs):
    """loss: a name from `lstmfast.losses`, or a function like those.
    warm_start: `fit` goes on from the fitted weights and scales, with a new schedule.
    """

    hidden_size: int = 48
    bidirectional: bool = True
    learning_rate: float = 0.01
    weight_decay: float | str = 0.1
    loss: Loss = "cross_entropy"
    warm_start: bool = False

    _LOSSES: ClassVar[tuple[str, ...]] = ("cross_entropy",)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X and y. Samples are drawn in proportion to `sample_weight`, (samples,)."""
        self._check_options()
        first = not (self.warm_start and self.__sklearn_is_fitted__())
        if first:
            self._forget()
        rng, data = self._generator(), self._examples(X, y, sample_weight, first)
        held_out = None
        if self.early_stopping:
            data, held_out = self._split(data, rng)
        model = self._start(data, rng) if first else self._resume()
        self._optimizer = self._new_optimizer(model, len(data.x))
        self._run(model, data, held_out, rng, partial=False)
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
        data = self._examples(X, y, sample_weight, first)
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

    def _check_options(self) -> None:
        super()._check_options()
        check_flag("warm_start", self.warm_start)
        if not callable(self.loss):
            check_choice("loss", self.loss, self._LOSSES)

    def _try_out(self: Any) -> None:
        check_count("patch_size_", self.patch_size_, maximum=self.model_.input_size or 1)
        kind = check_choice("input_kind_", self.input_kind_, list(KINDS))
        sample: Any = ["", ""] if kind == "words" else np.zeros(2, np.intp)
        if kind == "numbers":
            channels = check_count("n_channels_", self.n_channels_, maximum=self.input_mean_.size)
            sample = np.zeros((channels, 2) if self.channels_first else (2, channels))
        self.predict([sample])
        if hasattr(self, "predict_proba"):
            check_shape("classes_", self.classes_, self.predict_proba([sample])[0].shape[-1:])

    def _examples(self, X: Any, y: Any, sample_weight: Any, first: bool) -> Examples:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        x = self._read(X, first)
        given = target_weights((len(x),), None, sample_weight, True)
        weights = np.ones(len(x)) if given is None else given
        data = Examples(x, *self._read_targets(y, x, weights, first))
        if not data.weights.any():
            raise ValueError("a sample must have a weight above zero, but all weights are zero")
        return data if data.weights.all() else data.subset(np.flatnonzero(data.weights))

    def _split(self, data: Examples, rng: np.random.Generator) -> tuple[Examples, Examples]:
        """Hold out the same share of each stratum, and never a stratum's only sample."""
        order, strata = rng.permutation(len(data.x)), self._strata(data)
        order = order[np.argsort(strata[order], kind="stable")]
        spare = order[1:][np.diff(strata[order]) == 0]
        if not len(spare):
            raise ValueError(
                f"early_stopping needs samples to hold out, got {len(order)} sample(s)"
            )
        count = min(math.ceil(self.validation_fraction * len(order)), len(spare))
        held = spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)]
        return data.subset(np.setdiff1d(order, held)), data.subset(held)

    def _start(self, data: Examples, rng: np.random.Generator) -> Layer:
        layers, width = self._input_layers(data.x, rng)
        automatic = 1 if layers else self._automatic_patch_size(data.x.lengths)
        self.patch_size_ = count_or_auto("patch_size", self.patch_size, automatic)
        if layers and self.patch_size_ > 1:
            raise ValueError(f"patch_size must be 1 or 'auto' for tokens, got {self.patch_size}")
        body = self._recurrent(width * self.patch_size_, rng)
        self.architecture_ = self._architecture()
        return Sequential(*layers, body, *self._head(body.output_size or 0, data, rng))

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
        count, data = (
            len(data.x),
            data._replace(x=self._prepare(data.x, model.dtype, training=True)),
        )
        size = count_or_auto("batch_size", self.batch_size, self._automatic_batch_size(data.x))
        batches = math.ceil(count / size)
        automatic = math.ceil(self._automatic_updates(data.x, count / batches) / batches)
        epochs = 1 if partial else count_or_auto("epochs", self.epochs, automatic)

        minibatch = self._training_batches(data, rng)

        def draw() -> Iterator[Minibatch]:
            return map(minibatch, np.array_split(_draw_rows(data.weights, rng), batches))

        validation = None
        if held_out is not None:
            held_out = held_out._replace(x=self._prepare(held_out.x, model.dtype))
            validation = self._validation(held_out)
        self._train(
            model, draw, loss=self._loss(model), optimizer=self._optimizer, rng=rng,
            epochs=epochs, updates=None if partial else epochs * batches, steps_per_epoch=batches,
            validation_data=validation,
        )  # fmt: skip

    def _automatic_batch_size(self, x: Sequences) -> int:
        return 16 if len(x) <= 1000 else 32 if len(x) <= 20_000 else 64

    def _automatic_updates(self, x: Sequences, batch_size: float) -> float:
        """More with more samples, though fewer epochs; fewer where each costs many channels."""
        if x.values.ndim == 1:
            return max(UPDATES / 2, 4 * len(x) / batch_size)
        work = 8 * self.hidden_size * batch_size * x.values.size / len(x)
        small = min(UPDATES, max(INPUT_WORK / max(work, 1), UPDATES / 5))
        return max(small * math.sqrt(max(len(x) / 500, 1)), 3 * len(x) / batch_size)

    def _inputs(self, x: Sequences, rows: Array, steps: Array | None = None) -> tuple[Array, Array]:
        batch, size = x.padded(rows, steps=steps), self.patch_size_
        return batch if size == 1 else patch(batch, size), (x.lengths[rows] + (size - 1)) // size

    def _layers(self) -> tuple[Layer, ...]:
        assert isinstance(self.model_, Sequential)
        return self.model_.layers

    def _read_fitted(self, X: Any) -> Sequences:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._prepare(self._read(X), self.model_.dtype)

    def _outputs(self, model: Layer, x: Sequences) -> Iterator[tuple[Array, Array]]:
        """Groups of rows, each with the model's outputs."""
        for rows in x.chunks():
            batch, lengths = self._inputs(x, rows)
            yield rows, model(batch, None, lengths)[0]

    def _expect_classes(self, classes: Any, first: bool) -> None:
        if classes is not None:
            raise ValueError(f"classes must be None for {type(self).__name__}")

    def _strata(self, data: Examples) -> Array:
        return np.zeros(len(data.x), int)

    def _loss(self, model: Layer) -> Loss:
        return self.loss

    def _training_batches(
        self, data: Examples, rng: np.random.Generator
    ) -> Callable[[Array], Minibatch]:
        return functools.partial(self._minibatch, data)

    def _read_targets(self, y: Any, x: Sequences, weights: Array, first: bool) -> tuple[Any, Array]:
        """The targets, and the samples' weights in the light of them."""
        raise NotImplementedError

    def _automatic_patch_size(self, lengths: Array) -> int:
        raise NotImplementedError

    def _head(self, width: int, data: Examples, rng: np.random.Generator) -> list[Layer]:
        raise NotImplementedError

    def _minibatch(self, data: Examples, rows: Array) -> Minibatch:
        raise NotImplementedError

    def _validation(self, data: Examples) -> list[Minibatch]:
        return [
            self._minibatch(data, rows)._replace(sample_weight=data.weights[rows])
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
