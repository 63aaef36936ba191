"""The options, the recurrent body and the call of the training loop that all estimators share.

Estimators are dataclasses, which gives each the explicit constructor that scikit-learn reads. A
subclass adds options, or changes a default, by declaring a field.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..checks import (
    Array,
    as_generator,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
    check_number,
)
from ..graph.batches import read_precision
from ..layers import GRU, LSTM, RNN, Layer
from ..optimizers import Adam, Optimizer, Rate
from ..schedules import Cosine
from ..training import Callback, EarlyStopping, ReduceOnPlateau, fit
from .saving import SavableEstimator

CELLS = {"lstm": LSTM, "gru": GRU, "rnn": RNN}
SCHEDULES = ("cosine", "constant", "plateau")
WARMUP_SHARE = 0.05

Estimator = TypeVar("Estimator", bound="RecurrentEstimator")


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class RecurrentEstimator(SavableEstimator):
    """The options of every estimator.

    cell: "lstm", "gru" or "rnn", with `hidden_size` units in each of `num_layers` layers.
    bidirectional: whether each layer also reads from the end.
    patch_size: how many time steps are fed as one; "auto" does so for long inputs.
    dropout: the rate between layers and before the output.
    epochs, batch_size: "auto" chooses from the size of the data.
    learning_rate, weight_decay, clip_norm: of AdamW.
    schedule: "cosine" (after a short warm-up), "constant", "plateau" (halves the rate when the
        loss stalls), or a function from the number of updates to a rate.
    early_stopping: holds out `validation_fraction` of the data, stops after `patience` epochs
        without a better loss on it, and keeps the best weights.
    precision: "mixed" takes the large products of training in 16 bits, as in `lstmfast.fit`.
    random_state: the same integer and thread count give the same weights.
    verbose: shows a progress bar.

    Fitting sets `model_`, the network; `loss_curve_` and `validation_loss_curve_`, a loss for each
    epoch (none without validation data); and `n_iter_`, the number of epochs.
    """

    cell: str = "lstm"
    hidden_size: int = 64
    num_layers: int = 1
    bidirectional: bool = False
    patch_size: int | str = "auto"
    dropout: float = 0.0
    epochs: int | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: float | str = 5e-3
    schedule: str | Callable[[int], float] = "cosine"
    weight_decay: float | str = 0.0
    clip_norm: float | None = 1.0
    early_stopping: bool | str = False
    validation_fraction: float = 0.1
    patience: int = 10
    dtype: str = "float32"
    precision: str | None = None
    random_state: Any = None
    verbose: bool | int = False

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_iter_")

    def _check_options(self) -> None:
        check_choice("cell", self.cell, list(CELLS))
        for name in ("hidden_size", "num_layers", "patience"):
            check_count(name, getattr(self, name))
        for name in ("patch_size", "epochs", "batch_size"):
            count_or_auto(name, getattr(self, name), 1)
        check_flag("bidirectional", self.bidirectional)
        if self.early_stopping != "auto":
            check_flag("early_stopping", self.early_stopping)
        check_number("dropout", self.dropout, minimum=0, below=1)
        self._learning_rate()
        self._weight_decay(1)
        check_number("validation_fraction", self.validation_fraction, above=0, below=1)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, above=0)
        if not callable(self.schedule):
            check_choice("schedule", self.schedule, SCHEDULES)
        if not isinstance(self.verbose, numbers.Integral | np.bool_):
            raise TypeError(f"verbose must be a flag or an integer, got {self.verbose!r}")
        read_precision(self.precision, check_dtype(self.dtype))

    def _forget(self) -> None:
        """Drop an earlier fit, so that a failed one cannot leave parts of both."""
        for name in [name for name in vars(self) if name.endswith("_") or name == "_optimizer"]:
            delattr(self, name)

    def _with_network(self, convert: Callable[[Layer], Layer]) -> Self:
        """A fitted copy with another form of the network, for `lstmfast.quantize`."""
        check_is_fitted(self)
        twin = copy.copy(self)
        for name in vars(self).keys() & {"model_", "_optimizer"}:
            delattr(twin, name)
        twin = copy.deepcopy(twin)
        twin.model_ = convert(self.model_)
        return twin

    def _generator(self) -> np.random.Generator:
        """The source of all of one fit's randomness. None follows `np.random.seed`."""
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31 - 1)
        return as_generator("random_state", seed)

    def _recurrent(self, input_size: int, rng: np.random.Generator, **options: Any) -> Layer:
        """The recurrent body. `options` go to its constructor."""
        options.setdefault("bidirectional", self.bidirectional)
        layer: Layer = CELLS[self.cell](
            input_size,
            self.hidden_size,
            self.num_layers,
            dropout=self.dropout if self.num_layers > 1 else 0.0,
            dtype=self.dtype,
            seed=rng,
            **options,
        )
        return layer

    def _learning_rate(self) -> float:
        return check_number("learning_rate", self.learning_rate, above=0)

    def _weight_decay(self, samples: int) -> float:
        return check_number("weight_decay", self.weight_decay, minimum=0)

    def _new_optimizer(self, model: Layer, samples: int = 1) -> Optimizer:
        decay = self._weight_decay(samples)
        return Adam(model, weight_decay=decay, decoupled=True, clip_norm=self.clip_norm)

    def _rate(self, updates: int | None) -> Rate:
        if callable(self.schedule):
            return self.schedule
        if self.schedule == "cosine" and updates:
            return Cosine(self._learning_rate(), updates, warmup=int(WARMUP_SHARE * updates))
        return self._learning_rate()

    def _train(
        self,
        model: Layer,
        *data: Any,
        epochs: int,
        updates: int | None,
        rng: np.random.Generator,
        optimizer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        """Train `model` as `model_`, and extend the loss curves.

        `data` and `options` (loss, validation_data, batch_size...) go to `lstmfast.fit`. `updates`
        is their number over all epochs, for the schedule; None keeps the rate constant.
        """
        optimizer = optimizer or self._new_optimizer(model)
        optimizer.lr = self._rate(updates)
        callbacks: list[Callback] = list(options.pop("callbacks", ()))
        if self.schedule == "plateau":
            callbacks.append(ReduceOnPlateau(patience=max(self.patience // 2, 1)))
        if self.early_stopping and options.get("validation_data") is not None:
            callbacks.append(EarlyStopping(self.patience))
        history = fit(
            model, *data, optimizer=optimizer, epochs=epochs, seed=rng, callbacks=callbacks,
            progress=bool(self.verbose), precision=self.precision, **options,
        )  # fmt: skip
        self.model_ = model
        for name, key in (("loss_curve_", "loss"), ("validation_loss_curve_", "val_loss")):
            setattr(self, name, getattr(self, name, []) + history.get(key, []))
        self.n_iter_: int = len(self.loss_curve_)


def with_inherited_options(cls: type[Estimator]) -> type[Estimator]:
    """Append the options that the bases document, so that `help` shows them all."""
    bases = [base for base in cls.__mro__ if issubclass(base, RecurrentEstimator) and base.__doc__]
    cls.__doc__ = "\n\n".join(inspect.cleandoc(base.__doc__ or "") for base in bases)
    return cls


def count_or_auto(name: str, value: object, automatic: int) -> int:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be an integer or 'auto', got {value!r}")
        return automatic
    return check_count(name, value)


def patch(x: Array, size: int, *, front: bool = False) -> Array:
    """Join each `size` steps of (..., time, features) into one: (..., patches, size × features).

    Zeros fill the last patch, or with `front` the first.

    >>> patch(np.arange(1, 6)[:, None], 2)
    array([[1, 2],
           [3, 4],
           [5, 0]])
    """
    *leading, steps, features = x.shape
    if missing := -steps % size:
        zeros = np.zeros((*leading, missing, features), x.dtype)
        x = np.concatenate([zeros, x] if front else [x, zeros], axis=-2)
    return x.reshape(*leading, (steps + missing) // size, size * features)
