"""The training loop. All that it remembers is in `Position`, the optimiser and the callbacks."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import _optimizers
from ..checks import as_numbers, check_count, check_like, check_shape
from ..layers.base import State
from ..optimizers import Optimizer
from .batches import Window
from .ranks import Ranks, Step
from .sources import Source
from .sweep import Cursor, Sweep
from .trainees import Trainee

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
    # With several losses: the same two figures for each.
    heads: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    stopping: bool = False
    history: History = dataclasses.field(default_factory=dict)

    @classmethod
    def restored(cls, fields: dict[str, Any], trainee: Trainee) -> Position:
        """From the fields in a checkpoint, which are checked."""
        # A file of 0.1.0 lacks these two.
        fields = {"heads": {}} | fields | {"cursor": {"sums": {}} | fields["cursor"]}
        # A seed may have any number of bits.
        check_count("seed", fields["seed"], 0)
        check_like("a position", fields | {"seed": 0}, vars(cls(0)))
        check_like("a cursor", fields["cursor"], vars(Cursor()))
        position = dataclasses.replace(cls(**fields), cursor=Cursor(**fields["cursor"]))
        for name, values in position.history.items():
            figures = check_shape(name, as_numbers(name, values), (len(values),))
            position.history[name] = figures.tolist()
        for pairs in (position.heads, position.cursor.sums):
            for name, pair in pairs.items():
                pairs[name] = check_shape(name, as_numbers(name, pair), (2,)).tolist()
        if (state := position.cursor.state) is not None:
            position.cursor.state = trainee.restored(state)
        return position


class Callback:
    """Override any of these. Callbacks are called in the order in which they were given.

    `run` has `model`, `optimizer`, `history`, `epochs`, `epoch` (counted from 0), `updates`, `rank`
    and `stop()`.

    >>> import lstmfast as lf
    >>> class StopWhenLow(Callback):
    ...     def on_update(self, run, loss):
    ...         if loss < 100:
    ...             run.stop()
    >>> x, callbacks = [[[1.0]]], [StopWhenLow()]
    >>> len(lf.fit(lf.GRU(1, 1), x, x, epochs=9, callbacks=callbacks, progress=False)["loss"])
    1
    """

    # Whether checkpoints record this callback, so that resuming needs it again.
    is_saved = True
    # Whether every rank must have it, with the same `config`. It then gets the same logs on all,
    # and a checkpoint keeps the state of rank 0's alone.
    is_shared = False

    def on_start(self, run: Run) -> None:
        """Before training, and before `load_state` when resuming."""

    def on_epoch_start(self, run: Run) -> None:
        """Before an epoch, and again when resuming in the middle of one."""

    def on_update(self, run: Run, loss: float) -> None:
        """After each batch, or each window of one, with its loss."""

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        """After validation. Numbers added to `logs` reach later callbacks and the history."""

    def on_end(self, run: Run) -> None:
        """After the last epoch or a `stop`, but not after an exception."""

    def config(self) -> dict[str, Any]:
        """The settings that must be the same to resume from a checkpoint."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint should keep: arrays, plain values, lists, and dicts with str keys."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take back what `state` gave. By default its entries become attributes."""
        vars(self).update(state)


@dataclasses.dataclass(repr=False, eq=False)
class Run:
    """A `fit` in progress, as callbacks see it.

    They may use `model`, `optimizer`, `history`, `epochs`, `epoch` (counted from 0), `updates`
    (those made so far), `rank` (0 without `comm`) and `stop()`.
    """

    optimizer: Optimizer
    sweep: Sweep
    source: Source
    validation: Source | None
    epochs: int
    frozen: Collection[str]
    recompute: bool | int
    precision: str | None
    callbacks: Sequence[Callback]
    position: Position
    ranks: Ranks

    def __post_init__(self) -> None:
        self.model, self.rank = self.optimizer.model, self.ranks.rank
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
            position.stopping = any(self.ranks.share(position.stopping))
            if position.stopping and not position.cursor.has_moved:
                break
            began = time.perf_counter() - position.seconds
            for callback in self.callbacks:
                callback.on_epoch_start(self)
            if not position.cursor.has_moved:
                position.lr = self.optimizer.current_lr
            for loss in self._updates():
                position.updates += 1
                for callback in self.callbacks:
                    callback.on_update(self, loss)
                position.seconds = time.perf_counter() - began
                save(False)
            if position.stopping and not position.cursor.weight_sum:
                break
            self._end_epoch(began)
            save(True)
        self._average_statistics()
        for callback in self.callbacks:
            callback.on_end(self)
        self._check_weights_agree()

    def settings(self) -> dict[str, Any]:
        """What decides an update, besides the data."""
        return {
            "model": self.model,
            "optimizer": type(self.optimizer).__name__,
            **self.optimizer.config(),
            **self.sweep.objective.settings(),
            "truncate": self.sweep.truncate,
            "stateful": self.sweep.stateful,
            "frozen": sorted(self.frozen),
        }

    def align_ranks(self, more_settings: dict[str, Any]) -> None:
        """Refuse ranks that would train differently, and start all from rank 0's weights."""
        shared = [(type(c).__name__, c.config()) for c in self.callbacks if c.is_shared]
        settings = self.settings() | {"epochs": self.epochs, "callbacks": shared} | more_settings
        self.ranks.require_same(as_text(settings))
        weights = self.model.parameters()
        start = self.ranks.share(None if self.rank else (weights, self.optimizer.state()))[0]
        if self.rank and start:
            self.model.load_parameters(start[0])
            self.optimizer.load_state(start[1])
        self.ranks.prepare({name: weights[name] for name in weights if name not in self.frozen})

    def state(self) -> dict[str, Any]:
        """What is the same on all ranks is left to rank 0."""
        position = dataclasses.asdict(dataclasses.replace(self.position, history={}))
        # As arrays, which are copied whole. A walk over the lists would slow with every epoch.
        history = {name: np.array(values, np.float64) for name, values in self.history.items()}
        own = {
            "position": position | {"history": history},
            "dropout": self._dropout.bit_generator.state,
            "callbacks": [
                None if self.rank and callback.is_shared else callback.state()
                for callback in self.callbacks
                if callback.is_saved
            ],
        }
        if self.rank:
            untrained, weights = self.model._untrained(), self.model.parameters()
            return own | {"statistics": {k: weights[k] for k in weights if k in untrained}}
        shared = [c.is_shared for c in self.callbacks if c.is_saved]
        return own | {
            "weights": self.model.parameters(),
            "optimizer": self.optimizer.state(),
            "shared callbacks": [index for index, is_shared in enumerate(shared) if is_shared],
        }

    def load_state(self, state: dict[str, Any], first: dict[str, Any]) -> None:
        """From this rank's `state`, and that of rank 0."""
        self.position = Position.restored(state["position"], self.sweep.trainee)
        self._dropout.bit_generator.state = state["dropout"]
        self.model.load_parameters(first["weights"] | state.get("statistics", {}))
        self.optimizer.load_state(first["optimizer"])
        shared = (first["callbacks"][index] for index in first.get("shared callbacks", ()))
        saved = [callback for callback in self.callbacks if callback.is_saved]
        for callback, own in zip(saved, state["callbacks"], strict=True):
            callback.load_state(next(shared) if self.rank and callback.is_shared else own)

    def _updates(self) -> Iterator[float]:
        """Make the rest of this epoch's updates, and yield the loss of each."""
        position = self.position
        losses = self.sweep.run(
            self.source, position.seed, position.epoch, position.cursor, self._learn
        )
        while not position.stopping:
            if (loss := next(losses, None)) is None:
                return
            yield loss
        # The other ranks learn of it in their next step, which they then drop.
        self.ranks.join(Step(stopping=True), self.optimizer)

    def _learn(self, batch: Window | None, state: State, windows: int) -> tuple[Step, State]:
        step = Step()
        if batch is not None:
            step, state = self._differentiate(batch, state, windows)
        step = self.ranks.join(step, self.optimizer)
        self.position.stopping |= step.stopping
        if (grads := step.grads) is not None:
            if step.has_sample_weight:
                position = self.position
                position.weight += step.weight
                position.targets += step.targets
                scale = _relative_weight(
                    step.weight, step.targets, position.weight, position.targets
                )
                for name in grads:
                    grads[name] *= scale
            self.optimizer.step(grads)
        return step, state

    def _differentiate(self, batch: Window, state: State, windows: int) -> tuple[Step, State]:
        objective = self.sweep.objective
        outputs, state, backward = self.sweep.trainee.forward(
            batch,
            state,
            rng=self._dropout,
            truncate=self.sweep.truncate,
            checkpoint=self.recompute,
            precision=self.precision,
        )
        scores = objective(outputs, batch, self.position.cursor.sums)
        step = self.sweep.step_of(scores, windows)
        weighted = [name for name, own in batch.targets.items() if own.weights is not None]
        if not objective.has_several:
            # One loss is scaled after the ranks have joined their gradients.
            step, weighted = step._replace(has_sample_weight=bool(weighted)), []
        if not (scores := {name: score for name, score in scores.items() if score.weight}):
            return step, state
        scales, dy = {}, {}
        for name, score in scores.items():
            scales[name] = objective.heads[name].factor
            if name in weighted:
                seen = self.position.heads.setdefault(name, [0.0, 0.0])
                seen[:] = seen[0] + score.weight, seen[1] + score.targets
                scales[name] *= _relative_weight(score.weight, score.targets, *seen)
            dy[name] = score.gradient if scales[name] == 1 else score.gradient * scales[name]
        grads = backward(dy, self.frozen) | objective.own_gradients(scores, scales, self.frozen)
        return step._replace(grads=grads), state

    def _average_logs(self, logs: dict[str, float]) -> None:
        """Each figure becomes its mean over the ranks that have it."""
        if self.ranks.size > 1:
            shared = self.ranks.share({name: float(value) for name, value in logs.items()})
            for name in dict.fromkeys(name for theirs in shared for name in theirs):
                values = [theirs[name] for theirs in shared if name in theirs]
                logs[name] = values[0] if len(set(values)) == 1 else sum(values) / len(values)

    def _average_statistics(self) -> None:
        """Each rank's batch norms have followed its own batches."""
        if self.ranks.size > 1 and (names := self.model._untrained()):
            weights = self.model.parameters()
            shared = self.ranks.share({name: weights[name] for name in names if name in weights})
            first = shared[0]
            # As differences, so that those that no rank has moved keep their bits.
            shifts = {k: np.mean([own[k] - first[k] for own in shared], 0) for k in first}
            self.model._adopt({name: first[name] + shifts[name] for name in first})

    def _check_weights_agree(self) -> None:
        if self.ranks.size == 1:
            return
        weights = self.model.parameters()
        shared = self.ranks.share([_optimizers.norm((array,)) for array in weights.values()])
        # Loosely, as other instruction sets round an update differently.
        close = np.isclose(shared, shared[0], rtol=1e-3, atol=1e-6, equal_nan=True)
        if not close.all():
            rank, index = np.argwhere(~close)[0]
            raise ValueError(
                f"all ranks must have the same weights, but {list(weights)[index]} differs between "
                f"ranks 0 and {rank}: a callback that changes weights must do so on every rank"
            )

    def _end_epoch(self, began: float) -> None:
        position = self.position
        self._average_statistics()
        logs = self.sweep.logs(position.cursor, self.ranks)
        if self.validation is not None:
            figures = self.sweep.measure(self.validation, self.ranks, position.epoch)
            logs |= {f"val_{name}": value for name, value in figures.items()}
        logs |= {"lr": position.lr, "seconds": time.perf_counter() - began}
        for callback in self.callbacks:
            if callback.is_shared:
                self._average_logs(logs)
            callback.on_epoch_end(self, logs)
        self._average_logs(logs)
        self._check_weights_agree()
        for name in logs | position.history:
            # NaN fills the epochs in which a callback did not report its own figure.
            values = position.history.setdefault(name, [np.nan] * position.epoch)
            values.append(float(logs.get(name, np.nan)))
        position.epoch, position.seconds = position.epoch + 1, 0.0
        position.cursor = Cursor(state=position.cursor.state if self.source.is_continuous else None)


def _relative_weight(weight: float, targets: int, all_weight: float, all_targets: float) -> float:
    """A loss is a mean within its batch, which alone would make all batches count alike."""
    return weight * all_targets / (targets * all_weight)


def as_text(settings: dict[str, Any]) -> dict[str, str]:
    """A function is known by its name, as its address changes with the process."""
    return {name: re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)) for name, value in settings.items()}
