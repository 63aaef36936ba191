"""The training loop. All that it remembers is in `Position`, the optimiser and the callbacks."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..layers.base import State
from ..optimizers import Optimizer
from .samples import Minibatch
from .sources import Source
from .sweep import Cursor, Sweep

if TYPE_CHECKING:
    from .callbacks import Callback

History: TypeAlias = dict[str, list[float]]


@dataclasses.dataclass
class Position:
    # With the epoch's number, this fixes the order of its samples.
    seed: int
    epoch: int = 0
    updates: int = 0
    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    # The rate that this epoch began with, and its time so far.
    lr: float = 0.0
    seconds: float = 0.0
    # The weighted targets so far, and their total weight.
    targets: int = 0
    weight: float = 0.0
    stopping: bool = False
    history: History = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(repr=False, eq=False)
class Run:
    """A `fit` in progress, as callbacks see it.

    They may use `model`, `optimizer`, `history`, `epochs`, `epoch` (counted from 0), `updates`
    (those made so far) and `stop()`.
    """

    optimizer: Optimizer
    sweep: Sweep
    source: Source
    validation: Source | None
    epochs: int
    frozen: Collection[str]
    recompute: bool | int
    callbacks: Sequence[Callback]
    position: Position

    def __post_init__(self) -> None:
        self.model = self.optimizer.model
        self._dropout = np.random.default_rng(
            np.random.SeedSequence(self.position.seed).spawn(1)[0]
        )

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def updates(self) -> int:
        return self.position.updates

    @property
    def history(self) -> History:
        return self.position.history

    def stop(self) -> None:
        """Make no more updates. An epoch that is cut short is still validated and recorded."""
        self.position.stopping = True

    def train(self, save: Callable[[bool], None]) -> None:
        """`save` is called wherever `state` is whole, and told whether an epoch has just ended."""
        position = self.position
        while position.epoch < self.epochs:
            if position.stopping and not position.cursor.has_moved:
                break
            began = time.perf_counter() - position.seconds
            for callback in self.callbacks:
                callback.on_epoch_start(self)
            if not position.cursor.has_moved:
                position.lr = self.optimizer.current_lr
            losses = self.sweep.run(
                self.source, position.seed, position.epoch, position.cursor, self._learn
            )
            while not position.stopping and (loss := next(losses, None)) is not None:
                position.updates += 1
                for callback in self.callbacks:
                    callback.on_update(self, loss)
                position.seconds = time.perf_counter() - began
                save(False)
            if position.stopping and not position.cursor.weight_sum:
                break
            self._end_epoch(began)
            save(True)
        for callback in self.callbacks:
            callback.on_end(self)

    def state(self) -> dict[str, Any]:
        return {
            "position": dataclasses.asdict(self.position),
            "dropout": self._dropout.bit_generator.state,
            "weights": self.model.parameters(),
            "optimizer": self.optimizer.state(),
            "callbacks": [callback.state() for callback in self.callbacks if callback.is_saved],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.position = Position(
            **state["position"] | {"cursor": Cursor(**state["position"]["cursor"])}
        )
        self._dropout.bit_generator.state = state["dropout"]
        self.model.load_parameters(state["weights"])
        self.optimizer.load_state(state["optimizer"])
        saved = [callback for callback in self.callbacks if callback.is_saved]
        for callback, own in zip(saved, state["callbacks"], strict=True):
            callback.load_state(own)

    def _learn(self, batch: Minibatch, state: State) -> tuple[float, float, State]:
        outputs, state, backward = self.model.forward(
            batch.x, state, batch.lengths, self._dropout, truncate=self.sweep.truncate,
            checkpoint=self.recompute, **self.sweep.objective.model_options(batch),
        )  # fmt: skip
        loss, gradient, weight = self.sweep.objective(outputs, batch)
        if weight and batch.sample_weight is not None:
            gradient = gradient * self._relative_weight(weight, self.sweep.objective.count(batch))
        if weight:
            self.optimizer.step(backward(gradient, input_grad=False, frozen=self.frozen)[2])
        return loss, weight, state

    def _relative_weight(self, weight: float, targets: int) -> float:
        """A loss is a mean within its batch, which alone would make all batches count alike."""
        position = self.position
        position.weight += weight
        position.targets += targets
        return weight * position.targets / (targets * position.weight)

    def _end_epoch(self, began: float) -> None:
        position = self.position
        logs = {"loss": position.cursor.mean_loss()}
        if self.validation is not None:
            logs["val_loss"] = self.sweep.measure(self.validation, position.epoch)
        logs |= {"lr": position.lr, "seconds": time.perf_counter() - began}
        for callback in self.callbacks:
            callback.on_epoch_end(self, logs)
        for name in logs | position.history:
            # NaN fills the epochs in which a callback did not report its own figure.
            values = position.history.setdefault(name, [np.nan] * position.epoch)
            values.append(float(logs.get(name, np.nan)))
        position.epoch, position.seconds = position.epoch + 1, 0.0
        position.cursor = Cursor(state=position.cursor.state if self.source.is_continuous else None)
