from .checks import Array

class Attention:
    def __init__(
        self,
        keys: Array,
        values: Array,
        score: Array | None,
        lengths: Array | None,
        visible: Array | None,
    ) -> None: ...
    def run(
        self, queries: Array, weights: Array, outputs: Array, starts: Array, counts: Array
    ) -> None: ...
    def backward(
        self,
        queries: Array,
        weights: Array,
        d_outputs: Array,
        starts: Array,
        counts: Array,
        d_shared: Array | None = None,
    ) -> tuple[Array, Array, Array, Array | None]: ...
