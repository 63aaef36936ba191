from collections.abc import Callable, Sequence

from ._engine import Pass
from .checks import Array

class Search:
    def __init__(
        self,
        table: Array,
        x: Array,
        state: Array,
        y: Array,
        steps: Sequence[Pass | Callable[[Array, Array], None]],
        batch: int,
        kept: int,
    ) -> None: ...
    def run(self, max_length: int, penalty: float) -> list[list[tuple[Array, float]]]: ...
