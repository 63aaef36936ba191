"""The processes that train one model together, as the loop sees them. By default there is one."""

from __future__ import annotations

from typing import Any, NamedTuple, Self, TypeVar

from ..checks import Arrays
from ..optimizers import Optimizer

Value = TypeVar("Value")


class Step(NamedTuple):
    """What one window of a batch gave, on one rank or on all of them together."""

    # Means over the targets, which have this total weight. Without weight there are no gradients.
    loss: float = 0.0
    grads: Arrays | None = None
    weight: float = 0.0
    targets: int = 0
    has_sample_weight: bool = False
    # Those that the batch has left, this one included: 0 once the epoch is over.
    windows: int = 0
    stopping: bool = False


class Ranks:
    """One process on its own. With more, each must make the same calls in the same order."""

    rank, size = 0, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Among several, an error that leaves the block on one rank is raised on all."""

    def share(self, value: Value) -> list[Value]:
        """Every rank's value."""
        return [value]

    def prepare(self, trained: Arrays) -> None:
        """Make room for the gradients of these weights."""

    def join(self, step: Step, optimizer: Optimizer) -> Step:
        """The step that one process would have got from all the ranks' batches as one."""
        return step

    def require_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.share(settings)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"all ranks must have the same {name}, got {value} on rank 0 and "
                        f"{theirs.get(name)} on rank {rank}"
                    )
