from typing import Any

from numpy.typing import NDArray

def pad_alike(sequences: Any) -> tuple[NDArray[Any], NDArray[Any]] | None: ...
