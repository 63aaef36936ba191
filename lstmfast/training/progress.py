"""One bar for a whole `fit`, on standard error."""

from __future__ import annotations

import sys
from typing import Any

from .callbacks import Callback
from .loop import Run


class ProgressBar(Callback):
    is_saved = False

    def __init__(self) -> None:
        self.bar: Any = None
        self.validation = ""

    def on_epoch_start(self, run: Run) -> None:
        position, title, total = run.position, f"epoch {run.epoch + 1}/{run.epochs}", None
        count = run.source.count_updates(position.seed, run.epoch, run.sweep.window)
        # Another rank may have more batches than this one.
        if count is not None and (run.ranks.size == 1 or not run.epoch):
            total = max(run.epochs * count, run.updates)
        elif run.epoch and not position.cursor.has_moved:
            total = run.epochs * run.updates // run.epoch
        if self.bar is None:
            from tqdm import tqdm

            # A log file keeps every redraw.
            interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 5
            self.bar = tqdm(
                total=total, initial=run.updates, desc=title, unit=" updates",
                mininterval=interval, miniters=1,
            )  # fmt: skip
        self.bar.total = total
        self.bar.set_description(title, refresh=False)

    def on_update(self, run: Run, loss: float) -> None:
        cursor = run.position.cursor
        if cursor.weight_sum:
            self.bar.set_postfix_str(f"loss {cursor.mean_loss():.4g}{self.validation}", False)
        if self.bar.total is not None:
            # The total is an estimate where epochs differ in length.
            self.bar.total = max(self.bar.total, run.updates)
        self.bar.update()

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if "val_loss" in logs:
            self.validation = f", val_loss {logs['val_loss']:.4g}"
        self.bar.set_postfix_str(f"loss {logs['loss']:.4g}{self.validation}", False)
        if run.epoch + 1 == run.epochs:
            self.bar.total = run.updates

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
