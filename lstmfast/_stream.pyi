from typing import Any

from ._engine import Pass
from .checks import Array

def weights_changed() -> None: ...

class Stepper:
    def __init__(
        self, table: Array | None, x: Array, state: Array, y: Array, passes: list[Pass]
    ) -> None: ...

class Steppers:
    bound: Any
    def discard(self) -> None: ...

class StreamCore:
    _steppers: Steppers
    _flat_state: Array
    def __init__(self, steppers: Steppers, flat_state: Array) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def _current(self) -> Any: ...
    def step(self, x: Any, out: Array | None = None) -> Array:
        """One (features,) input or token id to its (outputs,) result, written to `out` if given."""

def step_together(streams: tuple[StreamCore, ...], x: Any) -> Array: ...
def continue_tokens(
    stream: StreamCore,
    last: int,
    count: int,
    temperature: float,
    top_k: int,
    top_p: float,
    stops: Array,
    bits: Any,
) -> Array: ...
