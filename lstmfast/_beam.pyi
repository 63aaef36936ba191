from typing import Any

from ._calls import Signature
from .checks import Array

class Search:
    def __init__(
        self,
        signature: Signature,
        values: dict[Any, Any],
        batch: Any,
        state: Array,
        width: int,
        kept: int,
    ) -> None: ...
    def run(self, max_length: int, penalty: float) -> list[list[tuple[Array, float]]]: ...
