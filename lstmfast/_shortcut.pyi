from collections.abc import Callable
from typing import Any

from .checks import Array

class Shortcut:
    is_usable: bool
    def describe(
        self,
        model: Any,
        form: Any,
        sizes: list[tuple[int, int]],
        shares: list[list[tuple[int, int, int]]],
        new_batch: Callable[..., Any],
        fused: Callable[..., Any],
    ) -> None: ...
    def bind(self, weights: list[Any] | None, links: list[Any] | None, most_rows: int) -> None: ...
    def call(self, model: Any, x: Any, state: Any) -> tuple[Array, Any] | None: ...
