from typing import Any

import numpy as np

from ._executor import Plan
from .checks import Array

class Port:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        slot: int,
        fixed: Array | None = None,
    ) -> None: ...

class Signature:
    plan: Plan
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state_size: int
    def __init__(
        self, plan: Plan, inputs: tuple[Port, ...], outputs: tuple[Port, ...], states: int
    ) -> None: ...
    def call(self, given: Any) -> list[Array] | None: ...
    def step(self, given: Any, state: Array) -> Any: ...
