from collections.abc import Sequence

from ._executor import Job
from ._program import Program
from ._weights import PackedWeights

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
