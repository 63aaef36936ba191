"""The operators by name, and how one joins them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..nodes import Operator

Build = TypeVar("Build", bound=Callable[..., Any])

OPERATORS: dict[str, Operator] = {}
# They read only their first input's shape, or their second input's dtype.
SHAPE_READERS = {"Shape": 0, "Size": 0, "CastLike": 1}
# The numbers of TensorProto.DataType. Narrower floats are computed as float32.
DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip


def operator(name: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        OPERATORS[name] = Operator(build)
        return build

    return register


def add_operators(**builds: Callable[..., Any]) -> None:
    OPERATORS.update({name: Operator(build) for name, build in builds.items()})
