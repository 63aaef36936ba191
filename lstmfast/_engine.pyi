from .checks import Array

class Pass:
    def read(self, direction: int, index: int, gate: int, target: Array) -> None: ...
