from collections.abc import Sequence
from typing import Any

from .checks import Array

VIEWS: tuple[str, ...]
ROUNDING: float

class Views:
    def __init__(
        self, views: Sequence[str], mean: Array, scale: Array, dtype: Any, limit: float
    ) -> None: ...
    def of_batch(self, batch: Array) -> Array | None: ...
    def of_samples(
        self, values: Array, starts: Array, lengths: Array, is_padded: bool
    ) -> Array: ...

def fill_holes(
    values: Array, lengths: Array, first_values: Array, flagged: Array, filled: Array
) -> None: ...
