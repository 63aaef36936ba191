"""Code that watches and steers a `fit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..checks import Array, check_choice, check_count, check_flag, check_like, check_number
from .loop import Callback as Callback
from .loop import Run


class EachEpoch(Callback):
    """What a plain function in `callbacks` becomes."""

    is_saved = False

    def __init__(self, function: Callable[[Run, dict[str, float]], object]) -> None:
        self.function = function

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        self.function(run, logs)


class Monitor(Callback):
    """Follows one figure of the logs, and counts the epochs since it last improved."""

    is_shared = True

    def __init__(
        self, patience: int, monitor: str | None, min_delta: float, mode: str | None
    ) -> None:
        self.patience, self.monitor = check_count("patience", patience), monitor
        self.min_delta = check_number("min_delta", min_delta, minimum=0)
        usual = "max" if str(monitor).endswith("accuracy") else "min"
        self.mode = check_choice("mode", usual if mode is None else mode, ("min", "max"))
        self._forget()

    def on_start(self, run: Run) -> None:
        self._forget()

    def config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("patience", "monitor", "min_delta", "mode")}

    def state(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self.best_epoch, "waited": self.waited}

    def load_state(self, state: dict[str, Any]) -> None:
        usual = dict.fromkeys(self.state()) | Monitor.state(self)
        check_like(f"the state of {type(self).__name__}", state, usual)
        super().load_state(state)

    def _forget(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch: int | None = None
        self.waited = 0

    def _improved(self, run: Run, logs: dict[str, float]) -> bool:
        name = self.monitor or ("val_loss" if "val_loss" in logs else "loss")
        value = float(logs[check_choice("monitor", name, list(logs))])
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self.best, self.best_epoch, self.waited = value, run.epoch, 0
            return True
        self.waited += 1
        return False


class EarlyStopping(Monitor):
    """Stops after `patience` epochs in a row that do not beat the best by more than `min_delta`.

    It watches `monitor`, by default "val_loss", or "loss" without validation data. Its `mode` is
    "max" for an accuracy, and otherwise "min". With
    `restore_best`, the model ends with the weights of `best_epoch`, also if the epochs run out.

    >>> from lstmfast import SGD, Dense, fit
    >>> model = Dense(1, 1)
    >>> history = fit(model, [[1.0]], [[2.0]], optimizer=SGD(model, lr=0), epochs=100,
    ...               callbacks=[EarlyStopping(patience=2)], progress=False)
    >>> len(history["loss"])
    3
    """

    best_weights: dict[str, Array]

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str | None = None,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        super().__init__(patience, monitor, min_delta, mode)
        self.restore_best = check_flag("restore_best", restore_best)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if self._improved(run, logs) and self.restore_best:
            self.best_weights = run.model.parameters()
        if self.waited >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self.best_weights:
            run.model.load_parameters(self.best_weights)

    def config(self) -> dict[str, Any]:
        return super().config() | {"restore_best": self.restore_best}

    def state(self) -> dict[str, Any]:
        return super().state() | {"best_weights": self.best_weights}

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._shapes = {name: weight.shape for name, weight in run.model.parameters().items()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        shapes = {name: weight.shape for name, weight in self.best_weights.items()}
        if shapes and shapes != self._shapes:
            raise ValueError(f"best_weights must have the shapes {self._shapes}, got {shapes}")

    def _forget(self) -> None:
        super()._forget()
        self.best_weights = {}


class ReduceOnPlateau(Monitor):
    """Multiplies the rate by `factor` after each `patience` epochs without a new best.

    It never takes the rate below `min_lr`, works on top of any schedule through the optimiser's
    `lr_scale`, and watches the same figure as `EarlyStopping`.

    >>> from lstmfast import SGD, Dense, fit
    >>> model = Dense(1, 1, bias=False)
    >>> fit(model, [[0.0]], [[1.0]], optimizer=SGD(model, lr=1.0), epochs=4,
    ...     callbacks=[ReduceOnPlateau(patience=1)], progress=False)["lr"]
    [1.0, 1.0, 0.5, 0.25]
    """

    def __init__(
        self,
        patience: int = 3,
        *,
        factor: float = 0.5,
        min_lr: float = 0.0,
        monitor: str | None = None,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(patience, monitor, min_delta, mode)
        self.factor = check_number("factor", factor, above=0, below=1)
        self.min_lr = check_number("min_lr", min_lr, minimum=0)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if not self._improved(run, logs) and self.waited >= self.patience:
            self.waited = 0
            if (rate := run.optimizer.current_lr) > self.min_lr:
                run.optimizer.lr_scale *= max(self.factor, self.min_lr / rate)

    def config(self) -> dict[str, Any]:
        return super().config() | {"factor": self.factor, "min_lr": self.min_lr}
