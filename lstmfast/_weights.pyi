from ._program import Program
from .checks import Array

class Backend: ...

PACKED: Backend

class PackedWeights:
    program: Program
    backend: Backend
    arrays: dict[str, Array]
    def __init__(self, program: Program, arrays: dict[str, Array], backend: Backend) -> None: ...
