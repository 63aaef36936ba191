from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._executor import Plan
from ._snapshots import Snapshot
from .checks import Array

class Port:
    name: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tokens: int
    def __init__(
        self,
        name: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        held: np.dtype[Any],
        rows: int,
        slot: int,
        fixed: Array | None = None,
    ) -> None: ...

class Signature:
    plan: Plan
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: int
    state_size: int
    fallback: Callable[[], Signature] | None
    snapshot: Snapshot | None
    most_rows: int
    tokens: int
    def __init__(
        self, plan: Plan, inputs: tuple[Port, ...], outputs: tuple[Port, ...], states: int
    ) -> None: ...
    def call(self, given: Any) -> list[Array] | None: ...
    def named(self, inputs: list[str], tokens: list[int], outputs: list[str]) -> Signature: ...
    def bound(
        self, snapshot: Snapshot, weights: dict[Any, Any], most_rows: int = -1
    ) -> Signature: ...
    def step(self, given: Any, state: Array | list[Array]) -> Any: ...
    def steps(self, given: Any, state: Array) -> Any: ...
    def run(self, values: dict[Any, Any], batch: Any) -> None: ...

class Latest:
    together: Callable[[], Any] | None
    signature: Signature | None
    def use(
        self,
        signature: Signature | None,
        form: Any = None,
        uses_time: bool = False,
        time_major: bool = False,
    ) -> None: ...
    def call(self, given: Any, given_state: Any, given_lengths: Any) -> tuple[Any, Any] | None: ...

class Layout:
    leading: tuple[int, ...]
    time_major: bool
    is_single: bool
    def __init__(self, leading: tuple[int, ...], time_major: bool) -> None: ...
    def to_plan(self, array: Array, pooled: bool = False) -> Array: ...
    def to_caller(self, array: Array, pooled: bool = False) -> Array: ...
    def results(self, named: Mapping[str, Any], arrays: dict[Any, Array]) -> Any: ...

class Recorder:
    def __init__(self, training: Any) -> None: ...
    def forward(self, values: dict[Any, Any], batch: Any) -> Callable[..., dict[Any, Any]]: ...

class Trainer:
    traced: Any
    least_rows: int
    most_rows: int
    def __init__(
        self,
        traced: Any,
        states: Any,
        batches: Any,
        time_major: bool,
        least_rows: int,
        most_rows: int,
    ) -> None: ...
    def call(
        self,
        model: Any,
        given: Any,
        state: Any,
        given_lengths: Any,
        rng: Any,
        is_mixed: bool = False,
    ) -> tuple[Any, Any, Any] | None: ...
    def forward(
        self, model: Any, values: dict[Any, Any], batch: Any, layout: Layout, rng: Any
    ) -> tuple[Any, Any, Any]: ...

def zero_state(
    form: Any,
    shapes: list[tuple[int, ...]],
    dtype: Any,
    size: int,
    is_single: bool,
    levels: list[Array],
) -> Any: ...
