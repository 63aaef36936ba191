from typing import Any

from ._weights import Backend

class BlasBackend(Backend):
    libraries: list[Any]
    def force_small_products(self, small: bool | None) -> None: ...

BLAS: BlasBackend
