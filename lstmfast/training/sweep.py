"""One pass over the data, window by window, that can be taken up again from any window."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ..graph.steps import Flow
from ..layers import Layer
from ..layers.base import State
from .objective import Objective
from .ranks import Ranks, Step
from .samples import Minibatch, Rows, Samples
from .sources import Source

# (minibatch, state, the windows left in its batch) -> the step, the next state. The minibatch is
# None once this rank has none left, though others may.
Visit: TypeAlias = Callable[[Minibatch | None, State, int], tuple[Step, State]]


@dataclasses.dataclass
class Cursor:
    """The next window of an epoch, the state that enters it, and the loss so far."""

    batch: int = 0
    window: int = 0
    state: State = None
    loss_sum: float = 0.0
    weight_sum: float = 0.0

    @property
    def has_moved(self) -> bool:
        return bool(self.batch or self.window)

    def mean_loss(self) -> float:
        if not self.weight_sum:
            raise ValueError("the data has no target that counts: all lengths or weights are 0")
        return self.loss_sum / self.weight_sum


class Sweep:
    def __init__(
        self, model: Layer, objective: Objective, truncate: int | None, stateful: bool
    ) -> None:
        self.model, self.objective, self.truncate, self.stateful = (
            model,
            objective,
            truncate,
            stateful,
        )
        if model.takes_targets and (truncate or stateful):
            raise ValueError("truncate and stateful must be off: a Seq2Seq reads whole sequences")
        flows = model._flows() if truncate or stateful else set()
        looks_ahead = bool(flows & {Flow.REVERSE, Flow.BOTH})
        if stateful and looks_ahead:
            raise ValueError(
                "stateful needs a model that only runs forward in time, but this one has a "
                "reverse or bidirectional layer"
            )
        # Where an output needs the whole sequence, the layers cut the gradient themselves.
        is_whole = looks_ahead or model.pools or objective.unaligned or not model.uses_time
        self.window = None if is_whole else truncate

    def read(self, data: Minibatch, prefix: str) -> Samples:
        unaligned = self.objective.unaligned or self.model.takes_targets
        return Samples(self.model, data, prefix, unaligned)

    def run(
        self, source: Source, seed: int, epoch: int, cursor: Cursor, visit: Visit
    ) -> Iterator[float]:
        """Visit each window from the cursor on, and yield its loss with the cursor past it."""
        batches = source.batches(seed, epoch, cursor.batch)
        for samples, rows in itertools.chain(batches, itertools.repeat((None, slice(0)))):
            windows = [] if samples is None else samples.windows(rows, self.window)
            number = cursor.batch
            while cursor.batch == number:
                if samples is None or cursor.window >= len(windows):
                    step, state = visit(None, cursor.state, 0)
                else:
                    steps, left = windows[cursor.window], len(windows) - cursor.window
                    try:
                        batch = samples.take(rows, steps)
                        step, state = visit(batch, self._entering(cursor.state, batch), left)
                    except (ValueError, FloatingPointError) as error:
                        _locate(error, f"batch {number + 1}", samples, rows, steps)
                        raise
                if not step.windows:
                    return
                cursor.loss_sum += step.loss * step.weight
                cursor.weight_sum += step.weight
                cursor.window = cursor.window + 1 if step.windows > 1 else 0
                cursor.batch += not cursor.window
                cursor.state = state if cursor.window or self.stateful else None
                yield step.loss

    def measure(self, source: Source, ranks: Ranks, epoch: int = 0) -> float:
        """The mean loss over all the ranks' data, without dropout."""

        def visit(batch: Minibatch | None, state: State, windows: int) -> tuple[Step, State]:
            if batch is None:
                return Step(), state
            options = self.objective.model_options(batch)
            outputs, state = self.model(batch.x, state, batch.lengths, **options)
            score = self.objective(outputs, batch)
            return Step(score.loss, weight=score.weight, windows=windows), state

        cursor = Cursor()
        for _ in self.run(source, 0, epoch, cursor, visit):
            pass
        sums = ranks.share((cursor.loss_sum, cursor.weight_sum))
        cursor.loss_sum, cursor.weight_sum = map(sum, zip(*sums, strict=True))
        return cursor.mean_loss()

    def _entering(self, state: State, batch: Minibatch) -> State:
        """A smaller batch, such as an epoch's last, continues the first rows of the one before."""
        if isinstance(state, list | tuple):
            return [self._entering(part, batch) for part in state]
        if state is None:
            return None
        size = batch.x.shape[0 if self.model.batch_first else 1]
        if size > state.shape[1]:
            raise ValueError(
                f"with stateful, a batch continues the {state.shape[1]} sequences of the one "
                f"before, got {size}"
            )
        return state[:, :size]


def _locate(error: Exception, batch: str, samples: Samples, rows: Rows, steps: slice) -> None:
    """Errors count samples within their batch, so say which those are."""
    if isinstance(error, FloatingPointError) and (cause := samples.find_non_finite(rows, steps)):
        error.args = (f"{error}: {cause}",)
    chosen = np.array2string(np.arange(samples.count)[rows], threshold=64)
    error.add_note(f"In {batch}, which has the samples {chosen} of {samples.prefix}x.")
