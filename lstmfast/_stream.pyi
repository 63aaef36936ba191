from typing import Any, Self

from ._calls import Latest, Signature
from .checks import Array

class StreamCore:
    _latest: Latest | None
    _flat_state: Array
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def step(self, x: Any, out: Any = None) -> Any:
        """One input, frame or token id to that step's result, written to `out` if given."""
    def run(self, chunk: Any) -> Any:
        """Advance by the steps on the first axis of `chunk`, and return each one's result."""

class Claim:
    def __init__(self, streams: tuple[StreamCore, ...]) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    def shared(self) -> tuple[Signature, list[Array]] | None: ...

def step_together(
    one: Signature, many: Signature, width: int, given: Any, states: list[Array]
) -> Any: ...
def continue_tokens(
    signature: Signature,
    state: Array,
    last: int,
    count: int,
    temperature: float,
    top_k: int,
    top_p: float,
    stops: Array,
    bits: Any,
) -> Array: ...
