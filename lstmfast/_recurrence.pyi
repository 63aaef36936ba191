from collections.abc import Sequence

from ._executor import Job
from ._program import Program
from ._steps import KernelJob
from ._weights import PackedWeights

class LoopJob(KernelJob): ...

class RecurJob(Job):
    def __init__(
        self,
        program: Program,
        weights: Sequence[PackedWeights],
        reverse: tuple[bool, ...],
        batch: int,
        steps: int,
        x: Sequence[int],
        y: Sequence[int],
        states: Sequence[int],
        lengths: Sequence[int] | None,
    ) -> None: ...
