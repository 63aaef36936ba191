from typing import Any

import numpy as np

from ._weights import Backend

class OutlierFound(Exception): ...

class Job:
    description: str

class Plan:
    jobs: tuple[Job, ...]
    dtype: np.dtype[Any]
    def __init__(
        self,
        dtype: np.dtype[Any],
        jobs: tuple[Job, ...],
        buffers: tuple[Any, ...],
        backends: tuple[Backend, ...],
    ) -> None: ...
