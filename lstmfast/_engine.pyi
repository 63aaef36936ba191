from ._program import Program
from ._weights import PackedWeights
from .checks import Array

class Pass:
    def __init__(
        self,
        program: Program,
        weights: tuple[PackedWeights, ...],
        reverse: tuple[bool, ...],
        x: Array,
        y: Array | None,
        states: tuple[Array, ...],
        lengths: Array | None = None,
        resets: Array | None = None,
        dropout_mask: Array | None = None,
        keep: bool = False,
    ) -> None: ...
    def run(self) -> Pass: ...
    def backward(
        self, dy: Array | None, dstates: tuple[Array, ...], dx: Array | None, weight_gradients: bool
    ) -> list[dict[str, Array]]: ...
    def read(self, direction: int, index: int, gate: int, target: Array) -> None: ...
