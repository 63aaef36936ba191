from typing import Any

from ._weights import Backend

class BlasBackend(Backend):
    libraries: list[Any]

BLAS: BlasBackend
