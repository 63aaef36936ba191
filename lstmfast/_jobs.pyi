from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ._executor import Job
from ._weights import Backend
from .checks import Array

_Operands: TypeAlias = Sequence[Sequence[int]]

class _Target(Protocol):
    dtype: np.dtype[Any]
    isa: str

def vector_lanes(dtype: np.dtype[Any], isa: str) -> int: ...
def byte_offset(isa: str) -> int: ...

class Map:
    def __init__(
        self,
        target: _Target,
        shape: Sequence[int],
        block_axis: int,
        operands: _Operands,
        instructions: Sequence[tuple[str | int, ...]],
        temporaries: int,
        tile: tuple[int, int],
    ) -> None: ...

class Product:
    def __init__(
        self,
        backend: Backend,
        operands: _Operands,
        rows: int,
        groups: int,
        depth: int,
        strips: int,
        vectors: int,
        level_bytes: int = 0,
        words: int = 0,
    ) -> None: ...

class BlockJob(Job):
    def __init__(
        self,
        target: _Target,
        rows: int,
        shape: Sequence[int],
        block_rows: int,
        length: int,
        before: Map | None,
        product: Product | None,
        after: Map | None,
        scratch_rows: Sequence[int],
        cycles: float,
    ) -> None: ...

class CopyJob(Job):
    def __init__(
        self, rows: int, target: tuple[int, int], source: tuple[int, int], size: int
    ) -> None: ...

class GatherJob(Job):
    def __init__(
        self,
        target: _Target,
        rows: int,
        slot: int,
        sources: Sequence[tuple[int, Array, Array]],
        cycles: float,
    ) -> None: ...

class TakeJob(Job):
    complaint: str | None
    def __init__(
        self,
        target: _Target,
        rows: int,
        operands: _Operands,
        outer: int,
        count: int,
        taken: int,
        row_bytes: int,
        kind: str,
    ) -> None: ...

class GuardJob(Job):
    def __init__(
        self,
        target: _Target,
        rows: int,
        shape: Sequence[int],
        operand: Sequence[int],
        line: tuple[int, int],
        channels: int,
        tiles: tuple[int, int],
        least_size: float,
    ) -> None: ...

class ReduceJob(Job):
    def __init__(
        self,
        target: _Target,
        rows: int,
        shape: Sequence[int],
        operands: _Operands,
        is_maximum: bool,
        terms: tuple[int, int],
        results: tuple[int, int],
        cycles: float,
    ) -> None: ...
