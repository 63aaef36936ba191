from typing import Any

import numpy as np

MAX_WIDTH: int
MIXED_BLOCK: int
MAX_GATES: int
PHASE_ROOM: int
STATE_ROOM: int

class Program:
    dtype: np.dtype[Any]
    input: int
    tokens: int
    byte_offset: int
    def __init__(
        self,
        dtype: np.dtype[Any],
        isa: str,
        input_size: int,
        tokens: int = 0,
        grid: tuple[int, int, int, int] | None = None,
        integers: tuple[tuple[str, int], ...] = (),
        steps_read_input: bool = False,
    ) -> None: ...
    def sums(self, units: int, gates: int = 1, kept: bool = False) -> int: ...
    def value(self, units: int, kept: bool = False) -> int: ...
    def note(self, units: int) -> int: ...
    def state(self, units: int) -> tuple[int, int]: ...
    def resets(self) -> int: ...
    def dropout_mask(self, units: int) -> int: ...
    def noise(self, units: int, rate: float) -> int: ...
    def keep(self, index: int) -> None: ...
    def vector(self, name: str, units: int, gates: int = 1, first_gate: int = 0) -> int: ...
    def phase(self, units: int) -> None: ...
    def product(
        self,
        source: int,
        name: str,
        target: int,
        start: int = 0,
        first_gate: int = 0,
        folds: bool = False,
    ) -> None: ...
    def equation(
        self,
        name: str,
        *operands: int,
        variant: int = 0,
        gate: tuple[str, float, float, float, float, float] = ...,
        activation: tuple[str, float, float, float, float, float] = ...,
        limit: float = ...,
        whole_rows: bool = False,
    ) -> None: ...
    def map(
        self, plain: tuple[Any, ...], taping: tuple[Any, ...], backward: tuple[Any, ...]
    ) -> None: ...
    def route(
        self, source: int, target: int, runs: tuple[tuple[int, ...], ...], largest: bool = False
    ) -> None: ...
    def finish(self, output: int) -> Program: ...
