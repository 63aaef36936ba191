"""One pass over the data, window by window, that can be taken up again from any window."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from ..layers.base import State
from .batches import Minibatch, Window
from .columns import Chosen
from .objective import Objective, Score, Sums
from .ranks import Ranks, Step
from .samples import Samples
from .sources import Source
from .trainees import Trainee

# (window, state, the windows left in its batch) -> the step, the next state. The window is
# None once this rank has none left, though others may.
Visit: TypeAlias = Callable[[Window | None, State, int], tuple[Step, State]]


@dataclasses.dataclass
class Cursor:
    """The next window of an epoch, the state that enters it, and the loss so far."""

    batch: int = 0
    window: int = 0
    state: State = None
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    # Of this rank's metrics, and of each loss where there are several.
    sums: Sums = dataclasses.field(default_factory=dict)

    @property
    def has_moved(self) -> bool:
        return bool(self.batch or self.window)

    def mean_loss(self) -> float:
        if not self.weight_sum:
            raise ValueError("the data has no target that counts: all lengths or weights are 0")
        return self.loss_sum / self.weight_sum


class Sweep:
    def __init__(
        self, trainee: Trainee, objective: Objective, truncate: int | None, stateful: bool
    ) -> None:
        self.trainee, self.objective = trainee, objective
        self.truncate, self.stateful = truncate, stateful
        self._unaligned = {
            name: head.unaligned or trainee.model.takes_targets
            for name, head in objective.heads.items()
        }
        is_cut = bool(truncate or stateful) and trainee.takes_windows(stateful)
        self.window = truncate if is_cut and not any(self._unaligned.values()) else None

    def read(self, data: Minibatch, prefix: str) -> Samples:
        return Samples(self.trainee, data, prefix, self._unaligned)

    def step_of(self, scores: Mapping[str, Score], windows: int) -> Step:
        """Several losses share no weight, so there the targets count alike."""
        targets = sum(score.targets for score in scores.values())
        weights = sum(score.weight for score in scores.values())
        weight = targets if self.objective.has_several and weights else weights
        return Step(self.objective.total(scores), None, float(weight), targets, windows=windows)

    def logs(self, cursor: Cursor, ranks: Ranks) -> dict[str, float]:
        """The loss and the metrics at the end of a pass. The cursor's loss is that of all ranks."""
        sums: Sums = {}
        for theirs in ranks.share(cursor.sums):
            for name, pair in theirs.items():
                sums[name] = np.add(sums.get(name, 0), pair).tolist()
        return self.objective.logs(cursor.mean_loss(), sums)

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
                        step, state = visit(
                            batch, self.trainee.entering(cursor.state, batch.size), left
                        )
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

    def measure(self, source: Source, ranks: Ranks, epoch: int = 0) -> dict[str, float]:
        """The mean loss and the metrics over all the ranks' data, without dropout."""
        cursor = Cursor()

        def visit(batch: Window | None, state: State, windows: int) -> tuple[Step, State]:
            if batch is None:
                return Step(), state
            outputs, state = self.trainee.infer(batch, state)
            return self.step_of(self.objective(outputs, batch, cursor.sums), windows), state

        for _ in self.run(source, 0, epoch, cursor, visit):
            pass
        sums = ranks.share((cursor.loss_sum, cursor.weight_sum))
        cursor.loss_sum, cursor.weight_sum = map(sum, zip(*sums, strict=True))
        return self.logs(cursor, ranks)


def _locate(error: Exception, batch: str, samples: Samples, rows: Chosen, steps: slice) -> None:
    """Errors count samples within their batch, so say which those are."""
    if isinstance(error, FloatingPointError) and (cause := samples.find_non_finite(rows, steps)):
        error.args = (f"{error}: {cause}",)
    chosen = np.array2string(np.arange(samples.count)[rows], threshold=64)
    error.add_note(f"In {batch}, which has the samples {chosen} of {samples.prefix}x.")
